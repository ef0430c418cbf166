"""What a fixed model costs in speed."""

from collections.abc import Callable

from ovdebug.errors import OvdebugError

# Load that comes or goes between two timings looks like a cost or a gain. In a second round it shows as spread.
_ROUNDS = 2

# Returns the seconds of a few runs of a model. It is told the round, since a lab does not do one job twice.
Timer = Callable[[str, int], list[float]]


def time_in_turns(timer: Timer, original: str, fixed: str) -> tuple[float | None, str]:
    """Return the fixed model's time over the original's, and a sentence on it."""
    before: list[float] = []
    after: list[float] = []
    try:
        for attempt in range(_ROUNDS):
            before += timer(original, attempt)
            after += timer(fixed, attempt)
    except OvdebugError as error:
        return None, f"Its cost in speed is not known. {error}"
    slowdown = min(after) / min(before)
    # The spread is over all rounds, so where they disagree on which model is faster, it exceeds the difference.
    spread = max(max(times) / min(times) for times in (before, after)) - 1
    difference = max(slowdown, 1 / slowdown) - 1
    verdict = ", so there is no measurable slowdown" if difference < spread else ""
    return slowdown, (
        f"It takes {slowdown:.2f} times as long here: {min(after):.3g} s against {min(before):.3g} s. "
        f"Each is the best of {len(before)} runs, and one model's runs differ by up to {spread:.0%}{verdict}."
    )
