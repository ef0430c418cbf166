"""Could a reply have been chosen from these logits, on a device whose rounding is not known?

Rounding acts on a choice as a low temperature does, so greedy and sampled replies get one test. A token that no
rounding lets through fails it at once. Smaller surprises add up as a likelihood ratio against warmer draws, which
starts anew whenever it falls below 1. So a stretch that does not fit is found, however long the rest is.
"""

import math
from dataclasses import dataclass

import numpy as np

from ovdebug.checks.sampler import FALSE_ALARMS, Sampler

# The largest lead that rounding may overturn, over the temperature that stands for rounding.
_LEADS = 8
# The rival draws at these multiples of the temperature.
_WARMER = (1, 1, 1.5, 3)
# The ratio may start anew at each token, so each of about so many has its share of the false alarms.
_STARTS = 100
_NEEDED = math.log(_STARTS / FALSE_ALARMS)


@dataclass(frozen=True, slots=True)
class Plausibility:
    """After `count` tokens. `cost` is how unlikely they are: 0 for a greedy reply that has every best token."""

    count: int = 0
    cost: float = 0.0
    evidence: float = 0.0
    # Where the evidence began to add up.
    since: int = 0
    first_misfit: int | None = None

    def after(self, sampler: Sampler, scores: np.ndarray, token: int, slack: float) -> "Plausibility":
        """`slack` is the largest lead that rounding explains."""
        behind = (scores.max() - scores) / temperature(sampler, slack)
        logs = np.array([-behind[token] / x - math.log(np.exp(-behind / x).sum()) for x in dict.fromkeys(_WARMER)])
        if not np.isfinite(logs).all():
            return Plausibility(self.count + 1, math.inf, math.inf, self.since, self._misfit_at(self.count))
        shares = np.log(np.unique(_WARMER, return_counts=True)[1] / len(_WARMER))
        evidence = max(self.evidence + float(np.logaddexp.reduce(logs + shares) - logs[0]), 0.0)
        since, misfit = self.since if self.evidence else self.count, self.first_misfit
        if sampler.excludes(scores, token, slack):
            misfit = self._misfit_at(self.count)
        elif evidence > _NEEDED:
            misfit = self._misfit_at(since)
        cost = -logs[0] if sampler.do_sample else behind[token]
        return Plausibility(self.count + 1, self.cost + float(cost), evidence, since, misfit)

    def _misfit_at(self, step: int) -> int:
        return step if self.first_misfit is None else self.first_misfit


def temperature(sampler: Sampler, slack: float) -> float:
    return math.hypot(sampler.temperature * sampler.do_sample, slack / _LEADS) or 1.0
