"""Whether stored weights are what rounding makes of their original: each the nearest value that its type has."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np

from ovdebug.checks.precision import SIGMAS, unit
from ovdebug.tensors.elements import NF4_VALUES, ElementType
from ovdebug.tensors.threads import in_parts
from ovdebug.tensors.view import View

_PIECE = 1 << 17
# Export may pass a weight through f16, and keeps scales in it.
_ON_THE_WAY = 2 * unit("f16")
_SMALLEST_F16 = 2.0**-24
# Some quantisers give up one bit of their range, which doubles the error. None gives up two.
WASTEFUL = 3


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
        values = self.levels(rows)
        if self.zero_point is not None:
            values -= self.part(self.zero_point, rows, 0)
        if self.scale is not None:
            values *= self.part(self.scale, rows, 1)
        return values

    def levels(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.codes.shape[0])
        width = self.codes.size // self.codes.shape[0]
        return self.codes.flat(start * width, stop * width).astype(np.float32).reshape(-1, *self.codes.shape[1:])

    def cells(self, rows: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and the greatest original that each value can be rounded from. The outermost levels clip."""
        element, levels = self.codes.element, self.levels(rows)
        scale, zero_point = self.part(self.scale, rows, 1), self.part(self.zero_point, rows, 0)
        values = (levels - zero_point) * scale
        if not self.is_quantised:
            # OpenVINO rounds to bf16 a whole step off at times.
            half = 2 * unit(element.name) * np.abs(values) * (2 if element.bits > 16 else 1)
            half += _SMALLEST_F16 if element.name == "f16" else 0.0
            return values - half, values + half
        edges = _edges(element)
        at = (
            (levels - element.limits[0]).astype(np.int16)
            if element.kind == "integer"
            else edges.searchsorted(levels) - 1
        )
        ends = [np.where(scale == 0, 0, (edges.take(at + side, mode="clip") - zero_point) * scale) for side in (0, 1)]
        # A scale that was rounded after the codes were chosen moves every level.
        moved = _ON_THE_WAY * (np.abs(values) + np.abs(scale)) + _SMALLEST_F16 * (np.abs(levels - zero_point) + 1)
        return np.minimum(*ends) - moved, np.maximum(*ends) + moved

    def is_plainly_within(self, rows: slice, values: np.ndarray, gap: np.ndarray) -> bool:
        """Whether whole codes are all within half a step, which is quicker to see than their cells."""
        if self.codes.element.kind != "integer":
            return False
        half, beyond = np.abs(self.part(self.scale, rows, 1)) * np.float32(0.5 + _ON_THE_WAY), np.abs(values)
        beyond *= -_ON_THE_WAY
        beyond += np.abs(gap)
        return bool((beyond <= half).all())

    def least_error(self, original: np.ndarray) -> float:
        """Return the squared error that an original keeps if each group's levels just span it."""
        element, shape = self.codes.element, (1,) * original.ndim if self.scale is None else self.scale.shape
        grouped = tuple(axis for axis, size in enumerate(shape) if size == 1)
        # In pieces: a large model's head would take gigabytes in f32.
        parts = [
            np.abs(original[rows].astype(np.float32)).max(axis=grouped, keepdims=True) for rows in _pieces(original)
        ]
        largest = np.concatenate(parts).max(axis=grouped)
        return float(np.mean(np.square(2 * largest / (2**element.bits - 1)))) / 12 * original.size

    def waste(self) -> float:
        """Return the error that whole codes have at these scales, over that at scales which just span the values."""
        if self.scale is None or self.codes.element.kind != "integer":
            return 0.0
        grouped = tuple(axis for axis, size in enumerate(self.scale.shape) if size == 1)
        parts = [np.abs(self.values(rows)).max(axis=grouped, keepdims=True) for rows in _pieces(self.codes)]
        largest = np.concatenate(parts).max(axis=grouped, keepdims=True) if 0 in grouped else np.concatenate(parts)
        # A group of zeros may have any scale.
        steps, fitting = np.where(largest == 0, 0, self.scale), 2 * largest / (2**self.codes.element.bits - 1)
        return float(np.linalg.norm(steps) / np.linalg.norm(fitting)) if largest.any() else 0.0

    @staticmethod
    def part(values: np.ndarray | None, rows: slice, default: float) -> np.ndarray:
        return np.asarray(default, np.float32) if values is None else values if len(values) == 1 else values[rows]


