"""Whether stored weights are what rounding makes of their source: each the nearest value that its type has."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from ovdebug.checks.precision import SIGMAS, unit
from ovdebug.tensors.elements import NF4_VALUES, ElementType
from ovdebug.tensors.view import View

_PIECE = 1 << 18
# Export may pass a weight through f16, and keeps scales in it.
_ON_THE_WAY = 2 * unit("f16")
_SMALLEST_F16 = 2.0**-24


@dataclass(frozen=True, eq=False)
class Rounded:
    """Values as `(codes - zero_point) * scale`. Both have as many axes as the codes."""

    codes: View
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None

    @property
    def is_quantised(self) -> bool:
        return self.codes.element.bits <= 8

    def values(self, rows: slice = slice(None)) -> np.ndarray:
        return (self.levels(rows) - self.part(self.zero_point, rows, 0)) * self.part(self.scale, rows, 1)

    def levels(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.codes.shape[0])
        width = self.codes.size // self.codes.shape[0]
        return self.codes.flat(start * width, stop * width).astype(np.float32).reshape(-1, *self.codes.shape[1:])

    def steps(self) -> np.ndarray:
        """Return the largest distance to a neighbouring level, in a shape that broadcasts over the codes."""
        element = self.codes.element
        if element.kind == "integer":
            return np.abs(self.part(self.scale, slice(None), 1))
        if element.name == "nf4":
            return np.abs(self.part(self.scale, slice(None), 1)) * np.diff(NF4_VALUES).max()
        return 2 * unit(element.name) * np.abs(self.values())

    @staticmethod
    def part(values: np.ndarray | None, rows: slice, default: float) -> np.ndarray:
        return np.asarray(default, np.float32) if values is None else values if len(values) == 1 else values[rows]


@dataclass(frozen=True, slots=True)
class Misfit:
    """How many values are not the source's, rounded, and the relative L2 error of all."""

    count: int
    size: int
    error: float


def misfit(stored: Rounded, source: np.ndarray, slack: np.ndarray | float = 0.0) -> Misfit:
    """Compare with a source in the shape of the codes, whose own values are known only to within `slack`."""
    count, errors, sizes = 0, 0.0, 0.0
    piece = max(_PIECE * len(source) // source.size, 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(source), piece):
            rows = slice(start, start + piece)
            theirs, ours = source[rows].astype(np.float32), stored.values(rows)
            gap = np.abs(ours - theirs)
            errors, sizes = errors + float(np.vdot(gap, gap)), sizes + float(np.vdot(theirs, theirs))
            given = slack if isinstance(slack, float) else np.broadcast_to(slack, source.shape)[rows]
            # The true source may be nearest to another level, so its slack counts there and back.
            count += int(np.count_nonzero(~(gap <= _allowed(stored, rows, theirs) + 2 * given) & (ours != theirs)))
    error = math.sqrt(errors / sizes) if sizes else math.inf if errors else 0.0
    return Misfit(count, source.size, error)


def row_factors(ours: np.ndarray, source: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the factor that best turns each row of a source into ours, and how far rounding may have moved it."""
    with np.errstate(all="ignore"):
        a, e = ours.astype(np.float64), source.astype(np.float64)
        sizes = np.vecdot(e, e)
        factors = np.where(sizes > 0, np.vecdot(a, e) / sizes, 1.0)
        # A rounding error is spread evenly over a step, which is a variance of step² / 12.
        spread = np.sqrt(np.vecdot(e * e, np.square(steps, dtype=np.float64) / 12)) / sizes
    return factors, np.nan_to_num(SIGMAS * spread, nan=0.0) + SIGMAS * unit("f32")


def _allowed(stored: Rounded, rows: slice, source: np.ndarray) -> np.ndarray:
    """Return the distance to the nearest level, which is over half a step only where a value is clipped."""
    element = stored.codes.element
    if not stored.is_quantised:
        # OpenVINO rounds to bf16 a whole step off at times.
        smallest = _SMALLEST_F16 if element.name == "f16" else 0.0
        return 2 * unit(element.name) * np.abs(source) * (2 if element.bits > 16 else 1) + smallest
    scale, zero_point = stored.part(stored.scale, rows, 1), stored.part(stored.zero_point, rows, 0)
    wanted = source / scale + zero_point
    if element.kind == "integer":
        nearest = np.clip(np.rint(wanted), *element.limits)
    else:
        levels = _levels(element)
        nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, wanted)]
    distance = np.where(scale == 0, 0, np.abs((nearest - wanted) * scale))
    # A scale that was rounded after the codes were chosen moves every level, and may have made the other one nearer.
    moved = _ON_THE_WAY * np.abs(source) + _SMALLEST_F16 * np.abs(nearest - zero_point)
    return distance + 2 * moved + _ON_THE_WAY * np.abs(scale)


@cache
def _levels(element: ElementType) -> np.ndarray:
    if element.name == "nf4":
        return NF4_VALUES
    values = np.arange(2**element.bits, dtype=np.uint8).view(element.dtype).astype(np.float32)
    return np.unique(values[np.isfinite(values)])
