"""The usual slips behind a comparison that fails badly. A hint is given only where it accounts for the difference.

Each slip is tried on a bounded sample, so a hint costs the same for any size and keeps no tensor alive.

A failed comparison names one slip, as `hint`, if undoing it leaves no more than the tolerance or 3% of the difference:
transposed or permuted axes (up to five), a constant scale or offset, a shift by one token, bf16 bits read as f16 or the
reverse, or left against right padding. Above 1,024 values a slip is tried on a sample, and the hint says so. Failing
those, the hint names the row, head or channel that holds every mismatch, which is counted in full.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from ovdebug.checks.regions import axis_name, confined
from ovdebug.checks.sampling import SAMPLE, beyond, explains, gaps, spread, take
from ovdebug.checks.tally import Tally
from ovdebug.checks.tolerance import Tolerance
from ovdebug.tensors.view import View
from ovdebug.text import counted

_MAX_PERMUTED_AXES = 5
_MAX_PADDED_TOKENS = 1 << 15


@dataclass(frozen=True, slots=True)
class _Case:
    """Two tensors, and their values `a` and `e` at the flat indices `at`."""

    actual: View
    expected: View
    tolerance: Tolerance
    at: np.ndarray
    a: np.ndarray
    e: np.ndarray

    def fits(self, guess: np.ndarray) -> bool:
        return explains(self.a, guess, gaps(self.a, self.e), self.tolerance)


def find_hint(actual: View, expected: View, tolerance: Tolerance, found: Tally | None) -> str | None:
    """Name the slip that turns `expected` into `actual`. `found` is their tally, or None where their shapes differ."""
    if "string" in (actual.element.kind, expected.element.kind) or min(actual.size, expected.size) < 2:
        return None
    if found is not None and found.mismatches < 2:
        return None
    with np.errstate(all="ignore"):
        at = spread(min(actual.size, expected.size))
        if found is not None and actual.size > SAMPLE:
            at = np.concatenate([at, found.first, [-found.worst[3]]])
        case = _Case(actual, expected, tolerance, at, take(actual, at), take(expected, at))
        wrong = beyond(case.a, case.e, tolerance)
        if found is None:
            slips = [_reshaped, _permuted] if actual.size == expected.size else [_one_longer]
        else:
            # A sample says nothing of a difference that it hardly touches.
            is_seen = np.count_nonzero(wrong) >= (32 if actual.size > SAMPLE else 2)
            slips = [_misread, _rescaled, _permuted, _padded, _shifted] if is_seen else []
        hint = next((hint for slip in slips for hint in slip(case)), None)
    if hint is None:
        return None if found is None else confined(actual, expected, tolerance, found, at[wrong])
    return f"{hint} (tried on a sample)" if actual.size > SAMPLE else hint


def _misread(case: _Case) -> Iterator[str]:
    for true, read in permutations(("f16", "bf16")):
        for side, wrong, right in (("act", case.a, case.e), ("ref", case.e, case.a)):
            bits = _to_bits(wrong, read)
            if np.array_equal(_from_bits(bits, read), wrong, equal_nan=True):
                undone = _from_bits(bits, true)
                if explains(undone, right, gaps(wrong, right), case.tolerance):
                    cause = ", as ov.Tensor.data shows them" if true == "bf16" else ""
                    yield f"{side} holds {true} bits read as {read}{cause}"


def _to_bits(values: np.ndarray, half: str) -> np.ndarray:
    # A bf16 is the top half of an f32. Shifting spares every mismatch the slow import of ml_dtypes.
    if half == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16).view(np.uint16)


def _from_bits(bits: np.ndarray, half: str) -> np.ndarray:
    values = (bits.astype(np.uint32) << 16).view(np.float32) if half == "bf16" else bits.view(np.float16)
    return values.astype(np.float64)


def _rescaled(case: _Case) -> Iterator[str]:
    finite = np.isfinite(case.a) & np.isfinite(case.e)
    a, e = case.a[finite], case.e[finite]
    for side, values, other in (("act", case.a, e), ("ref", case.e, a)):
        if not values.any() and other.any():
            yield f"{side} is all zeros"
    # A line goes through any two points, and a constant is a multiple of any other.
    if a.size < 3 or not np.ptp(a) or not np.ptp(e):
        return
    scale, offset = a @ e / (e @ e), np.mean(a - e)
    slope = (a - a.mean()) @ (e - e.mean()) / np.sum((e - e.mean()) ** 2)
    lines = [(scale, 0.0), (1.0, offset), (slope, a.mean() - slope * e.mean())]
    errors = [np.linalg.norm(a - (k * e + b)) for k, b in lines]
    simple = int(errors[1] < errors[0])
    needs_both = (
        errors[2] < errors[simple] / 10 and beyond(a, lines[simple][0] * e + lines[simple][1], case.tolerance).any()
    )
    if needs_both and np.unique(e).size < 4:
        return
    k, b = lines[2 if needs_both else simple]
    if case.fits(k * case.e + b):
        digits = 4 if abs(k - 1) > 1e-3 else 7
        times, plus = f" * {k:.{digits}g}" if k != 1 else "", f" {'-' if b < 0 else '+'} {abs(b):.4g}" if b else ""
        what = "scale and offset" if times and plus else "scale" if times else "offset"
        yield f"a constant {what}: act = ref{times}{plus}"


def _reshaped(case: _Case) -> Iterator[str]:
    if not beyond(case.a, case.e, case.tolerance).any() and np.unique(case.e).size > 1:
        yield "the values match in their flat order, so one side is only reshaped"


def _permuted(case: _Case) -> Iterator[str]:
    """Try each order of axes, also where a file of another order was given the shape that it should have had."""
    before = gaps(case.a, case.e)
    # A few values that differ rule out nearly every order.
    probe = np.argsort(before)[-16:]
    if not before.any():
        return
    sides = (
        ("act", case.a, case.actual.shape, "ref", case.expected),
        ("ref", case.e, case.expected.shape, "act", case.actual),
    )
    for keeps_shape, (side, values, shape, other, source) in product((True, False), sides):
        for order in _orders(source.shape):
            if (_sizes(source.shape, order) == _sizes(shape)) != keeps_shape:
                continue
            closer = gaps(values[probe], _transposed(source, order, case.at[probe])) <= before[probe] / 4
            if closer.mean() > 0.5 and explains(values, _transposed(source, order, case.at), before, case.tolerance):
                what = "transposed" if sum(axis != at for at, axis in enumerate(order)) == 2 else "permuted"
                tail = "" if keeps_shape else f", reshaped to {side}'s shape: one side was stored in another layout"
                yield f"{what} axes: {side} is {other}.transpose{order}{tail}"


def _orders(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for moved in list(permutations(axes))[1:] if len(axes) <= _MAX_PERMUTED_AXES else []:
        places = dict(zip(axes, moved, strict=True))
        yield tuple(places.get(axis, axis) for axis in range(len(shape)))


def _sizes(shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> list[int]:
    return [shape[axis] for axis in order or range(len(shape)) if shape[axis] > 1]


def _transposed(view: View, order: tuple[int, ...], at: np.ndarray) -> np.ndarray:
    index = np.unravel_index(at, [view.shape[axis] for axis in order])
    return take(view, np.ravel_multi_index([index[order.index(axis)] for axis in range(len(order))], view.shape))


def _shifted(case: _Case) -> Iterator[str]:
    shape = case.actual.shape
    before = gaps(case.a, case.e)
    for axis, index in enumerate(np.unravel_index(case.at, shape)):
        for step, word in ((-1, "late"), (1, "early")):
            if shape[axis] == 1:
                break
            inside = index != (0 if step < 0 else shape[axis] - 1)
            if np.count_nonzero(before[inside]) >= max(3, np.count_nonzero(before) / 3) and np.ptp(case.a[inside]):
                guess = take(case.expected, case.at[inside] + step * math.prod(shape[axis + 1 :]))
                if explains(case.a[inside], guess, before[inside], case.tolerance):
                    unit = axis_name(case.expected, axis)
                    yield f"shifted by one {unit}: along axis {axis}, act[i] is ref[i{step:+d}], so act is {word}"


def _one_longer(case: _Case) -> Iterator[str]:
    sides = [("act", case.actual), ("ref", case.expected)]
    (_, short), (side, long) = sorted(sides, key=lambda pair: pair[1].size)
    extra = [x - y for x, y in zip(long.shape, short.shape, strict=False)]
    if len(long.shape) != len(short.shape) or sum(map(abs, extra)) != 1:
        return
    axis, index, values = extra.index(1), np.unravel_index(case.at, short.shape), take(short, case.at)
    aligned = np.ravel_multi_index(index, long.shape)
    moved = take(long, aligned + math.prod(long.shape[axis + 1 :]))
    if explains(values, moved, gaps(values, take(long, aligned)), case.tolerance):
        yield f"shifted by one {axis_name(long, axis)}: {side} has one more at the start of axis {axis}"


def _padded(case: _Case) -> Iterator[str]:
    """Look for sequences that end where the others' start, each moved by its own amount of padding."""
    shape = case.actual.shape
    axis = min(len(shape) - 1, 2 if len(shape) == 4 else 1)
    tokens, width = shape[axis], math.prod(shape[axis + 1 :])
    if not 3 <= tokens <= _MAX_PADDED_TOKENS:
        return
    rows = spread(math.prod(shape[:axis]), min(16, _MAX_PADDED_TOKENS // tokens))
    at = (rows[:, None, None] * tokens + np.arange(tokens)[:, None]) * width + spread(width, 4)
    a, e = take(case.actual, at), take(case.expected, at)
    errors = gaps(a, e).max(axis=(1, 2))
    # The longest sequence has no padding, and differs by rounding at most.
    differing = np.flatnonzero((errors > errors.max() / 30) | np.isinf(errors))
    for left, right, sides in ((a, e, ("act", "ref")), (e, a, ("ref", "act"))):
        pads = []
        for row in differing:
            if not (pad := _padding(left[row], right[row], case.tolerance)):
                break
            pads.append(pad)
        else:
            counts = sorted(set(pads))
            # One token in every sequence is a plain shift.
            if pads and (counts != [1] or len(differing) < len(rows)):
                amount = f"{counts[0]} to {counts[-1]} tokens" if len(counts) > 1 else counted(counts[0], "token")
                yield f"left against right padding: {sides[0]} has {amount} of it on the left, {sides[1]} on the right"


def _padding(left: np.ndarray, right: np.ndarray, tolerance: Tolerance) -> int | None:
    """Return how many tokens `left` has before it goes on as `right` starts."""
    distances = gaps(left[1:], np.broadcast_to(right[0], left[1:].shape)).max(axis=1)
    for count in (np.argsort(distances, kind="stable")[:2] + 1).tolist():
        kept = right[:-count]
        is_filler = bool((left[:count] == left[0]).all() and (right[-count:] == left[0]).all())
        # A few values, or many equal ones, line up by chance.
        if is_filler or (len(kept) > 1 and np.unique(kept).size >= 4):
            before = gaps(left, right)[: len(kept)]
            if np.array_equal(left[count:], kept) or explains(left[count:], kept, before, tolerance):
                return count
    return None
