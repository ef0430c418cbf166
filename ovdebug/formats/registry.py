"""Loading and saving a tensor in whichever format its file has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath, replacing
from ovdebug.formats import npy, text
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.tensors.casting import cast
from ovdebug.tensors.convert import as_view, to_tensor
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.view import View, describe

READERS: dict[str, Callable[[Path, Wanted], Stored]] = {".npy": npy.read, ".txt": text.read, ".csv": text.read}
WRITERS: dict[str, Callable[[Path, View], None]] = {".npy": npy.write, ".txt": text.write, ".csv": text.write_csv}


def read(path: StrPath, wanted: Wanted | None = None) -> Stored:
    """Open a file's tensor as it is stored, without reading more of it than needed."""
    file = Path(path)
    try:
        return READERS.get(file.suffix.lower(), text.read)(file, wanted or Wanted())
    except OSError as error:
        raise OvdebugError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    except OvdebugError as error:
        raise OvdebugError(f"Cannot read {file}: {error}") from error


def read_for(path: StrPath, like: View, name: str | None = None) -> Stored:
    """Open a file as the reference for a tensor, which lends its shape to a file that is flat or records none."""
    stored = read(path, Wanted(name, like.element, like.shape))
    view = stored.view
    if view.size != like.size:
        raise OvdebugError(
            f"{path} holds {view.size} values, but the tensor {describe(like.element, like.shape)} has {like.size}. "
            "Check that it is the reference for this tensor and this step."
        )
    return shaped_like(stored, like)


def shaped_like(stored: Stored, like: View) -> Stored:
    """Give a file's tensor the shape of its partner, where the file is flat or differs only in axes of length one."""
    view = stored.view
    if view.shape == like.shape or view.size != like.size:
        return stored
    if stored.has_shape and len(view.shape) > 1 and _squeezed(view.shape) != _squeezed(like.shape):
        return stored
    storage = view.storage if view.is_packed else view.storage.reshape(like.shape)
    return replace(stored, view=replace(view, shape=like.shape, storage=storage))


def read_as(path: StrPath, name: str | None, dtype: Any, shape: Sequence[int] | None) -> Stored:
    """Open a file's tensor in the type and the shape that the user gives, where given."""
    wanted = Wanted(name, None if dtype is None else element_type(dtype), None if shape is None else tuple(shape))
    stored = read(path, wanted)
    view = stored.view
    if wanted.element is not None and wanted.element is not view.element:
        view = View(wanted.element, view.shape, cast(view.array(), wanted.element))
    if wanted.shape is not None and wanted.shape != view.shape:
        try:
            array = view.array().reshape(wanted.shape)
        except ValueError:
            raise OvdebugError(f"{path} holds {view.size} values, not the shape {list(wanted.shape)}.") from None
        view = View(view.element, array.shape, array)
    return Stored(view, stored.has_shape or shape is not None, stored.has_type or dtype is not None)


def load(
    path: StrPath, *, name: str | None = None, dtype: Any = None, shape: Sequence[int] | None = None
) -> np.ndarray:
    """Return a file's tensor as a NumPy array, in `dtype` and `shape` where they are given."""
    return np.array(read_as(path, name, dtype, shape).view.array(), order="C")


def from_npy(path: StrPath) -> Any:
    """Return a .npy file as an `ov.Tensor` that owns its memory."""
    return to_tensor(read(path).view)


def save(path: StrPath, x: Any) -> None:
    """Write a tensor in the format that the suffix names. A failed write leaves any earlier file as it was."""
    writer = WRITERS.get(Path(path).suffix.lower())
    if writer is None:
        raise OvdebugError(f"Cannot write {path}: its suffix names no format. Use one of {', '.join(WRITERS)}.")
    view = as_view(x)
    with replacing(path) as scratch:
        try:
            writer(scratch, view)
        except OvdebugError as error:
            raise OvdebugError(f"Cannot write {path}: {error}") from error


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
