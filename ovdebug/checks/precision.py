"""How far two healthy runs stray, from the types that their values pass through.

Every limit is a multiple of one figure, the noise: the relative error that one rounding leaves. docs/verdicts.md has
each multiple beside what healthy models measure.
"""

import math
from collections.abc import Iterable, Mapping

from ovdebug.tensors.elements import ELEMENT_TYPES

PRECISION, CACHE, GROUP = "INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE"
# These two override KV_CACHE_PRECISION.
HALF_CACHE_PRECISIONS = ("KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")
SCALE = "ACTIVATIONS_SCALE_FACTOR"
F16_MAX = 65504.0

# The significant bits of a float. An integer has all of its bits but the sign.
_DIGITS = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8, "f8e4m3": 4, "f8e5m2": 3, "f8e8m0": 1, "f4e2m1": 2, "nf4": 4}
# Errors add as a random walk, and a language model rounds about 400 values on the way to its logits.
_ROUNDINGS = math.sqrt(400)
# A sum of 4,096 terms can be as small as one of them, and still has the errors of all.
CANCELLATION = math.sqrt(4096)
# Keys and values are two of the fourteen values that a block computes.
_CACHE_SHARE = math.sqrt(2 / 14)
# Of a million sums of rounding errors, one is this many standard deviations off in a thousandth of the runs at most.
SIGMAS = math.sqrt(2 * math.log(2 * 1e6 / 1e-3))
# Errors from two sources add as squares, so a second one as large as three quarters of the first adds this much.
CLEARLY_MORE = 1.25


def unit(name: object) -> float:
    """Return half a step of a type, relative to the largest value at that step. What is no type rounds nothing."""
    if (element := ELEMENT_TYPES.get(str(name))) is None or element.kind == "string":
        return 0.0
    return 2.0 ** -_DIGITS.get(element.name, element.bits - element.name.startswith("i"))


# An f32 run keeps its cache in f16 unless told, so two runs are never held to less.
LEAST_NOISE = _CACHE_SHARE * unit("f16")


def noise(types: Iterable[object] = (), caches: Iterable[object] = ()) -> float:
    """Return the noise of a run whose values pass through `types`, and its keys and values through `caches`."""
    return max([LEAST_NOISE, *map(unit, types), *(_CACHE_SHARE * unit(name) for name in caches)])


def output_limit(noise: float) -> float:
    """Return how far a model's output, or a typical token of a layer, may be off."""
    return _ROUNDINGS * noise


def token_limit(noise: float) -> float:
    """Return how far the worst token of a layer may be off."""
    return CANCELLATION * noise


def cache_types(properties: Mapping[str, object]) -> list[object]:
    return [properties.get(half, properties.get(CACHE)) for half in HALF_CACHE_PRECISIONS]


def quantises_activations(properties: Mapping[str, object], weights: str | None) -> bool:
    """Whether a run rounds the inputs of its matrices to i8, which it does only beside quantised weights."""
    return bits(weights) <= 8 and str(properties.get(GROUP, "0")) != "0"


def bits(name: object) -> int:
    return element.bits if (element := ELEMENT_TYPES.get(str(name))) else 32


AGREEMENT = output_limit(LEAST_NOISE)
# Without any 16-bit type, not even in the cache. A sum of 8,192 terms in f32 is within this in the worst case.
F32_AGREEMENT = 8192 * unit("f32")
# The same sum where its errors add as a random walk, as they do in a layer whose siblings show no worse.
F32_TYPICAL = SIGMAS * math.sqrt(8192) * unit("f32")
# A GPU's kernels also keep their sums in f16, and so round at every term. It may then stray as far as bf16 does.
SUMMED_IN_F16 = output_limit(unit("bf16"))
