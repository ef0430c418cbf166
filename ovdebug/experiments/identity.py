"""The key under which a result is kept. It changes with anything that could change the result."""

import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ovdebug.experiments.documents import digest
from ovdebug.files import checksum
from ovdebug.kept import size_limit
from ovdebug.models.hub import is_hub_id, original_file, revision
from ovdebug.releases.processes import here

_LIBRARIES = (
    *("openvino", "openvino-genai", "openvino-tokenizers", "numpy", "torch", "transformers", "tokenizers"),
    *("diffusers", "pillow"),
)
# What a model is made of: graphs, weights, settings, vocabularies and templates.
_WEIGHTS = (".bin", ".safetensors", ".gguf")
_MODEL_FILES = (*_WEIGHTS, ".xml", ".json", ".jinja", ".txt", ".model", ".tiktoken", ".spm")
# A folder with one of these belongs to a model, and so do its sub-folders.
_MARKS = ("config.json", "model_index.json", "modules.json", "openvino_model.xml")
_DEPTH = 2
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json", "openvino_tokenizer.xml")
_CLOCK = "strftime_now"

_checksums: ContextVar[dict[tuple[Any, ...], int]] = ContextVar("checksums")


@contextmanager
def reading_once() -> Iterator[None]:
    """Within the block, which is one command, a file is read again only if its size, time or inode has changed."""
    token = _checksums.set({})
    try:
        yield
    finally:
        _checksums.reset(token)


def key_of(models: Sequence[str], *question: Any) -> str:
    """`models` are Hugging Face ids, folders or IRs."""
    return digest([_software(), [*map(_model, models)], *question])[:32]


def has_dated_template(model: str) -> bool:
    """Whether the model's chat template reads the date, as Llama 3.2's does."""
    source = model if is_hub_id(model) else str(_folder(model))
    files = filter(None, (original_file(source, name) for name in _TEMPLATE_FILES))
    return any(_CLOCK.encode() in path.read_bytes() for path in files)


def day_in_prompt(is_dated: bool, question: Any) -> str | None:
    """Return today's date if the model's template `is_dated`, or one that comes with the question is."""
    return date.today().isoformat() if is_dated or _CLOCK in repr(question) else None


def _folder(model: str) -> Path:
    return Path(model) if Path(model).is_dir() else Path(model).parent


def _model(name: str) -> list[Any]:
    if is_hub_id(name):
        return [name, revision(name)]
    path, folder = Path(name), _folder(name)
    is_a_models = path.is_dir() or any((folder / mark).is_file() for mark in _MARKS)
    files = _files(folder, _DEPTH if is_a_models else 0)
    return [name, _stamps(one for one in files if path.is_dir() or not _is_of_a_neighbour(one, path))]


def _files(folder: Path, depth: int) -> Iterator[Path]:
    """What cannot be read here is no part of a model that loads, and neither are a trainer's earlier checkpoints."""
    for path in folder.iterdir():
        if not os.access(path, os.R_OK):
            continue
        if path.suffix.lower() in (*_MODEL_FILES, *[".py"] * here.trusts) and path.is_file():
            yield path
        elif depth and path.is_dir() and not path.name.startswith((".", "checkpoint-")):
            yield from _files(path, depth - 1)


def _is_of_a_neighbour(file: Path, model: Path) -> bool:
    """Whether a file has the weights of another model in the same folder. A GGUF file may come in numbered parts."""
    ours, theirs = (re.sub(r"-\d+-of-\d+$", "", path.stem) for path in (model, file))
    is_beside = file.parent == model.parent and file.suffix.lower() in _WEIGHTS
    return is_beside and ours != theirs and not theirs.startswith("openvino_")


@cache
def _software() -> str:
    installed = {name: [one.version for one in metadata.distributions(name=name)] for name in _LIBRARIES}
    return digest([platform.node(), installed, _stamps(Path(__file__).parents[1].rglob("*.py"))])


def _stamps(files: Iterable[Path]) -> list[Any]:
    """A copy over a file can keep its size, time and inode, and Windows has no time that always changes.

    So the content counts too, unless nothing is kept and a key lasts for one command.
    """
    known, stamps, is_kept = _checksums.get({}), [], bool(size_limit())
    for path in sorted(files):
        stamp = str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ino
        if is_kept and stamp not in known:
            known[stamp] = checksum(path)
        stamps.append([*stamp, known.get(stamp)])
    return stamps
