"""Which caches count as rounding, and which as a cost to be measured."""

from ovdebug.checks.precision import bits, noise
from ovdebug.traces.event import Run
from ovdebug.traces.runs import roundings

# The limits that a narrower cache calls for would pass a real fault too.
_LEAST_BITS = 8


def is_coarse(cache: object) -> bool:
    """Whether a cache of this type loses more than rounding is allowed to."""
    return bits(cache) < _LEAST_BITS


def allowed_noise(run: Run) -> float:
    """Return the noise of a run, without that of a coarse cache."""
    types, caches = roundings(run)
    return noise(types, [one for one in caches if not is_coarse(one)])
