"""A tensor's thumbnail as coloured cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ovdebug.tensors.thumbnail import cell_edges, matrix_shape

# Blue against orange, which every kind of colour vision tells apart.
_NEGATIVE, _ZERO, _POSITIVE = (33, 102, 172), (247, 247, 247), (179, 88, 6)


@dataclass(frozen=True, slots=True)
class Cell:
    """A NaN or an Inf has no colour, and is drawn as a cross. `where` has the indices of the values that it covers."""

    value: float
    colour: str | None
    where: str


@dataclass(frozen=True, slots=True)
class Picture:
    """`rows` has the indices that each row of cells covers, and `columns` the index at which each column begins."""

    cells: list[list[Cell]]
    rows: list[str]
    columns: list[str]
    caption: str


def picture(grid: np.ndarray, shape: Sequence[int]) -> Picture:
    finite = np.isfinite(grid)
    peak = float(np.abs(grid[finite]).max(initial=0))

    def colour(value: float) -> str | None:
        if not np.isfinite(value):
            return None
        # The root keeps ordinary values visible beside an outlier.
        depth = (abs(value) / peak) ** 0.5 if peak else 0
        ends = zip(_ZERO, _NEGATIVE if value < 0 else _POSITIVE, strict=True)
        return "#" + "".join(f"{round(zero + (end - zero) * depth):02x}" for zero, end in ends)

    height, width = matrix_shape(shape)
    parts = [f"{height} by {width} values", f"blue is negative, orange positive, up to {peak:.4g}"]
    if grid.shape != (height, width):
        parts.append("a cell shows the largest of several")
    if not finite.all():
        parts.append("a cross is NaN or Inf")
    rows, columns = (edges.tolist() for edges in cell_edges(shape, grid.shape))
    cells = [
        [
            Cell(value, colour(value), _span(top * width + left, (bottom - 1) * width + right - 1, shape))
            for value, (left, right) in zip(values, pairwise(columns), strict=True)
        ]
        for values, (top, bottom) in zip(grid.tolist(), pairwise(rows), strict=True)
    ]
    labels = [_row_label(top * width, (bottom - 1) * width, shape) for top, bottom in pairwise(rows)]
    return Picture(cells, labels, [*map(str, columns[:-1])], "; ".join(parts))


def _index(flat: int, shape: Sequence[int]) -> list[int]:
    return [int(one) for one in np.unravel_index(flat, shape)]


def _span(first: int, last: int, shape: Sequence[int]) -> str:
    return f"{_index(first, shape)}" if first == last else f"{_index(first, shape)} to {_index(last, shape)}"


def _row_label(first: int, last: int, shape: Sequence[int]) -> str:
    """Return the indices of these rows, with a colon for the axis that runs across."""
    across = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
    top, bottom = (
        [":" if axis == across else str(x) for axis, x in enumerate(_index(at, shape))] for at in (first, last)
    )
    if sum(a != b for a, b in zip(top, bottom, strict=True)) > 1:
        return f"[{', '.join(top)}] to [{', '.join(bottom)}]"
    return f"[{', '.join(a if a == b else f'{a}-{b}' for a, b in zip(top, bottom, strict=True))}]"
