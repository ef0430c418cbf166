"""What makes a finding `confirmed`."""

from dataclasses import dataclass

from ovdebug.kinds.gap import Gap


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

    @classmethod
    def of_gaps(
        cls, undoing: str, control: str, before: Gap, after: Gap, after_control: Gap, healthy: float
    ) -> "Proof":
        return cls(undoing, control, before.worst, after.worst, after_control.worst, healthy)

    @classmethod
    def of_signs(cls, undoing: str, control: str, before: bool, after: bool, after_control: bool) -> "Proof":
        """For a symptom that either shows or does not."""
        return cls(undoing, control, float(before), float(after), float(after_control), 0.0)

    @property
    def holds(self) -> bool:
        return self.after <= self.healthy < self.before and self.after_control > self.healthy

    @property
    def shortfall(self) -> str | None:
        """Why it does not hold."""
        if self.holds:
            return None
        if not self.before > self.healthy:
            return "The symptom is within the healthy level to begin with."
        if not self.after <= self.healthy:
            return f"The symptom stays after {self.undoing}."
        return f"The symptom also goes with the control, {self.control}."
