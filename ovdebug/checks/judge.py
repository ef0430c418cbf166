"""Whether a tensor of one run is the same as its partner in another."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.comparison import Comparison, compare_views
from ovdebug.checks.files import compare_stored
from ovdebug.checks.logits import LogitError, logit_error
from ovdebug.checks.precision import LEAST_NOISE, output_limit, token_limit, unit
from ovdebug.checks.rows import ordinary, row_errors
from ovdebug.checks.tolerance import Tolerance
from ovdebug.formats.stored import Stored
from ovdebug.tensors.statistics import Statistics
from ovdebug.tensors.view import View

# With fewer tokens than this, their median says no more than the worst does.
_ENOUGH_FOR_A_MEDIAN = 8
# In a long prompt a rare token sits where an activation switches, and coarse rounding tips it. So one token in this
# many may be this many times over the limit.
_RARE, _TIPPED = 64, 4
# What a hybrid's layers keep besides keys and values. These have no token axis.
WHOLE_PARTS = ("conv", "recurrent")


@dataclass(frozen=True, slots=True)
class Judge:
    """Compares value by value or, where rounding has added up over a `whole_run`, within `noise`.

    A given tolerance always means value by value. `basis` says in words where the noise comes from. `exact` runs
    round alike, so not even a tensor's own type adds to it.
    """

    whole_run: bool = False
    rtol: float | None = None
    atol: float | None = None
    noise: float = LEAST_NOISE
    basis: str = "f32"
    exact: bool = False

    @property
    def limits(self) -> str | None:
        """What a pass may hide, in words. Value by value, each comparison states its own tolerance."""
        if self._by_value:
            return None
        logits, token = output_limit(self.noise), token_limit(self.noise)
        return f"logits within {logits:.1%} and each token of a layer within {token:.1%}, for {self.basis}"

    @property
    def _by_value(self) -> bool:
        return not self.whole_run or self.rtol is not None or self.atol is not None

    def __call__(self, name: str, actual: View | Stored, expected: Stored) -> Comparison:
        ours = actual if isinstance(actual, Stored) else Stored(actual)
        a, e = ours.view, expected.view
        if not (a.size and a.shape == e.shape and a.element.kind == e.element.kind == "float"):
            return compare_stored(ours, expected, rtol=self.rtol, atol=self.atol)
        if self._by_value or ours.rounding or expected.rounding or not (ours.has_type or expected.has_type):
            # Text can lose more than the limit of a row of small values. It also prints ids as floats.
            result = compare_stored(ours, expected, rtol=self.rtol, atol=self.atol)
            if self._by_value or result or not (result.tolerance.rtol or result.tolerance.atol):
                return _with_logits(result, a, e) if is_logits(name) else result
        judge = self._widened(a, e)
        if is_whole_state(name):
            return judge._of_rows(a, e, False, whole=True)
        return judge._of_logits(a, e) if is_logits(name) and a.shape else judge._of_rows(a, e, _is_head(name))

    def statistics(self, name: str, actual: Statistics, expected: Statistics) -> Comparison:
        """Compare the minimum, maximum, mean and spread of two tensors, which is all that a statistics trace has."""
        figures = [np.array([one.min, one.max, one.mean, one.std], dtype=np.float64) for one in (actual, expected)]
        slack = 0.0 if isinstance(expected.min, int) else token_limit(self.noise)
        problem = None
        if is_logits(name) and not self._by_value and actual.std and expected.std:
            # As far as these figures can judge a distribution: a shift is no error, and the spread shows a temperature.
            offset = abs(figures[1][2]) / expected.std
            figures = [one - one[2] * np.array([1, 1, 1, 0]) for one in figures]
            error = LogitError(0, 0, 0, 0, actual.std / expected.std - 1, True, expected.std, offset)
            problem = str(error) if error.size > output_limit(self.noise) else None
            slack *= 1 + offset / output_limit(1)
        tolerance = Tolerance(
            slack if self.rtol is None else self.rtol,
            slack * (expected.std or 0.0) if self.atol is None else self.atol,
            "of min, max, mean and std",
        )
        result = compare_views(View.of_array(figures[0]), View.of_array(figures[1]), tolerance)
        result = replace(result, problem=problem, hint=None, shared_nans=min(actual.nan, expected.nan))
        for count in ("size", "nan", "inf"):
            if (a := getattr(actual, count)) != (e := getattr(expected, count)):
                return replace(result, problem=f"the {count} counts differ: act has {a}, ref has {e}")
        return result

    def _widened(self, *views: View) -> "Judge":
        coarsest = max((view.element for view in views if view.element.bits == 16), key=unit, default=None)
        if self.exact or unit(coarsest) <= self.noise:
            return self
        return replace(self, noise=unit(coarsest), basis=str(coarsest))

    def _of_rows(self, actual: View, expected: View, centred: bool, whole: bool = False) -> Comparison:
        """A `whole` value has no tokens, and is one row."""
        a, e = (view.array().reshape(1, -1) if whole else view.array() for view in (actual, expected))
        errors = row_errors(a, e)
        if centred and a.ndim and np.isfinite(errors).all():
            errors = np.minimum(errors, row_errors(a - (a - e).mean(axis=-1, keepdims=True), e))
        limit, which, at = token_limit(self.noise), "each token", int(errors.argmax())
        typical = max(output_limit(self.noise), token_limit(LEAST_NOISE))
        if self.noise > LEAST_NOISE and errors.max() <= _TIPPED * limit:
            at = int(np.argsort(errors, axis=None)[-1 - errors.size // _RARE])
        if errors.flat[at] <= limit and errors.size >= _ENOUGH_FOR_A_MEDIAN and np.median(errors) > typical:
            limit, which, at = typical, "the median token", int(np.argsort(errors, axis=None)[errors.size // 2])
        origin = f"default for {self.basis}: {which} within {limit:.1%}"
        atol = None
        if errors.flat[at] > limit:
            # A row beyond the limit has a value beyond this share of its root mean square: show those values.
            row = np.atleast_1d(e[np.unravel_index(at, errors.shape)]).astype(np.float64)
            row = np.where(np.isfinite(row), row, 0)
            atol = limit * _rms(row[ordinary(row)])
        return replace(_listed(actual, expected, atol, origin), token_error=_rms(errors))

    def _of_logits(self, actual: View, expected: View) -> Comparison:
        a, e = (view.array().reshape(-1, view.shape[-1]) for view in (actual, expected))
        if (np.isnan(a) & np.isnan(e)).any():
            return self._of_rows(actual, expected, False)
        # Only the last row chooses a token. The prompt's other rows are held to the limit of any layer.
        limits = [token_limit(self.noise)] * (len(e) - 1) + [output_limit(self.noise)]
        errors = [logit_error(*rows) for rows in zip(a, e, strict=True)]
        worst, limit = max(zip(errors, limits, strict=True), key=lambda pair: pair[0].size / pair[1])
        origin, atol = f"default for {self.basis}: logits within {limit:.1%} of their spread", None
        if worst.size > limit and (a != e).any():
            atol = min(limit * worst.spread, _listed(actual, expected, None, origin).max_abs / 2)
        result = _with_choice(_listed(actual, expected, atol, origin), errors)
        return replace(
            result, reason=None if result else str(worst), token_error=_rms(np.array([x.distance for x in errors]))
        )


def plain_name(name: str) -> str:
    """Return a tensor's name without its model and its sequence."""
    return name.rpartition("/")[2].partition("#")[0]