@dataclass(frozen=True, slots=True)
class Misfit:
    """How many values are not the original's, rounded, and the relative L2 error of all.

    `waste` is that error over the one of scales that fit the original.
    """

    count: int
    size: int
    error: float
    waste: float

    @property
    def is_wasteful(self) -> bool:
        """Whether the scales are so coarse, or clip so much, that rounding to them excuses nothing."""
        return self.waste > WASTEFUL


def misfit(stored: Rounded, original: np.ndarray, slack: np.ndarray | float = 0.0) -> Misfit:
    """Compare with an original in the shape of the codes, whose own values are known only to within `slack`."""
    pieces = _pieces(original)

    def of_piece(rows: slice) -> tuple[float, ...]:
        theirs, ours = original[rows].astype(np.float32), stored.values(rows)
        gap = ours - theirs
        sums = _squares(gap), _squares(theirs)
        if not gap.any() or (isinstance(slack, float) and stored.is_plainly_within(rows, ours, gap)):
            return *sums, 0, 0
        given = slack if isinstance(slack, float) else np.broadcast_to(slack, original.shape)[rows]
        low, high = stored.cells(rows)
        count = np.count_nonzero(~((low - given <= theirs) & (theirs <= high + given)) & (ours != theirs))
        return *sums, float(count), _squares(np.minimum(given, np.abs(gap)))

    def of_part(begin: int, end: int) -> list[tuple[float, ...]]:
        with np.errstate(all="ignore"):
            return [*map(of_piece, pieces[len(pieces) * begin // original.size : len(pieces) * end // original.size])]

    errors, sizes, count, unsure = map(sum, zip(*chain.from_iterable(in_parts(original.size, of_part)), strict=True))
    with np.errstate(all="ignore"):
        least = 0.0
        if stored.is_quantised:
            floating = 0.0 if stored.codes.element.kind == "integer" else unit(stored.codes.element.name) ** 2 * sizes
            least = max(stored.least_error(original), floating) + unsure
    error = math.sqrt(errors / sizes) if sizes else math.inf if errors else 0.0
    return Misfit(int(count), original.size, error, math.sqrt(errors / least) if least else 0.0)


def gain(ours: np.ndarray, original: np.ndarray) -> tuple[float, float]:
    """Return the factor that best turns an original into ours, and how far from 1 its other errors may take that."""
    a, e = ours.astype(np.float64).ravel(), original.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        factor = (a @ e) / (e @ e)
        rest = np.linalg.norm(a - factor * e) / np.linalg.norm(a)
    # Values that round to zero or are clipped shrink a matrix, by no more than the share of its energy that they move.
    return float(factor), float(SIGMAS * rest / math.sqrt(e.size) + 2 * rest**2)


def row_factors(low: np.ndarray, high: np.ndarray, original: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and greatest factor that puts each original row into its cells. They cross if none does."""
    with np.errstate(all="ignore"):
        ends = low / original.astype(np.float64), high / original.astype(np.float64)
    least, greatest = (
        np.where(original == 0, -np.inf, np.minimum(*ends)),
        np.where(original == 0, np.inf, np.maximum(*ends)),
    )
    is_zero = ~original.any(axis=1)
    return np.where(is_zero, 1.0, least.max(axis=1)), np.where(is_zero, 1.0, greatest.min(axis=1))


def _squares(values: np.ndarray) -> float:
    """BLAS would start threads of its own."""
    return float(np.einsum("i,i", flat := values.reshape(-1), flat))


def _pieces(values: np.ndarray | View) -> list[slice]:
    rows = max(_PIECE * values.shape[0] // values.size, 1)
    return [slice(start, start + rows) for start in range(0, values.shape[0], rows)]


@cache
def _edges(element: ElementType) -> np.ndarray:
    """Return where one level's cell ends and the next begins."""
    if element.kind == "integer":
        levels = np.arange(element.limits[0], element.limits[1] + 1)
    elif element.name == "nf4":
        levels = NF4_VALUES
    else:
        values = np.arange(2**element.bits, dtype=np.uint8).view(element.dtype).astype(np.float32)
        levels = np.unique(values[np.isfinite(values)])
    return np.array([-np.inf, *(levels[1:] + levels[:-1]) / 2, np.inf], np.float32)
