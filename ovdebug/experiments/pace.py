"""Saying how far a long job is, and how long it will still take."""

import time
from collections.abc import Callable

# Seconds before the first estimate, and at least between two.
_QUIET = 5.0


class Pace:
    """Turns the share of a job that is done into lines. They grow rarer as it goes on, so that a log stays short."""

    def __init__(self, doing: str, say: Callable[[str], object], clock: Callable[[], float] = time.monotonic) -> None:
        self._doing, self._say, self._clock = doing, say, clock
        self._said = clock()
        # The part of the job that is under way, and the time and the share of its first report.
        self._part: str | None = None
        self._began = self._first = 0.0

    def __call__(self, share: float, part: str = "") -> None:
        now = self._clock()
        if part != self._part or share < self._first:
            self._part, self._began, self._first = part, now, share
        elapsed = now - self._began
        if not self._first < share < 1 or elapsed < _QUIET or now - self._said < max(_QUIET, elapsed / 5):
            return
        self._said = now
        left = elapsed * (1 - share) / (share - self._first)
        self._say(f"{self._doing}: {share:.0%}{f' of {part}' if part else ''}, about {_duration(left)} left")


def _duration(seconds: float) -> str:
    return f"{max(round(seconds), 1)} s" if seconds < 100 else f"{seconds / 60:.0f} min"