def is_logits(name: str) -> bool:
    return plain_name(name) == "logits"


def is_whole_state(name: str) -> bool:
    return (own := plain_name(name)).startswith("kv.") and own.rpartition(".")[2] in WHOLE_PARTS


def last_token_alike(actual: View, expected: View) -> tuple[View, View]:
    """GenAI computes logits for the last token only. Where one side has just that, cut the other to it."""
    if len(actual.shape) == len(expected.shape) == 3 and min(actual.shape[1], expected.shape[1]) == 1:
        return View.of_array(actual.array()[:, -1:]), View.of_array(expected.array()[:, -1:])
    return actual, expected


def _is_head(name: str) -> bool:
    return plain_name(name) == "lm_head"


def _listed(actual: View, expected: View, atol: float | None, origin: str) -> Comparison:
    """List the values that are further off than `atol`. Without one, the largest difference is the tolerance."""
    result = compare_views(actual, expected, Tolerance(0.0, math.inf if atol is None else atol, origin))
    return replace(result, tolerance=Tolerance(0.0, result.max_abs, origin)) if atol is None else result


def _with_logits(result: Comparison, actual: View, expected: View) -> Comparison:
    """Add KL and the choice of the last row, unless a NaN on both sides leaves them unknown."""
    if result.shared_nans or not actual.shape:
        return result
    a, e = (view.array().reshape(-1, view.shape[-1]) for view in (actual, expected))
    return _with_choice(result, [logit_error(*rows) for rows in zip(a, e, strict=True)])


def _with_choice(result: Comparison, errors: list[LogitError]) -> Comparison:
    return replace(result, kl=float(np.mean([one.kl for one in errors])), same_top1=errors[-1].same_top1)


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum() / values.size)
