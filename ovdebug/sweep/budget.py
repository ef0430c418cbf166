"""The time that a sweep has."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import accumulate

from ovdebug.experiments.lab import Lab
from ovdebug.models.hub import Progress
from ovdebug.sweep.workloads import Condition

# So many conditions run first, to learn the pace. Later builds get as many as fit this share of the time.
_FIRST, _TO_FILL = 2, 0.8


@dataclass(eq=False)
class Budget:
    """So many `seconds` from a monotonic `start`."""

    lab: Lab
    seconds: float
    progress: Progress
    start: float
    _has_ended: bool = False
    # The seconds of the last run's builds, and those of each short call in it with its judging.
    _pace: tuple[float, float] | None = None

    @property
    def left(self) -> float:
        return 0 if self._has_ended else max(self.start + self.seconds - time.monotonic(), 0)

    def that_fit(self, conditions: Sequence[Condition]) -> list[Condition]:
        """Return the first of them, which may be none. A run that is out of time judges none of its conditions."""
        if self._pace is None:
            return [*conditions[:_FIRST]]
        (builds, call), left = self._pace, min(self.left, self.lab.patience.deadline - time.monotonic())
        count = sum(builds + call * work <= _TO_FILL * left for work in accumulate(one.work for one in conditions))
        return [*conditions[:count]]

    @contextmanager
    def timing(self, conditions: Sequence[Condition]) -> Iterator[None]:
        start, before = time.monotonic(), self.lab.patience.building
        yield
        builds = self.lab.patience.building - before
        self._pace = builds, (time.monotonic() - start - builds) / sum(one.work for one in conditions)

    def end(self) -> None:
        self._has_ended = True
        self.lab.stop()

    def share(self, share: float) -> AbstractContextManager[None]:
        """Leave a block once it has taken this share of the time that is left."""
        return self.lab.until(time.monotonic() + share * self.left)

    def announce(self, line: str) -> None:
        if self.left:
            self.progress(f"[{self.seconds - self.left:.0f} s of {self.seconds:g}] {line}")
