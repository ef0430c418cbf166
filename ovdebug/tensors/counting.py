"""How often each value occurs in a tensor of 16 bits or fewer. Counting its codes is far quicker than decoding them."""

from collections.abc import Callable

import numpy as np

from ovdebug.tensors.packing import unpack
from ovdebug.tensors.view import View

_CODES = 1 << 16
# Codes in a piece. With fewer in all, reading the table would cost as much as filling it.
_PIECE = 1 << 18


def is_worth_counting(view: View) -> bool:
    """Whether a numeric tensor has few codes, and enough values to pay for a table of them all."""
    return view.size >= _PIECE and (view.is_packed or view.memory.itemsize <= 2)


def count_values(view: View) -> tuple[np.ndarray, np.ndarray]:
    """Return the values that occur, as f64, and how often. A value that has several codes is listed for each."""
    values, counts = _count_packed(view) if view.is_packed and 8 % view.element.bits == 0 else _count_decoded(view)
    occurs = counts > 0
    with np.errstate(invalid="ignore"):  # A signalling NaN is a value like any other here.
        return values[occurs].astype(np.float64), counts[occurs]


def _count_packed(view: View) -> tuple[np.ndarray, np.ndarray]:
    """Count whole bytes. A last byte that is partly padding is decoded instead."""
    per_byte = 8 // view.element.bits
    whole_bytes = view.size // per_byte
    counts = _count_bytes(View.of_array(view.storage[:whole_bytes]))
    in_each_byte = unpack(np.arange(256, dtype=np.uint8), view.element, 0, 256 * per_byte)
    rest = view.flat(whole_bytes * per_byte, view.size)
    return np.concatenate([in_each_byte, rest]), np.concatenate([counts.repeat(per_byte), np.ones(rest.size, np.int64)])


def _count_decoded(view: View) -> tuple[np.ndarray, np.ndarray]:
    if view.holds_bits:
        every = View(view.element, (_CODES,), np.arange(_CODES, dtype=np.uint16))
        return every.wide(0, _CODES), _count_words(view.size, View.of_array(view.memory).flat)
    dtype = view.flat(0, 1).dtype
    if dtype.itemsize == 1:
        return np.arange(256, dtype=np.uint8).view(dtype), _count_bytes(view)
    return np.arange(_CODES, dtype=np.uint16).view(dtype), _count_words(view.size, view.flat)


def _count_bytes(view: View) -> np.ndarray:
    """Bytes are counted in pairs, which halves the work."""
    pairs = _count_words(view.size // 2, lambda start, stop: view.flat(2 * start, 2 * stop)).reshape(256, 256)
    counts = pairs.sum(axis=0) + pairs.sum(axis=1)
    if view.size % 2:
        counts[view.flat(view.size - 1, view.size).view(np.uint8)] += 1
    return counts


def _count_words(size: int, words: Callable[[int, int], np.ndarray]) -> np.ndarray:
    """Count each pattern of 16 bits. `words(start, stop)` gives the memory of some, in any type.

    np.bincount is slower: it looks for the extremes, and makes a new table for each piece. Threads gain nothing, since
    NumPy holds the interpreter's lock as it counts.
    """
    counts, indices = np.zeros(_CODES, np.int64), np.empty(_PIECE, np.intp)
    for start in range(0, size, _PIECE):
        piece = np.ascontiguousarray(words(start, min(start + _PIECE, size))).view(np.uint16)
        indices[: piece.size] = piece
        np.add.at(counts, indices[: piece.size], 1)
    return counts
