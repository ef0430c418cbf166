"""Comparing a tensor with its reference."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from ovdebug.checks.hints import find_hint
from ovdebug.checks.tally import tally
from ovdebug.checks.tolerance import Tolerance, choose_tolerance
from ovdebug.display import Displayed
from ovdebug.errors import OvdebugError
from ovdebug.tensors.convert import as_view
from ovdebug.tensors.preview import format_value
from ovdebug.tensors.view import View, describe
from ovdebug.text import counted


@dataclass(frozen=True, slots=True)
class Difference:
    """The two values at one position."""

    index: tuple[int, ...]
    expected: Any
    actual: Any

    def __str__(self) -> str:
        for digits in (6, 9, 17):
            ref, act = format_value(self.expected, digits), format_value(self.actual, digits)
            if ref != act:
                break
        return f"{list(self.index)} ref = {ref} act = {act}"


@dataclass(frozen=True, slots=True, repr=False)
class Comparison(Displayed):
    """How a tensor differs from its reference. True when values were compared and all are within the tolerance.

    `max_abs` is NaN when one side alone has a NaN. `rel_l2` and `cosine` cover the positions where both sides are
    finite. A figure that does not exist, such as the cosine of zeros, is NaN. `hint` names the usual slip, such as
    transposed axes, that accounts for the difference, if one does.
    """

    actual_type: str
    expected_type: str
    tolerance: Tolerance
    size: int
    mismatches: int
    problem: str | None = None
    first: tuple[Difference, ...] = ()
    worst: Difference | None = None
    max_abs: float = math.nan
    rel_l2: float = math.nan
    cosine: float = math.nan
    lone_nans: int = 0
    shared_nans: int = 0
    hint: str | None = None
    # Of a tensor of a whole run: the root mean square of its tokens' errors, and which test of logits it failed.
    token_error: float | None = None
    reason: str | None = None
    # Of logits: their KL divergence, and whether the likeliest token is the same.
    kl: float | None = None
    same_top1: bool | None = None

    def __bool__(self) -> bool:
        return not self.mismatches and self.problem is None

    @property
    def worst_index(self) -> tuple[int, ...] | None:
        """Where the worst mismatch is or, without any, the largest difference."""
        return self.worst.index if self.worst else None

    @property
    def summary(self) -> str:
        """The verdict and the figures, on one line."""
        if self.problem:
            return f"MISMATCH: {self.problem}"
        if self:
            parts = [f"match: {counted(self.size, 'value')}".replace(",", "")]
        else:
            parts = [f"MISMATCH: {self.mismatches} of {self.size} values differ"]
        figures = (("max abs", self.max_abs, ".3g"), ("rel L2", self.rel_l2, ".3g"), ("cosine", self.cosine, ".6g"))
        parts += [f"{label} {value:{form}}" for label, value, form in figures if not math.isnan(value)]
        if self.lone_nans:
            parts.append(f"!! {self.lone_nans} NaN on one side only")
        if self.shared_nans:
            parts.append(f"!! {self.shared_nans} NaN on both sides")
        return ", ".join(parts) + (f"; {self.reason}" if self.reason else "")

    def __str__(self) -> str:
        lines = [self.summary]
        if not self.problem:
            lines.append(f"act {self.actual_type}, ref {self.expected_type}, tolerance {self.tolerance}")
        lines += map(str, self.first)
        if self.mismatches > len(self.first) > 0:
            lines.append(f"... and {self.mismatches - len(self.first)} more")
        if self.mismatches > 1 and self.worst:
            lines.append(f"worst: {self.worst}")
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n  ".join(lines)

    __repr__ = __str__


def compare(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> Comparison:
    """Compare two tensors value by value. Shapes must be equal: nothing is broadcast."""
    for one, other in ((actual, expected), (expected, actual)):
        if isinstance(one, PathLike) or (isinstance(one, str) and as_view(other).element.kind != "string"):
            raise OvdebugError(f"{str(one)[:200]!r} is no tensor. If it is a file, read it first: ovdebug.load(path).")
    a, e = as_view(actual), as_view(expected)
    return compare_views(a, e, choose_tolerance(a.element, e.element, rtol, atol))


def compare_views(actual: View, expected: View, tolerance: Tolerance) -> Comparison:
    """Compare two views with a tolerance that is already chosen."""
    types = describe(actual.element, actual.shape), describe(expected.element, expected.shape)
    size = max(actual.size, expected.size)
    is_text = actual.element.kind == "string"
    if actual.shape != expected.shape:
        problem = f"shapes differ: act is {types[0]}, ref is {types[1]}"
        return Comparison(*types, tolerance, size, size, problem, hint=find_hint(actual, expected, tolerance, None))
    if is_text != (expected.element.kind == "string"):
        return Comparison(*types, tolerance, size, size, f"types differ: act is {types[0]}, ref is {types[1]}")
    if not size:
        return Comparison(*types, tolerance, 0, 0, f"nothing was compared: both tensors are empty, {types[0]}")

    def difference(at: int) -> Difference:
        values = (view.flat(at, at + 1).astype(view.element.wide).item() for view in (expected, actual))
        return Difference(tuple(map(int, np.unravel_index(at, actual.shape))), *values)

    found = tally(actual, expected, tolerance)
    norms = found.actual_norm * found.expected_norm
    if found.expected_norm:
        rel_l2 = found.difference_norm / found.expected_norm
    else:
        rel_l2 = math.inf if found.difference_norm else math.nan if found.mismatches or is_text else 0.0
    return Comparison(
        *types,
        tolerance,
        size,
        found.mismatches,
        first=tuple(map(difference, found.first)),
        worst=difference(-found.worst[3]),
        max_abs=math.nan if found.lone_nans or is_text else found.max_abs,
        rel_l2=rel_l2,
        cosine=min(max(found.product / norms, -1.0), 1.0) if 0 < norms < math.inf else math.nan,
        lone_nans=found.lone_nans,
        shared_nans=found.shared_nans,
        hint=find_hint(actual, expected, tolerance, found),
    )


def assert_close(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Raise AssertionError, with the whole comparison as its message, unless the tensors match."""
    __tracebackhide__ = True
    if not (result := compare(actual, expected, rtol=rtol, atol=atol)):
        raise AssertionError(str(result))


def max_diff(a: Any, b: Any) -> float:
    """Return the largest absolute difference, or NaN when one side alone has a NaN."""
    result = compare(a, b, rtol=0, atol=math.inf)
    if result.problem:
        raise OvdebugError(f"There is no largest difference, because {result.problem}.")
    return result.max_abs
