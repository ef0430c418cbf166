"""The original model that an export's own files name."""

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.files import is_remote
from ovdebug.models import hub
from ovdebug.models.checkpoint import saved_tensors
from ovdebug.models.exports import read_json
from ovdebug.models.references import is_original
from ovdebug.releases.processes import here

_CONFIG, _CARD = "config.json", "README.md"
_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_FRONT_MATTER = re.compile(r"\A\s*---(.*?)^---", re.DOTALL | re.MULTILINE)
# A card's one base model, as a value or as a list of one.
_BASE = re.compile(r"""^base_model:\s*[-\[]?\s*["']?([\w./-]+)["']?\s*\]?[ \t\r]*$(?!\s*-)""", re.MULTILINE)
# With these, the base model has other weights.
_DERIVED = re.compile(r"^base_model_relation:\W*(finetune|adapter|merge)", re.MULTILINE)


@dataclass(frozen=True)
class NamedOriginal:
    """`file` gives the `name`. `folder` is where all of it is on this machine, if it can be run here."""

    name: str
    file: str
    folder: Path | None


def original_of(export: Path) -> NamedOriginal | None:
    """Nothing is asked of the network."""
    with suppress(OvdebugError, OSError, ValueError):
        config = read_json(export / _CONFIG)
        named = {_CONFIG: config.get("_name_or_path"), _CARD: _base_model(export / _CARD)}
        found = [
            NamedOriginal(name, file, _runnable(name, config))
            for file, name in named.items()
            if isinstance(name, str) and name and not is_remote(name) and is_original(name)
        ]
        return min(found, key=lambda one: one.folder is None, default=None)
    return None


def _base_model(card: Path) -> str | None:
    front = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card.is_file() else None
    return base[1] if front and not _DERIVED.search(front[1]) and (base := _BASE.search(front[1])) else None


def _runnable(name: str, config: dict[str, object]) -> Path | None:
    folder = hub.snapshot(name) if hub.is_hub_id(name) else Path(name).absolute()
    if folder is None or not is_original(folder) or not all(map(find_spec, ("torch", "transformers"))):
        return None
    with suppress(OvdebugError):
        own = read_json(folder / _CONFIG)
        is_same = all(own.get(key) == config.get(key) for key in _SHAPE) and "quantization_config" not in own
        has_tokenizer = any((folder / one).is_file() for one in _TOKENIZERS)
        if is_same and has_tokenizer and (here.trusts or "auto_map" not in own) and saved_tensors(str(folder)):
            return folder
    return None
