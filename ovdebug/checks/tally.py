"""Adding up the differences between two tensors of one shape, a piece at a time."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ovdebug.checks.tolerance import Tolerance
from ovdebug.tensors.statistics import dot
from ovdebug.tensors.threads import in_parts
from ovdebug.tensors.view import CHUNK, View

LISTED = 10

# Within these, squares neither vanish nor overflow in f32, whose range is 1e-38 to 3e38.
_LEAST_SUM, _MOST_SUM, _LEAST_GAP = 1e-20, 1e30, 1e-15


@dataclass(slots=True)
class Tally:
    """Counts, extremes and norms. Norms cover the positions where both sides are finite; indices are flat."""

    mismatches: int = 0
    first: list[int] = field(default_factory=list)
    max_abs: float = 0.0
    # (is a mismatch, is NaN, size of the difference, -index): the greatest is the worst, the earliest on a tie.
    worst: tuple[bool, bool, float, int] = (False, False, 0.0, 0)
    lone_nans: int = 0
    shared_nans: int = 0
    difference_norm: float = 0.0
    actual_norm: float = 0.0
    expected_norm: float = 0.0
    product: float = 0.0

    def merge(self, later: "Tally") -> None:
        self.mismatches += later.mismatches
        self.first = (self.first + later.first)[:LISTED]
        self.max_abs = max(self.max_abs, later.max_abs)
        self.worst = max(self.worst, later.worst)
        self.lone_nans += later.lone_nans
        self.shared_nans += later.shared_nans
        self._add_norms(later.difference_norm, later.actual_norm, later.expected_norm, later.product)

    def add_plain(
        self, start: int, actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, scratch: np.ndarray
    ) -> bool:
        """Add a piece in f32 arithmetic. Return False, adding nothing, when its values are too special for that."""
        gap, spare = scratch[0, : actual.size], scratch[1, : actual.size]
        np.subtract(actual, expected, out=gap)
        # The sums of the squares.
        of_gap, of_actual, of_expected = float(gap.dot(gap)), float(actual.dot(actual)), float(expected.dot(expected))
        if not (_LEAST_SUM < of_actual < _MOST_SUM and _LEAST_SUM < of_expected < _MOST_SUM):
            return False
        at = int(np.abs(gap, out=gap).argmax())
        largest = float(gap[at])
        if 0 < largest < _LEAST_GAP:
            return False
        # The product follows from the norms, unless they are so unlike that it would cancel.
        product = (of_actual + of_expected - of_gap) / 2
        if not of_gap < min(of_actual, of_expected):
            product = float(actual.dot(expected))
        self._add_norms(math.sqrt(of_gap), math.sqrt(of_actual), math.sqrt(of_expected), product)
        self._add_largest(start, at, largest)
        if largest <= tolerance.atol:
            return True
        # Until one fails, most pieces pass on rtol alone, which takes fewer passes to see.
        if not self.mismatches and np.abs(np.divide(gap, expected, out=spare), out=spare).max() <= tolerance.rtol:
            return True
        limit = np.abs(expected, out=spare)
        limit *= tolerance.rtol
        limit += tolerance.atol
        self._add_mismatches(start, gap > limit, gap, at)
        return True

    def add_exact(self, start: int, actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> None:
        """Add a piece of any numeric types, with any values."""
        a, e = actual.astype(np.float64), expected.astype(np.float64)
        gap = np.abs(a - e)
        if "f" not in (actual.dtype.kind, expected.dtype.kind) or actual.dtype.kind != expected.dtype.kind:
            # f64 cannot tell neighbouring integers apart up there. Python's integers can.
            huge = np.flatnonzero((np.abs(a) >= 2**53) & (np.abs(e) >= 2**53) & np.isfinite(gap))
            pairs = zip(actual[huge].tolist(), expected[huge].tolist(), strict=True)
            gap[huge] = [abs(int(x) - int(y)) for x, y in pairs]
        wrong = gap > tolerance.atol + tolerance.rtol * np.abs(e)
        if not np.isfinite(gap).all():
            special = ~(np.isfinite(a) & np.isfinite(e))
            shared, lone = np.isnan(a) & np.isnan(e), np.isnan(a) != np.isnan(e)
            same = shared | (a == e)
            wrong[special] = ~same[special]
            gap[same | lone] = 0
            self.shared_nans += int(shared.sum())
            if lone.any():
                self.lone_nans += int(lone.sum())
                self.worst = max(self.worst, (True, True, 0.0, -start - int(lone.argmax())))
            a[special] = e[special] = 0
            finite_gap = np.where(special, 0, gap)
        else:
            finite_gap = gap
        self._add_norms(_norm(finite_gap), _norm(a), _norm(e), dot(a, e))
        at = int(gap.argmax())
        self._add_largest(start, at, float(gap[at]))
        self._add_mismatches(start, wrong, gap, at)

    def add_strings(self, start: int, actual: np.ndarray, expected: np.ndarray) -> None:
        wrong = actual != expected
        self._add_mismatches(start, wrong, wrong, int(wrong.argmax()))

    def _add_largest(self, start: int, at: int, size: float) -> None:
        self.max_abs = max(self.max_abs, size)
        self.worst = max(self.worst, (False, False, size, -start - at))

    def _add_mismatches(self, start: int, wrong: np.ndarray, gap: np.ndarray, largest_at: int) -> None:
        if not (count := int(np.count_nonzero(wrong))):
            return
        self.mismatches += count
        if len(self.first) < LISTED:
            self.first += (np.flatnonzero(wrong)[: LISTED - len(self.first)] + start).tolist()
        if not self.worst[0] or gap[largest_at] > self.worst[2]:
            at = largest_at if wrong[largest_at] else int(np.where(wrong, gap, -1).argmax())
            self.worst = max(self.worst, (True, False, float(gap[at]), -start - at))

    def _add_norms(self, difference: float, actual: float, expected: float, product: float) -> None:
        self.difference_norm = math.hypot(self.difference_norm, difference)
        self.actual_norm = math.hypot(self.actual_norm, actual)
        self.expected_norm = math.hypot(self.expected_norm, expected)
        self.product += product


def tally(actual: View, expected: View, tolerance: Tolerance) -> Tally:
    """Compare two tensors of one shape. Large ones are split among a few threads."""
    total, *rest = in_parts(actual.size, partial(_tally_range, actual, expected, tolerance))
    for part in rest:
        total.merge(part)
    return total


def _tally_range(actual: View, expected: View, tolerance: Tolerance, begin: int, end: int) -> Tally:
    result = Tally()
    plain = all(view.element.kind == "float" and view.element.bits <= 32 for view in (actual, expected))
    # f32 pieces are larger, so that the threads hand the GIL over less often.
    piece = 2 * CHUNK if plain else CHUNK
    scratch = np.empty((2, min(piece, end - begin) * plain), np.float32)
    with np.errstate(all="ignore"):
        for start in range(begin, end, piece):
            a, e = (view.flat(start, min(start + piece, end)) for view in (actual, expected))
            if actual.element.kind == "string":
                result.add_strings(start, a, e)
                continue
            a = a.astype(np.float32 if plain else actual.element.wide, copy=False)
            e = e.astype(np.float32 if plain else expected.element.wide, copy=False)
            if not (plain and result.add_plain(start, a, e, tolerance, scratch)):
                result.add_exact(start, a, e, tolerance)
    return result


def _norm(values: np.ndarray) -> float:
    squares = dot(values, values)
    if 1e-280 < squares < 1e280:
        return math.sqrt(squares)
    scale = float(np.abs(values).max())
    return scale * float(np.linalg.norm(values / scale)) if 0 < scale < math.inf else scale
