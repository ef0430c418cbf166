"""Bytes of a file as a tensor, once what a header claims has been checked against them."""

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.tensors.elements import ElementType
from ovdebug.tensors.view import View, describe
from ovdebug.text import byte_size

MAX_RANK = 32
# For what cannot be mapped and must be parsed or inflated in memory.
MAX_PARSED_BYTES = 2_000_000_000
# Reading this much takes less time than mapping a file anew for each of a hundred tensors.
_READ_WHOLE_BYTES = 4 << 20


def mapped(path: Path) -> np.ndarray:
    """Return a file's bytes, read-only, without reading them."""
    return np.asarray(np.memmap(path, np.uint8, mode="r")) if path.stat().st_size else np.empty(0, np.uint8)


class FileBytes:
    """A file that is mapped only while an array uses its buffer. In between, even Windows can remove it."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._stamp = _stamp(path.stat())
        self._content: bytes | None = None
        self._mapping: weakref.ref[mmap.mmap] | None = None

    def buffer(self) -> bytes | mmap.mmap:
        """Return the file's bytes, read-only."""
        return self._content or (self._mapping and self._mapping()) or self._open()

    def _open(self) -> bytes | mmap.mmap:
        with self._path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if _stamp(status) != self._stamp:
                raise OvdebugError("it has changed since it was opened. Open it again.")
            if status.st_size <= _READ_WHOLE_BYTES:
                self._content = file.readall()
                return self._content
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapping = weakref.ref(mapping)
        return mapping


def require_parsable(size: int, what: str) -> None:
    """Refuse what would fill the memory before it is read."""
    if size > MAX_PARSED_BYTES:
        raise OvdebugError(
            f"it holds {byte_size(size)} of {what}, and the limit is {byte_size(MAX_PARSED_BYTES)}. "
            "Save it as .npy or .safetensors, which have no limit."
        )


def count_of(shape: Sequence[int]) -> int:
    """Return the number of values in a shape, refusing one that no array can have."""
    if len(shape) > MAX_RANK:
        raise OvdebugError(f"the shape has {len(shape)} axes, and the limit is {MAX_RANK}. Check where it came from.")
    if any(size < 0 for size in shape) or math.prod(size or 1 for size in shape) >= 2**56:
        raise OvdebugError(f"no tensor can have the shape {list(shape)}. Check where it came from.")
    return math.prod(shape)


def require_bytes(data: np.ndarray, needed: int, claim: str) -> None:
    """Refuse data that is not as long as its header says."""
    if data.size != needed:
        cause = "is cut short" if data.size < needed else "has bytes left over"
        raise OvdebugError(
            f"it {cause}: {claim} takes {needed:,} bytes, but there are {data.size:,}. Copy or write it again."
        )


def view_of(data: np.ndarray, element: ElementType, shape: Sequence[int]) -> View:
    """Return bytes that are laid out like an `ov.Tensor` as that tensor."""
    if element.kind == "string":
        raise OvdebugError("raw bytes cannot hold strings. Give a numeric type.")
    require_bytes(data, element.nbytes(count_of(shape)), describe(element, shape))
    return View.of_bytes(data, element, shape)


def reshaped(view: View, shape: Sequence[int], layout: Sequence[int] | None = None) -> View:
    """Give values a shape, in which one size may be -1. `layout` lists the stored axes from fastest to slowest."""
    known = math.prod(size for size in shape if size != -1)
    sizes = tuple(view.size // known if size == -1 and known and shape.count(-1) == 1 else size for size in shape)
    if count_of(sizes) != view.size:
        raise OvdebugError(f"it holds {view.size} values, not the shape {list(shape)}. Check the shape and the type.")
    if layout is not None and sorted(layout) != list(range(len(sizes))):
        raise OvdebugError(
            f"the layout {list(layout)} does not fit the shape {list(sizes)}. "
            f"Name each axis once, the fastest first: row-major is {list(reversed(range(len(sizes))))}."
        )
    order = list(range(len(sizes)) if layout is None else reversed(layout))
    if order == sorted(order):
        return View(view.element, sizes, view.memory if view.is_packed else view.memory.reshape(sizes), view.is_packed)
    stored = view.array().reshape([sizes[axis] for axis in order])
    return View(view.element, sizes, stored.transpose(np.argsort(order)))


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
