"""One step's logits as a distribution: what adding a constant to all of them leaves alone."""

import math
from dataclasses import dataclass

import numpy as np

from ovdebug.checks.precision import SIGMAS, output_limit
from ovdebug.tensors.statistics import dot
from ovdebug.tokens.logits import best_token, kl_divergence, top_ids

# How many of either side's best tokens count as likely.
_LIKELY = 10
# The largest of twenty draws is about twice the typical one.
_WORST_OF_LIKELY = 2
# Rounding points nowhere in particular, so little of it lies along the logits themselves.
_ALONG = 5


@dataclass(frozen=True, slots=True)
class LogitError:
    """`spread` is the standard deviation of the reference's logits, and `distance` that of the error over it.

    `worst` is the largest error of a likely token against the other likely ones, in logits. `gain` is the share by
    which all logits are stretched, as a temperature does. `offset` is their typical magnitude over the spread.
    `shift` is what was added to all of them, over their size. It changes no probability, and so is in no figure.
    """

    distance: float
    kl: float
    worst: float
    worst_token: int
    gain: float
    same_top1: bool
    spread: float = 1.0
    offset: float = 0.0
    shift: float = 0.0

    @property
    def figures(self) -> dict[str, float]:
        """Each test in words, with its figure on the scale of `output_limit`."""
        figures = {
            f"the centred logits are off by {self.distance:.2g} of their spread": self.distance,
            f"the logit of token {self.worst_token} is off by {self.worst:+.2g}": abs(self.worst)
            / (SIGMAS * self.spread),
            f"the centred logits are the reference's times {1 + self.gain:.3g}": _ALONG * abs(self.gain),
            # Errors of this size in every logit would give that KL.
            f"KL is {self.kl:.2g}": math.sqrt(2 * self.kl) / self.spread,
        }
        # Logits far from zero are rounded once more, at their own magnitude.
        return {text: figure / (1 + self.offset / output_limit(1)) for text, figure in figures.items()}

    @property
    def size(self) -> float:
        return max(self.figures.values()) if math.isfinite(self.distance) else math.inf

    def __str__(self) -> str:
        if not math.isfinite(self.distance):
            return "the logits are not finite"
        figures = self.figures
        first, second, *_ = sorted(figures, key=figures.__getitem__, reverse=True)
        # KL says how much, and nothing of what.
        return f"{first}, and {second}" if first == list(figures)[-1] else first


def logit_error(actual: np.ndarray, expected: np.ndarray) -> LogitError:
    """Compare two rows. Tokens that both sides rule out, with -Inf or their type's lowest value, are left out."""
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    ids = np.flatnonzero(~(_ruled_out(a) & _ruled_out(e)))
    a, e = a[ids], e[ids]
    if not (ids.size and np.isfinite(a).all() and np.isfinite(e).all()):
        return LogitError(math.inf, math.inf, math.inf, 0, math.inf, False)
    error, centred = a - e, e - e.mean()
    spread = float(centred.std()) or 1.0
    likely = np.union1d(top_ids(a, _LIKELY), top_ids(e, _LIKELY))
    against_others = error[likely] - np.median(error[likely])
    at = int(np.abs(against_others).argmax())
    return LogitError(
        float(error.std()) / spread,
        float(kl_divergence(a, e)),
        float(against_others[at]),
        int(ids[likely[at]]),
        dot(error - error.mean(), centred) / (spread**2 * e.size),
        best_token(a) == best_token(e),
        spread,
        abs(float(e.mean())) / spread,
        abs(float(error.mean())) / (spread + abs(float(e.mean()))),
    )


def tie_limit(logits: np.ndarray, limit: float) -> float:
    """Return the largest lead that two errors within `limit`, in opposite directions, can overturn."""
    kept = logits[~_ruled_out(logits)].astype(np.float64)
    return 2 * _WORST_OF_LIKELY * limit * float(kept.std() + abs(kept.mean()) / output_limit(1))


def _ruled_out(logits: np.ndarray) -> np.ndarray:
    return logits <= np.finfo(np.float16).min
