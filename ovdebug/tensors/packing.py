"""Values to bytes and back, in OpenVINO's bit order. `openvino.helpers` has that order wrong for 2 and 4 bits."""

from functools import cache

import numpy as np

from ovdebug.tensors.elements import NF4_VALUES, ElementType

# How far each value of a byte is shifted. Single bits run from the top, pairs and nibbles from the bottom.
_SHIFTS = {1: (7, 6, 5, 4, 3, 2, 1, 0), 2: (0, 2, 4, 6), 4: (0, 4)}


def unpack(data: np.ndarray, element: ElementType, start: int, stop: int) -> np.ndarray:
    """Return the values `start:stop` of a flat uint8 buffer, reading only the bytes that hold them."""
    if not element.packed:
        size = element.dtype.itemsize
        return data[start * size : stop * size].view(element.dtype)
    first = start - start % 8  # Eight values fill whole bytes at every width.
    window = data[first * element.bits // 8 : element.nbytes(stop)]
    if element.bits in _SHIFTS:
        values = _byte_table(element).take(window, axis=0).reshape(-1)
    else:
        # 3- and 6-bit values come in three bytes: two of low bits, then one of high bits, each from the top.
        triples, high = window.reshape(-1, 3), element.bits // 3
        values = _from_top(triples[:, :2], 2 * high) | _from_top(triples[:, 2], high) << 2 * high
    return values[start - first : stop - first]


def pack(values: np.ndarray, element: ElementType) -> np.ndarray:
    """Return the flat uint8 buffer for values that are already of the element's dtype."""
    flat = np.ascontiguousarray(values).reshape(-1)
    if not element.packed:
        return flat.view(np.uint8)
    codes = np.zeros(element.nbytes(flat.size) * 8 // element.bits, np.uint8)
    codes[: flat.size] = nf4_codes(flat) if element.name == "nf4" else flat.view(np.uint8) & (2**element.bits - 1)
    if element.bits in _SHIFTS:
        return _join(codes, _SHIFTS[element.bits])
    high = element.bits // 3
    low_bytes = _join(codes & (4**high - 1), _top_shifts(2 * high)).reshape(-1, 2)
    return np.column_stack([low_bytes, _join(codes >> 2 * high, _top_shifts(high))]).reshape(-1)


def nf4_codes(values: np.ndarray) -> np.ndarray:
    """Return the code of the NormalFloat4 value nearest to each value."""
    return np.searchsorted((NF4_VALUES[1:] + NF4_VALUES[:-1]) / 2, values)


@cache
def _byte_table(element: ElementType) -> np.ndarray:
    shifts = np.array(_SHIFTS[element.bits], np.uint8)
    codes = np.arange(256, dtype=np.uint8)[:, None] >> shifts & (2**element.bits - 1)
    return NF4_VALUES[codes] if element.name == "nf4" else codes.view(element.dtype)


def _top_shifts(bits: int) -> tuple[int, ...]:
    return tuple(range(8 - bits, -1, -bits))


def _from_top(data: np.ndarray, bits: int) -> np.ndarray:
    return (data[..., None] >> np.array(_top_shifts(bits), np.uint8) & (2**bits - 1)).reshape(-1)


def _join(codes: np.ndarray, shifts: tuple[int, ...]) -> np.ndarray:
    return np.bitwise_or.reduce(codes.reshape(-1, len(shifts)) << np.array(shifts, np.uint8), axis=1)
