"""A tensor's thumbnail as coloured cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovdebug.tensors.thumbnail import matrix_shape

# Blue against orange, which every kind of colour vision tells apart.
_NEGATIVE, _ZERO, _POSITIVE = (33, 102, 172), (247, 247, 247), (179, 88, 6)


@dataclass(frozen=True, slots=True)
class Picture:
    """Rows of (value, colour). A NaN or an Inf has no colour, and is drawn as a cross."""

    cells: list[list[tuple[float, str | None]]]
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
    return Picture([[(value, colour(value)) for value in row] for row in grid.tolist()], "; ".join(parts))
