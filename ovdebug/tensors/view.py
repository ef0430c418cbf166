"""A tensor's true type and shape, with its values decoded piece by piece so that memory stays flat."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovdebug.tensors.elements import ElementType, element_type
from ovdebug.tensors.packing import unpack

# Values in a piece: a few f32 pieces fit the second-level cache.
CHUNK = 1 << 16


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """Values of one element type. `memory` is an array of `shape` or, when `is_packed`, the flat packed bytes.

    It may hold bf16 as its bits, since importing ml_dtypes takes as long as measuring a GiB of f32.
    """

    element: ElementType
    shape: tuple[int, ...]
    memory: np.ndarray
    is_packed: bool = False

    @classmethod
    def of_array(cls, array: np.ndarray) -> "View":
        """Wrap an array of any layout or byte order without copying it."""
        return cls(element_type(array.dtype), array.shape, array)

    @classmethod
    def of_bytes(cls, data: np.ndarray, element: ElementType, shape: Sequence[int]) -> "View":
        """Wrap a flat uint8 buffer that is laid out like an `ov.Tensor`."""
        if element.packed:
            return cls(element, tuple(shape), data, is_packed=True)
        return cls(
            element, tuple(shape), data.view(np.uint16 if element.name == "bf16" else element.dtype).reshape(shape)
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def holds_bits(self) -> bool:
        return self.element.name == "bf16" and self.memory.dtype == np.uint16

    @property
    def storage(self) -> np.ndarray:
        """The memory in its true type, unless it is packed."""
        return self.memory.view(self.element.dtype) if self.holds_bits else self.memory

    def wide(self, start: int, stop: int) -> np.ndarray:
        """Return the values `start:stop` in a type of NumPy's own."""
        if self.holds_bits:
            return (View.of_array(self.memory).flat(start, stop).astype(np.uint32) << 16).view(np.float32)
        return self.flat(start, stop).astype(self.element.wide, copy=False)

    def flat(self, start: int, stop: int) -> np.ndarray:
        """Return the values `start:stop` in row-major order."""
        if self.is_packed:
            return unpack(self.storage, self.element, start, min(stop, self.size))
        return self._native(_row_major(self.storage, start, min(stop, self.size)))

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield all values in row-major order, a piece at a time."""
        return (self.flat(start, start + CHUNK) for start in range(0, self.size, CHUNK))

    def array(self) -> np.ndarray:
        """Return all values in the logical shape, sharing memory unless they must be decoded."""
        return self.flat(0, self.size).reshape(self.shape) if self.is_packed else self._native(self.storage)

    def _native(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "S":
            return np.strings.decode(values, "utf-8", "backslashreplace")
        return values if values.dtype.isnative else values.astype(self.element.dtype)


def describe(element: object, shape: Sequence[object]) -> str:
    """Return a type and a shape as OpenVINO writes them: 'f32[1,5,576]'."""
    return f"{element}[{','.join(map(str, shape))}]"


def _row_major(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    if array.flags.c_contiguous or array.ndim == 1:
        return array.reshape(-1)[start:stop]
    row = array.size // len(array)
    first, last = start // row, -(-stop // row)
    if last - first == 1:
        return _row_major(array[first], start - first * row, stop - first * row)
    if row <= CHUNK:
        return array[first:last].reshape(-1)[start - first * row : stop - first * row]
    return array.flat[start:stop]
