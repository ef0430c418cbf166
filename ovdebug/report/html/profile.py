"""A pair of tensors in a few hundred bytes: statistics, the worst values and a histogram."""

from dataclasses import dataclass

import numpy as np

from ovdebug.tensors.preview import format_value
from ovdebug.tensors.statistics import Statistics, measure
from ovdebug.tensors.view import CHUNK, View, describe

_BINS = 24
_WORST = 5


@dataclass(frozen=True, slots=True)
class Profile:
    """Each pair has the actual side first. `worst` has rows of index, actual value, expected value and difference."""

    statistics: list[list[str]]
    worst: list[list[str]]
    range: list[str]
    counts: list[list[int]]


def profile(actual: View, expected: View) -> Profile | None:
    """Describe two numeric tensors, reading a piece at a time."""
    sides = actual, expected
    if any(view.element.kind == "string" or not view.size for view in sides):
        return None
    measured = [measure(view) for view in sides]
    ends = [float(end) for one in measured for end in (one.min, one.max) if end is not None]
    low, high = min(ends, default=0.0), max(ends, default=0.0)
    return Profile(
        [figures(describe(view.element, view.shape), one) for view, one in zip(sides, measured, strict=True)],
        _worst(actual, expected) if actual.shape == expected.shape else [],
        [format_value(low), format_value(high)],
        [_histogram(view, low, high) for view in sides] if ends else [],
    )


def figures(type_text: str, one: Statistics) -> list[str]:
    """Return type, minimum, maximum, mean, spread and the counts of NaN and Inf."""
    values = (one.min, one.max, one.mean, one.std, one.nan, one.inf)
    return [type_text, *("none" if value is None else format_value(value) for value in values)]


def differences(actual: View, expected: View, start: int, stop: int) -> np.ndarray:
    """Return actual minus expected, for a range in row-major order. The same NaN or Inf on both sides gives zero."""
    a, e = (view.flat(start, stop).astype(np.float64) for view in (actual, expected))
    with np.errstate(all="ignore"):
        return np.where((a == e) | (np.isnan(a) & np.isnan(e)), 0.0, a - e)


def _histogram(view: View, low: float, high: float) -> list[int]:
    counts = np.zeros(_BINS, np.int64)
    for chunk in view.chunks():
        values = chunk.astype(np.float64)
        # Halves, because the width of a range that spans the type overflows.
        share = (values[np.isfinite(values)] / 2 - low / 2) / (high / 2 - low / 2 or 1)
        counts += np.bincount((share * _BINS).astype(np.int64).clip(0, _BINS - 1), minlength=_BINS)
    return counts.tolist()


def _worst(actual: View, expected: View) -> list[list[str]]:
    found: list[tuple[float, int, float]] = []
    for start in range(0, actual.size, CHUNK):
        gaps = differences(actual, expected, start, start + CHUNK)
        sizes = np.where(np.isnan(gaps), np.inf, np.abs(gaps))
        largest = np.argpartition(-sizes, min(_WORST, sizes.size) - 1)[:_WORST].tolist()
        found = sorted(found + [(-sizes[i], start + i, float(gaps[i])) for i in largest if sizes[i]])[:_WORST]
    return [
        [
            str([int(i) for i in np.unravel_index(at, actual.shape)]),
            *(format_value(view.flat(at, at + 1).astype(view.element.wide).item(), 6) for view in (actual, expected)),
            format_value(gap, 3),
        ]
        for _, at, gap in found
    ]
