"""How far apart two runs' logits are, when both were fed the same tokens."""

import math
from dataclasses import dataclass

import numpy as np

from ovdebug.tokens.logits import best_token, kl_divergence, top_ids

# Logits within this distance agree. Healthy f32 runs with an f16 cache stay under a third of it.
AGREEMENT = 2e-3


@dataclass(frozen=True, slots=True, eq=False)
class Gap:
    """By step: KL, whether the likeliest token is the same, and the distance.

    The distance is the relative L2 error of the centred logits. Unlike KL, it does not vanish where a model is sure.
    """

    kls: np.ndarray
    same_top1: np.ndarray
    distances: np.ndarray
    # The typical error of one of the likeliest tokens' logits against the others.
    noise: float

    @classmethod
    def between(cls, actual: np.ndarray, expected: np.ndarray) -> "Gap":
        steps = [_step(a, e) for a, e in zip(actual, expected, strict=True)]
        kls, same, distances, noises = (np.array(column) for column in zip(*steps, strict=True))
        return cls(kls, same, distances, float(np.sqrt(np.mean(noises**2))))

    @property
    def kl(self) -> float:
        return float(self.kls.mean())

    @property
    def top1(self) -> float:
        return float(self.same_top1.mean())

    @property
    def distance(self) -> float:
        return float(self.distances.mean())

    @property
    def finite(self) -> bool:
        return math.isfinite(self.distance)

    def __str__(self) -> str:
        return f"mean KL {self.kl:.2g}, top-1 agreement {self.top1:.0%}" if self.finite else "NaN or Inf in the logits"


def _step(actual: np.ndarray, expected: np.ndarray) -> tuple[float, bool, float, float]:
    # A model may rule tokens out with -Inf, on both sides.
    kept = ~((actual == -np.inf) & (expected == -np.inf))
    a, e = actual[kept].astype(np.float64), expected[kept].astype(np.float64)
    if not (a.size and np.isfinite(a).all() and np.isfinite(e).all()):
        return math.inf, False, math.inf, math.inf
    error = a - e
    distance = float(error.std() / e.std()) if e.std() else math.inf if error.std() else 0.0
    return float(kl_divergence(a, e)), best_token(a) == best_token(e), distance, float(error[top_ids(e, 10)].std())
