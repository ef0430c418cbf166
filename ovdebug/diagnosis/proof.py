"""The one way to confirm a cause."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

Run = TypeVar("Run")
# The control where there is nothing innocent to change.
AGAIN = "running it again"


@dataclass(frozen=True, slots=True)
class Proof:
    """An experiment and its control, each with the size of the symptom that it leaves.

    `undoing` the cause must bring the symptom from `before` down to the `healthy` level, and the `control`, which does
    the like to something innocent, must not.
    """

    undoing: str
    control: str
    before: float
    after: float
    after_control: float
    healthy: float

    @property
    def holds(self) -> bool:
        return self.after <= self.healthy < self.before and self.after_control > self.healthy

    @property
    def doubt(self) -> str | None:
        """Why it does not hold."""
        if self.holds:
            return None
        if not self.before > self.healthy:
            return "Not confirmed: on this input, the error is too small to test."
        if not self.after <= self.healthy:
            return f"Not confirmed: the error stays after {self.undoing}."
        return f"Not confirmed: {self.control} removes the error too, so that test proves nothing."


def test(
    measure: Callable[[Run], float], original: Run, change: tuple[str, Run], control: tuple[str, Run], limit: float = 0
) -> Proof:
    """Hold three runs to one measure and one limit, so that a change cannot cure by widening what is allowed.

    `change` and `control` each have a name and a run. A symptom that either shows or does not needs no limit.
    """
    before, after, after_control = (float(measure(run)) for run in (original, change[1], control[1]))
    return Proof(change[0], control[0], before, after, after_control, limit)
