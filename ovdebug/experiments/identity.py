"""The key under which a result is kept. It changes with anything that could change the result."""

import platform
from collections.abc import Iterable, Sequence
from datetime import date
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ovdebug.experiments.documents import digest
from ovdebug.models.hub import is_hub_id, source_file

_LIBRARIES = ("openvino", "openvino-genai", "openvino-tokenizers", "numpy", "torch", "transformers", "tokenizers")
# What a model is made of: graphs, weights, settings, vocabularies and templates.
_MODEL_FILES = (".xml", ".bin", ".safetensors", ".gguf", ".json", ".jinja", ".txt", ".model")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json", "openvino_tokenizer.xml")
_CLOCK = "strftime_now"


def key_of(models: Sequence[str], *question: Any) -> str:
    """`models` are Hugging Face ids, folders or IRs."""
    return digest([_software(), [*map(_model, models)], *question])[:32]


def has_dated_template(model: str) -> bool:
    """Whether the model's chat template reads the date, as Llama 3.2's does."""
    source = model if is_hub_id(model) else str(_folder(model))
    files = filter(None, (source_file(source, name) for name in _TEMPLATE_FILES))
    return any(_CLOCK.encode() in path.read_bytes() for path in files)


def day_in_prompt(is_dated: bool, question: Any) -> str | None:
    """Return today's date if the model's template `is_dated`, or one that comes with the question is."""
    return date.today().isoformat() if is_dated or _CLOCK in repr(question) else None


def _folder(model: str) -> Path:
    return Path(model) if Path(model).is_dir() else Path(model).parent


def _model(name: str) -> list[Any]:
    if is_hub_id(name):
        # The hub keeps each revision in a folder that is named after it.
        config = source_file(name, "config.json")
        return [name, config and config.parent.name]
    folder = _folder(name)
    files = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    return [name, _stamps(path for path in files if path.suffix in _MODEL_FILES and path.is_file())]


@cache
def _software() -> str:
    installed = {name: [one.version for one in metadata.distributions(name=name)] for name in _LIBRARIES}
    return digest([platform.node(), installed, _stamps(Path(__file__).parents[1].rglob("*.py"))])


def _stamps(files: Iterable[Path]) -> list[Any]:
    return [[str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ino] for path in sorted(files)]
