"""The time that a sweep has."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ovdebug.experiments.lab import Lab
from ovdebug.models.hub import Progress


@dataclass(frozen=True)
class Budget:
    """So many `seconds` from a monotonic `start`."""

    lab: Lab
    seconds: float
    progress: Progress
    start: float

    @property
    def left(self) -> float:
        return max(self.start + self.seconds - time.monotonic(), 0)

    def share(self, share: float) -> AbstractContextManager[None]:
        """Leave a block once it has taken this share of the time that is left."""
        return self.lab.until(time.monotonic() + share * self.left)

    def announce(self, line: str) -> None:
        if self.left:
            self.progress(f"[{self.seconds - self.left:.0f} s of {self.seconds:g}] {line}")
