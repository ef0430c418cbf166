"""Judging a tensor of one run against the same tensor of another."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ovdebug.checks.comparison import Comparison, compare_views
from ovdebug.checks.files import compare_stored
from ovdebug.checks.rows import row_errors
from ovdebug.checks.tolerance import Tolerance
from ovdebug.formats.stored import Stored
from ovdebug.tensors.statistics import Statistics
from ovdebug.tensors.view import View

# Two healthy runs add up their sums in another order and may cache keys in f16. After thirty blocks no default
# tolerance of a type holds, so a recorded trace is matched by the error of each token's row.
ROW_LIMIT = 0.01


def judge(
    actual: View | Stored, expected: Stored, *, whole_run: bool, rtol: float | None, atol: float | None
) -> Comparison:
    """Compare value by value or, for a whole run without a given tolerance, row by row."""
    ours = actual if isinstance(actual, Stored) else Stored(actual)
    actual, view = ours.view, expected.view
    comparable = actual.size and actual.shape == view.shape and actual.element.kind == view.element.kind == "float"
    if not (whole_run and comparable and rtol is None and atol is None):
        return compare_stored(ours, expected, rtol=rtol, atol=atol)
    if ours.rounding or expected.rounding:
        # Text can lose more than the limit of a row of small values. It also prints ids as floats, which get no slack.
        result = compare_stored(ours, expected)
        untyped = not (ours.has_type or expected.has_type)
        if result or (untyped and np.array_equal(view.array(), np.trunc(view.array()))):
            return result
    origin = f"default for traces: each token within {ROW_LIMIT:.0%}"
    errors = row_errors(actual.array(), view.array())
    if errors.max() <= ROW_LIMIT:
        result = compare_views(actual, view, Tolerance(0.0, math.inf, origin))
        return replace(result, tolerance=Tolerance(0.0, result.max_abs, origin))
    # A row beyond the limit has a value beyond this share of its root mean square: show those values.
    worst = view.array()[np.unravel_index(errors.argmax(), errors.shape)].astype(np.float64)
    typical = float(np.sqrt(np.mean(np.square(np.where(np.isfinite(worst), worst, 0)))))
    return compare_views(actual, view, Tolerance(0.0, ROW_LIMIT * typical, origin))


def judge_statistics(actual: Statistics, expected: Statistics, rtol: float | None, atol: float | None) -> Comparison:
    """Compare the minimum, maximum, mean and spread of two tensors, which is all that a statistics trace has."""
    figures = [np.array([one.min, one.max, one.mean, one.std], dtype=np.float64) for one in (actual, expected)]
    slack = 0.0 if isinstance(expected.min, int) else ROW_LIMIT
    tolerance = Tolerance(
        slack if rtol is None else rtol,
        slack * (expected.std or 0.0) if atol is None else atol,
        "of min, max, mean and std",
    )
    result = replace(compare_views(View.of_array(figures[0]), View.of_array(figures[1]), tolerance), hint=None)
    for count in ("size", "nan", "inf"):
        if (a := getattr(actual, count)) != (e := getattr(expected, count)):
            return replace(result, problem=f"the {count} counts differ: act has {a}, ref has {e}")
    return result


def only_fed(names: Iterable[str]) -> bool:
    """Whether these are no more than the ids and their bookkeeping, which two runs share whatever they compute."""
    return all(plain_name(name) in ("input_ids", "attention_mask", "position_ids", "beam_idx") for name in names)


def plain_name(name: str) -> str:
    """Return a tensor's name without its model and its sequence."""
    return name.rpartition("/")[2].partition("#")[0]


def is_logits(name: str) -> bool:
    return plain_name(name) == "logits"


def last_token_alike(actual: View, expected: View) -> tuple[View, View]:
    """GenAI computes logits for the last token only. Where one side has just that, cut the other to it."""
    if len(actual.shape) == len(expected.shape) == 3 and min(actual.shape[1], expected.shape[1]) == 1:
        return View.of_array(actual.array()[:, -1:]), View.of_array(expected.array()[:, -1:])
    return actual, expected
