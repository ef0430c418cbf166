"""Which own errors are more than a layer's precision and its siblings explain.

In one pass, `diagnose` replaces every module's output with the reference's, after noting what it computed. That
difference is the module's *own* error, free of what it inherited. Inputs that are no module's output are replaced too,
so residual adds belong to their block and attention to `self_attn`. A plain IR's value counts as one token.

Rounding errors are normal, and of a million of them none is likely to be 6.5 deviations off.

When each kind of op is a suspect:
- Any with a weight: The weight is `wrong`.
- Not quantised: A token's error is over the limit of its types, which is 5e-4 in f32. Or it is over 3.5e-5, the same as
  a random walk, and 6.5 times the median of its siblings in other blocks.
- A quantised matrix or embedding: A token's error, one channel's or the gain is 6.5 deviations beyond the prediction.

A stored weight is off by up to half a step, evenly, so an output's variance is the sum of `input² * scale² / 12`. This
needs no original weights. On SmolLM2 int4, whose healthy modules err by up to 0.2, the median module measures 1.00
times its prediction.

Modules that may trade a scale are judged together: the first keeps its own values, and the second must then be right,
but for the variance that reaches it from the first. A suspect whose correction makes the logits clearly worse holds
something else than its namesake, and is set aside with a note.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from ovdebug.checks.precision import (
    F32_AGREEMENT,
    F32_TYPICAL,
    GROUP,
    PRECISION,
    SIGMAS,
    bits,
    cache_types,
    output_limit,
    token_limit,
    unit,
)
from ovdebug.diagnosis.model.layers.readings import Reading
from ovdebug.graph.ir import role
from ovdebug.graph.weight_check import WeightVerdict

# A rounding error is at most half a step, which is this many times its standard deviation.
_HALF_STEP = math.sqrt(3)
# Below this share of the predicted error, the weights are nearer to being the reference's own than to being rounded.
SAME_WEIGHTS = 0.5
# An error of half the signal's energy is no rounding, whatever the type.
_MOST = math.sqrt(0.5)


@dataclass(frozen=True, slots=True, eq=False)
class Verdict:
    """`excess` is how many times a reading is over its limit, by the test named. `weights` are those that are wrong."""

    reading: Reading
    excess: float
    test: str
    siblings: float | None
    # For each token: the own error that is expected at most, and whether this test finds it wrong.
    limits: np.ndarray
    over: np.ndarray
    weights: tuple[WeightVerdict, ...] = ()
    # Of a fault that shows only with the reference's weights in place of the rounded ones: its worst token's error.
    unrounded: float | None = None

    @property
    def weight(self) -> WeightVerdict | None:
        return next(iter(self.weights), None)

    @property
    def suspect(self) -> bool:
        return self.excess > 1 or self.weight is not None


def judge(readings: Sequence[Reading], settings: Sequence[Mapping[str, str]], same_weights: bool) -> list[Verdict]:
    """Judge each reading. `settings` are the effective properties of both sides."""
    readings = [reading for reading in readings if reading.own]
    families: dict[tuple[str, str], list[Reading]] = defaultdict(list)
    for reading in readings:
        families[role(reading.name), reading.traits.weight].append(reading)
    worst = {reading: max(reading.own) for reading in readings}
    ratio = compression_ratio(readings)
    rounded = not same_weights and (ratio is None or ratio > SAME_WEIGHTS)
    verdicts = []
    for reading in readings:
        others = [worst[other] for other in families[role(reading.name), reading.traits.weight] if other is not reading]
        siblings = median(others) if len(others) >= 2 else None
        if reading.explained and rounded:
            # The other side's arithmetic adds to the error, with a deviation of its limit over SIGMAS.
            floor = _ceiling(reading, settings, False, same_weights) / SIGMAS
            verdicts.append(_against_prediction(reading, min(max(ratio or 1, 1), _HALF_STEP), floor, siblings))
            continue
        limit = _ceiling(reading, settings, rounded, same_weights)
        if rounded and reading.traits.quantised > 1 and not reading.traits.router:
            limit *= reading.traits.quantised  # Whole blocks differ too much for their siblings to say anything.
        elif siblings is not None:
            limit = min(limit, max(SIGMAS * siblings, F32_TYPICAL))
        own = np.array(reading.own)
        verdicts.append(
            Verdict(reading, worst[reading] / limit, "token", siblings, np.full(own.shape, limit), own > limit)
        )
    return verdicts


def compression_ratio(readings: Sequence[Reading]) -> float | None:
    """Return the median of measured over predicted error in the quantised layers."""
    ratios = [rms(reading.own) / predicted for reading in readings if (predicted := rms(reading.explained))]
    return median(ratios) if ratios else None


def rms(values: Sequence[float] | np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if len(values) else 0.0


def _against_prediction(reading: Reading, scale: float, floor: float, siblings: float | None) -> Verdict:
    """Each output's error is a sum of many roundings, so it is normal, with a variance that the scales give.

    The norm of such errors exceeds its mean by SIGMAS deviations of the largest as rarely as one does its own.
    """
    own, steps, gain = np.array(reading.own), np.array(reading.steps), np.array(reading.gain)
    explained, largest, along = (
        np.hypot(scale * np.array(figures), floor)
        for figures in (reading.explained, reading.largest_explained, reading.gain_explained)
    )
    limits = np.maximum(_HALF_STEP * explained, explained + SIGMAS * largest)
    # Weights that round to zero shrink the output, by no more than the share of its energy that rounding moves.
    gain_limits = SIGMAS * along + explained**2
    phases = [phase for phase in (steps == 0, steps > 0) if phase.any()]
    assert reading.channels is not None
    errors, variances = reading.channels
    with np.errstate(all="ignore"):
        variances = np.maximum(variances, np.median(variances)) * (rms(explained) / (rms(reading.explained) or 1)) ** 2
        excesses = {
            "token": max(float((own / limits).max()), rms(own) / _MOST),
            "gain": max(abs(float(np.median(gain[phase] / gain_limits[phase]))) for phase in phases),
            "channel": float(np.sqrt(errors / variances).max()) / SIGMAS,
        }
    excesses = {test: np.nan_to_num(figure, nan=0.0, posinf=np.inf) for test, figure in excesses.items()}
    if not np.isfinite(own).all():
        excesses["token"] = np.inf
    test = max(excesses, key=excesses.__getitem__)
    over = {"gain": np.abs(gain) > gain_limits, "channel": own >= 0}.get(test, own > np.minimum(limits, _MOST))
    return Verdict(reading, float(excesses[test]), test, siblings, limits, over)


def _ceiling(reading: Reading, settings: Sequence[Mapping[str, str]], rounded: bool, same_weights: bool) -> float:
    """Return the most that the types of both sides leave in one token, whatever the siblings do."""
    traits = reading.traits
    arithmetic: list[object] = [side.get(PRECISION, "f32") for side in settings]
    # A reference's export has rounded its other constants to the type of its weights too.
    arithmetic += [side["weights"] for side in settings if bits(side.get("weights")) == 16 and not same_weights]
    types = [*arithmetic, *([traits.storage] if traits.storage and rounded else [])]
    types += ["u4"] if traits.clips else []  # Calibration gives up rare values, which costs as much as 4 bits do.
    for side in settings:
        types += cache_types(side) if traits.reads_cache else []
        types += ["i8"] if traits.storage and side.get(GROUP, "0") != "0" else []
    limits = [F32_AGREEMENT, *map(_type_ceiling, types)]
    if traits.storage and rounded and traits.reads_cache:
        # A recurrence sums the errors of a rounded filter once more.
        limits.append(token_limit(unit(traits.storage)))
    if not same_weights or bits(traits.constants) < 16:
        # Only a sum can amplify a constant's rounding. Where anything else does, that is the fault.
        summed = traits.has_weights or bits(traits.constants) < 16
        limits.append(_type_ceiling(traits.constants) if summed else SIGMAS * unit(traits.constants))
    if traits.is_rotary and not traits.has_weights:
        # An angle is a position times a frequency, so its rounding grows with the position.
        limits.append(SIGMAS * max(reading.positions) * max(map(unit, arithmetic)))
    return min(max(limits), _MOST)


def _type_ceiling(name: object) -> float:
    """An integer's step is set by the largest value near it, so its noise has paid for cancellation already."""
    return token_limit(unit(name)) if bits(name) >= 16 else output_limit(unit(name))
