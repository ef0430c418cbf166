"""How far apart two runs' outputs are, when both had the same inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ovdebug.tokens.logits import best_token, kl_divergence, top_ids

# Outputs within this distance agree. Healthy f32 runs with an f16 cache stay under a third of it.
AGREEMENT = 2e-3
# A loss below this is the usual price of a default that trades accuracy for speed.
TOLERABLE_LOSS = 0.02
# How much further healthy outputs stray under each type that rounds.
_SLACK = {"f16": 5, "bf16": 40, "u8": 60, "i8": 60, "u4": 200, "i4": 200}


def agreement(types: Iterable[object]) -> float:
    """Return the distance up to which outputs agree, where values pass through these types."""
    return AGREEMENT * max((_SLACK.get(str(name), 1) for name in types), default=1)


@dataclass(frozen=True, slots=True, eq=False)
class Gap:
    """The relative L2 error of each output. Logits are one output a step, and have KL and top-1 agreement too.

    Logits are centred first. Unlike KL, that distance does not vanish where a model is sure.
    """

    distances: np.ndarray
    kls: np.ndarray | None = None
    same_top1: np.ndarray | None = None
    # The typical error of one of the likeliest tokens' logits against the others.
    noise: float = 0.0

    @classmethod
    def of_logits(cls, actual: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> "Gap":
        steps = [_step(a, e) for a, e in zip(actual, expected, strict=True)]
        distances, kls, same, noises = (np.array(column) for column in zip(*steps, strict=True))
        return cls(distances, kls, same, float(np.sqrt(np.mean(noises**2))))

    @classmethod
    def of_outputs(cls, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray | None]) -> "Gap":
        """An output that the reference lacks is left out."""
        return cls(np.array([_distance(a, e) for a, e in zip(actual, expected, strict=True) if e is not None]))

    @property
    def kl(self) -> float | None:
        return None if self.kls is None else float(self.kls.mean())

    @property
    def top1(self) -> float | None:
        return None if self.same_top1 is None else float(self.same_top1.mean())

    @property
    def distance(self) -> float:
        """The mean over a generation's steps, or the worst of a model's outputs."""
        return float(self.distances.max() if self.kls is None else self.distances.mean())

    @property
    def loss(self) -> float:
        """What the gap costs a user: KL where there are logits, else the distance."""
        return self.distance if self.kl is None else self.kl

    @property
    def finite(self) -> bool:
        return math.isfinite(self.distance)

    def __str__(self) -> str:
        if self.kl is None:
            return f"outputs off by {self.distance:.2g} (relative L2)" if self.finite else "NaN or Inf in the outputs"
        return f"mean KL {self.kl:.2g}, top-1 agreement {self.top1:.0%}" if self.finite else "NaN or Inf in the logits"


def _finite_parts(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    # A model may rule values out with -Inf, on both sides.
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    kept = ~((a == -np.inf) & (e == -np.inf))
    return (a[kept], e[kept]) if np.isfinite(a[kept]).all() and np.isfinite(e[kept]).all() else None


def _step(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float, bool, float]:
    if (parts := _finite_parts(actual, expected)) is None or not parts[0].size:
        return math.inf, math.inf, False, math.inf
    a, e = parts
    error = a - e
    distance = float(error.std() / e.std()) if e.std() else math.inf if error.std() else 0.0
    return distance, float(kl_divergence(a, e)), best_token(a) == best_token(e), float(error[top_ids(e, 10)].std())


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return 1.0  # A shape that depends on the values: as wrong as an output of zeros.
    if actual.dtype.kind in "iub":
        # Ids and classes are right or wrong. This is the relative L2 error of their one-hot form, nearly.
        return float(np.sqrt(np.mean(actual != expected)))
    alike = np.isinf(expected) & (actual == expected)
    if (parts := _finite_parts(actual[~alike], expected[~alike])) is None:
        return math.inf
    error, size = float(np.linalg.norm(parts[0] - parts[1])), float(np.linalg.norm(parts[1]))
    return error / size if size else float(error > 0)
