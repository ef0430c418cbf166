"""How far a healthy run may stray, by the types that it really uses."""

from ovdebug.checks.precision import PRECISION, SUMMED_IN_F16, bits, noise, output_limit
from ovdebug.experiments.data import Setup
from ovdebug.runners.devices import is_gpu, is_npu, unquantised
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


def allowance(run: Run) -> float:
    """Return how far the outputs of a healthy run with these settings stray from those in f32."""
    limit = output_limit(allowed_noise(run))
    is_summed = is_gpu(run.device or "CPU") and run.properties.get(PRECISION) == "f16"
    return max(limit, SUMMED_IN_F16) if is_summed else limit


def exact_properties(setup: Setup) -> dict[str, str] | None:
    """Return those with which a device rounds and quantises the least. An NPU has none."""
    exact = {PRECISION: "f32"} | unquantised(setup.device, setup.properties, setup.release)
    return None if is_npu(setup.device) else exact
