"""An original's tensors, mapped from its safetensors files. Nothing is run, so this needs no torch."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.formats.registry import reading
from ovdebug.formats.safetensors import Archive
from ovdebug.models.exports import read_json
from ovdebug.models.hub import original_file
from ovdebug.tensors.elements import ElementType
from ovdebug.tensors.view import View

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class SavedTensor:
    """Where a tensor lies in its file."""

    path: Path
    offset: int
    element: ElementType
    shape: tuple[int, ...]

    def mapped(self) -> np.ndarray:
        """Map its bytes alone, so that their pages leave the process with the array."""
        size = self.element.nbytes(math.prod(self.shape))
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, size)) if size else np.empty(0, np.uint8)

    def view(self) -> View:
        return View.of_bytes(self.mapped(), self.element, self.shape)


def saved_tensors(original: str) -> dict[str, SavedTensor]:
    """Return an original's tensors under the names that its files give them."""
    found: dict[str, SavedTensor] = {}
    for path in checkpoint_files(original):
        with reading(path):
            archive = Archive(path)
            found |= {name: SavedTensor(path, *archive.place(name)) for name in archive.names}
    return found


def size_in_f32(original: str) -> int:
    return 4 * sum(math.prod(saved.shape) for saved in saved_tensors(original).values())


def checkpoint_files(original: str) -> list[Path]:
    if whole := original_file(original, _WHOLE):
        return [whole]
    if not (index := original_file(original, _INDEX)):
        raise OvdebugError(f"{original} has no {_WHOLE}. Save it with `save_pretrained`, or check the name.")
    names = sorted({Path(str(name)).name for name in read_json(index).get("weight_map", {}).values()})
    files = {name: original_file(original, name) for name in names}
    if missing := [name for name, path in files.items() if path is None]:
        raise OvdebugError(f"{original} lacks {missing[0]}, which its index names. Download it again.")
    return list(filter(None, files.values()))


class Checkpoint:
    """Tensors by the name that the model gives them, such as `model.norm.weight`: its files', or the `loaded`."""

    def __init__(self, name: str, loaded: Mapping[str, np.ndarray] | None = None) -> None:
        self._name, self._tensors = name, dict[str, Callable[[], View]]()
        for key, values in loaded.items() if loaded is not None else ():
            self._tensors[key] = partial(View.of_array, values)
        for key, saved in saved_tensors(name).items() if loaded is None else ():
            # A text model that also comes with vision is saved under that one's names.
            self._tensors[key.replace("language_model.", "", 1)] = saved.view

    def get(self, name: str) -> View | None:
        return self.view(key) if (key := self.key(name)) else None

    def view(self, key: str) -> View:
        return self._tensors[key]()

    def unquantised_in(self, block: str) -> list[str]:
        """Return the keys of a block's float tensors. They may lack the first part of its path, or have one more."""
        starts = (f"{block}.", f"{block.partition('.')[2]}.")
        keys = (key for key in self._tensors if key.startswith(starts) or key.partition(".")[2].startswith(starts[0]))
        return [key for key in keys if (kind := self.view(key).element).kind == "float" and kind.bits >= 16]

    def key(self, name: str) -> str | None:
        """A file may lack the model's first part of a name, or have one more, or hold a tied head only once."""
        keys = self._tensors.keys()
        found = [name] if name in keys else [key for key in keys if name.partition(".")[2] == key]
        found = found or [key for key in keys if key.partition(".")[2] == name]
        if not found and name.endswith("lm_head.weight"):
            found = [
                key for key in keys if key.endswith(("embed_tokens.weight", "wte.weight", "word_embeddings.weight"))
            ]
        return found[0] if len(found) == 1 else None

    def parameters_besides(self, keys: Collection[str]) -> dict[str, bool]:
        """Return whether each other parameter is a matrix. Export folds batch norms, and drops what changes nothing."""
        found = {}
        for key in self._tensors:
            module, _, part = key.rpartition(".")
            if key in keys or part not in ("weight", "bias") or f"{module}.running_var" in self._tensors:
                continue
            view = self.view(key)
            if len(view.shape) > 1 and part == "weight":  # GPT-2 calls its mask a bias.
                found[module] = True
            elif len(view.shape) == 1 and not any((view.array() == neutral).all() for neutral in {0, part == "weight"}):
                found[key] = False
        return found

    @cached_property
    def family(self) -> str:
        return str(read_json(path).get("model_type", "")) if (path := original_file(self._name, "config.json")) else ""

    @property
    def has_batch_norms(self) -> bool:
        return any(key.endswith(".running_var") for key in self._tensors)
