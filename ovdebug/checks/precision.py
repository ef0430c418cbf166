"""How far two healthy runs stray, from the types that their values pass through.

Every limit is a multiple of the *noise*: half a step of the coarsest type that either run really uses. A model without
a cache does not get a cache's limit, whatever its plugin reports.

  Values pass through      Noise    Logits, and a layer's median token   A layer's worst token
  f32, with an f16 cache   1.8e-4   0.37%; 1.2%                          1.2%
  f16                      4.9e-4   0.98%; 1.2%                          3.1%
  a u8 cache               1.5e-3   3.0%                                 9.5%
  bf16                     3.9e-3   7.8%                                 25%
  i8 activations           7.8e-3   16%                                  50%

The last row applies where both sides have one type of quantised weights.

- Errors add as a random walk, and a language model rounds about 400 values on the way to its logits: 20 times the
  noise.
- A sum of 4,096 terms can be as small as one of them and have the errors of all: 64 times, for the worst token.
- Below the first row, one token in 64 of a long prompt may be four times over. Rounding tips such a token where an
  activation switches: under emulated bf16, one of 107 was 51% off in an MLP of SmolLM2, and the next worst 4%.
- A cache holds two of the fourteen values that a block computes, so it counts with the root of that share.
- Quantised weights and a 4-bit cache are differences, not rounding, and widen nothing.
- Two runs of one build on one kind of processor round alike. They get the first row, whatever their precision. A GPU
  changes kernels as it learns the shapes, so two runs there do not round alike.
- A GPU's kernels also keep their sums in f16, which takes SmolLM2's logits 1.8% off. `diagnose` allows up to bf16's
  limit there, with a note, if the same device is right in f32 and the mean KL is below 0.02. An edit that cures a fault
  may leave as much, but no more than a quarter of the fault.
- The NPU does not tell its precisions, so f16 and i8 activations are assumed.

A token's error is the relative L2 error of its row. Where channels are over ten times larger than nine tenths of the
row, the others are also judged without them.

Logits are judged as a distribution, so a constant added to all of them is no error. In units of their spread, each of
these must be within the limit:

Each figure, and what it catches:
- The centred error: Error anywhere.
- The largest error among either side's ten likeliest tokens, over 6.5 deviations: One wrong logit.
- Five times the gain: A temperature.
- The root of twice the KL divergence: Error where the probability is.

Logits far from zero are rounded once more at their own magnitude, which widens the limit: fourfold for distilgpt2's.

The largest figures of SmolLM2-135M, distilgpt2 and four tiny random models over 16 steps of a short prompt, against
transformers in f32. bf16 is real, on an AMD EPYC with AVX-512; f16 is emulated.

  Run                          A layer's worst token   Centred logits   Worst likely logit   Gain
  all f32                      1.6e-5                  1.6e-5
  f16 cache                    0.19%                   0.08%            0.18%                0.007%
  f16                          2.3%                    0.8%             1.1%                 0.06%
  u8 cache                     5.3%                    1.5%             3.7%                 0.24%
  bf16                         22%                     6.7%             10%                  0.5%
  i8 activations, u8 cache     47%                     6.5%             12%                  0.9%

The last row is against the same int8 weights in f32.

A deeper or less stable model may go beyond a limit while healthy. `diagnose` then tells, since it judges weights and
graph in f32. A wide limit could also cover a small fault. So what passes only in 16 bits, or with a quantised cache,
`diagnose` runs again on the same device in f32, unless that is an NPU. With `compare` and `--check`, do that yourself.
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
# Two pictures or sounds with nothing in common are 1.4 apart. Within this, most of one is still in the other.
ALIKE = 0.5
# Without any 16-bit type, not even in the cache. A sum of 8,192 terms in f32 is within this in the worst case.
F32_AGREEMENT = 8192 * unit("f32")
# The same sum where its errors add as a random walk, as they do in a layer whose siblings show no worse.
F32_TYPICAL = SIGMAS * math.sqrt(8192) * unit("f32")
# A GPU's kernels also keep their sums in f16, and so round at every term. It may then stray as far as bf16 does.
SUMMED_IN_F16 = output_limit(unit("bf16"))
