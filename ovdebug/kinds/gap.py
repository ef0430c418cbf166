"""How far apart two runs' outputs are, when both had the same inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ovdebug.checks.logits import LogitError, logit_error
from ovdebug.checks.precision import output_limit, token_limit
from ovdebug.checks.rows import row_errors

# What a default may cost without a finding. At this KL, a token that is taken half the time is taken 40% or 60%.
TOLERABLE_LOSS = 0.02


@dataclass(frozen=True, slots=True, eq=False)
class Gap:
    """The error of each output, on the scale of `output_limit`. Logits are one output a step."""

    distances: np.ndarray
    steps: tuple[LogitError, ...] | None = None

    @classmethod
    def of_logits(cls, actual: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> "Gap":
        steps = tuple(logit_error(a, e) for a, e in zip(actual, expected, strict=True))
        return cls(np.array([step.size for step in steps]), steps)

    @classmethod
    def of_outputs(cls, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray | None]) -> "Gap":
        """An output that the reference lacks is left out."""
        return cls(np.array([_distance(a, e) for a, e in zip(actual, expected, strict=True) if e is not None]))

    def of_first(self, count: int) -> "Gap":
        return Gap(self.distances[:count], self.steps and self.steps[:count])

    @property
    def kl(self) -> float | None:
        return None if self.steps is None else float(np.mean([step.kl for step in self.steps]))

    @property
    def top1(self) -> float | None:
        return None if self.steps is None else float(np.mean([step.same_top1 for step in self.steps]))

    @property
    def worst(self) -> float:
        """What a limit applies to."""
        return float(self.distances.max())

    @property
    def distance(self) -> float:
        """What two gaps are compared by: the mean over a generation's steps, or the worst of a model's outputs."""
        return self.worst if self.steps is None else float(self.distances.mean())

    @property
    def loss(self) -> float:
        """What the gap costs a user: KL where there are logits, else the distance."""
        return self.distance if self.kl is None else self.kl

    @property
    def finite(self) -> bool:
        return math.isfinite(self.worst)

    @property
    def at_its_worst(self) -> str:
        if self.steps is None:
            return str(self)
        return f"at step {(step := int(self.distances.argmax()))}, {self.steps[step]}"

    def __str__(self) -> str:
        if self.kl is None:
            return f"outputs off by {self.distance:.2g} (relative L2)" if self.finite else "NaN or Inf in the outputs"
        return f"mean KL {self.kl:.2g}, top-1 agreement {self.top1:.0%}" if self.finite else "NaN or Inf in the logits"


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return 1.0  # A shape that depends on the values: as wrong as an output of zeros.
    if not actual.size:
        return 0.0
    if actual.dtype.kind in "iub":
        # Ids and classes are right or wrong. This is the relative L2 error of their one-hot form, nearly.
        return float(np.sqrt(np.mean(actual != expected)))
    # A model may rule values out with an infinity, on both sides.
    kept = ~(np.isinf(expected) & (actual == expected))
    a, e = actual[kept].astype(np.float64), expected[kept].astype(np.float64)
    if not (np.isfinite(a).all() and np.isfinite(e).all()):
        return math.inf
    error, size = float(np.linalg.norm(a - e)), float(np.linalg.norm(e))
    if not size:
        return float(error > 0)
    # Beside a few huge values, the others are held to the limit of a layer's worst token.
    return max(error / size, float(row_errors(a, e)) * output_limit(1) / token_limit(1))
