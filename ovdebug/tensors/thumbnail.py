"""A tensor of any size as a small grid, from which no outlier and no NaN is lost."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from ovdebug.tensors.view import CHUNK

_SIZE = 16, 48


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return a tensor's rows and columns: the last axis that is longer than one runs across."""
    width = next((size for size in reversed(shape) if size != 1), 1)
    return math.prod(shape) // width, width


def cell_edges(shape: Sequence[int], size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column at which each cell of a thumbnail begins, and where the last ones end."""
    height, width = matrix_shape(shape)
    return _edges(height, size[0]), _edges(width, size[1])


@np.errstate(invalid="ignore")  # A signalling NaN is a value like any other here.
def thumbnail(shape: Sequence[int], flat: Callable[[int, int], np.ndarray], size: Sequence[int] = _SIZE) -> np.ndarray:
    """Return a grid in which each cell holds the value of largest magnitude in its part of a non-empty tensor.

    `flat(start, stop)` gives values in row-major order, and is asked for a piece at a time. `size` is the most rows
    and columns.
    """
    width = matrix_shape(shape)[1]
    rows, columns = cell_edges(shape, size)
    high = np.full((len(rows) - 1, len(columns) - 1), -np.inf)
    low = -high
    stride = max(CHUNK // width, 1)
    for left in range(0, width, CHUNK):
        span = min(CHUNK, width - left)
        cells = slice(np.searchsorted(columns, left, "right") - 1, np.searchsorted(columns, left + span))
        starts = np.maximum(columns[cells] - left, 0)
        for band, (top, bottom) in enumerate(pairwise(rows.tolist())):
            for row in range(top, bottom, stride):
                count = min(stride, bottom - row)
                block = flat(row * width + left, (row + count - 1) * width + left + span).reshape(count, span)
                # NumPy reduces slowly across short rows, unless each column is contiguous.
                order: Literal["C", "F"] = "F" if span < 32 else "C"
                block = np.asarray(block, np.float32 if block.itemsize <= 2 else block.dtype, order)
                for grid, extreme in ((high, np.maximum), (low, np.minimum)):
                    line = block[0] if count == 1 else extreme.reduce(block)
                    grid[band, cells] = extreme(grid[band, cells], extreme.reduceat(line, starts))
    return np.where(-low > high, low, high)


def _edges(size: int, parts: int) -> np.ndarray:
    count = min(size, parts)
    return np.arange(count + 1) * size // count
