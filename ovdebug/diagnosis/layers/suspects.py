"""Which own errors are more than a layer's precision and its siblings explain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from ovdebug.diagnosis.layers.segments import role
from ovdebug.diagnosis.layers.survey import Reading
from ovdebug.tensors.elements import element_type

# Own errors of healthy f32 ops are near 1e-6. Nothing below this is a fault.
EXACT = 1e-4
# At this share of the predicted error or less, the reference has the same weights, and rounding explains nothing.
SAME_WEIGHTS = 0.2
# The most that a type's rounding explains in one token. Siblings tighten it: see _SIBLING_FACTOR.
_CEILINGS = {"f32": 5e-4, "f16": 0.03, "bf16": 0.2}
_CEILINGS_BY_BITS = {8: 0.1, 6: 0.3, 4: 0.6}
_SIBLING_FACTOR = 8
_QUANTISED_SIBLING_FACTOR = 3
# How far a quantised layer may exceed the prediction: in all, in one token, in its gain, and in one channel.
_ALLOWED = {"overall": 1.6, "token": 3.0, "gain": 7.0, "channel": 9.0}


@dataclass(frozen=True, slots=True, eq=False)
class Verdict:
    """`excess` is how many times a reading is over its limit, by the test named; above 1 it is a suspect."""

    reading: Reading
    excess: float
    test: str
    siblings: float | None
    # For each token: the own error that is expected at most, and whether this test finds it wrong.
    limits: np.ndarray
    over: np.ndarray

    @property
    def suspect(self) -> bool:
        return self.excess > 1


def judge(readings: Sequence[Reading], settings: Sequence[Mapping[str, str]]) -> list[Verdict]:
    """Judge each reading. `settings` are the effective properties of both sides."""
    readings = [reading for reading in readings if reading.own]
    families: dict[tuple[str, str], list[Reading]] = defaultdict(list)
    for reading in readings:
        families[role(reading.name), reading.traits.weight].append(reading)
    worst = {reading: max(reading.own) for reading in readings}
    calibration = compression_ratio(readings)
    scale = 1.0 if calibration is None else min(max(calibration, 1.0), 1.5) if calibration > SAME_WEIGHTS else 0.0
    verdicts = []
    for reading in readings:
        others = [worst[other] for other in families[role(reading.name), reading.traits.weight] if other is not reading]
        siblings = median(others) if len(others) >= 2 else None
        if reading.explained and scale:
            verdicts.append(_against_prediction(reading, scale, _ceiling(reading, settings, False) / 3, siblings))
            continue
        limit = _ceiling(reading, settings, bool(scale))
        if scale and reading.traits.quantised > 1:
            limit *= reading.traits.quantised  # Whole blocks differ too much for their siblings to say anything.
        elif siblings is not None:
            factor = _QUANTISED_SIBLING_FACTOR if reading.traits.storage and scale else _SIBLING_FACTOR
            limit = min(limit, max(factor * siblings, EXACT))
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
    own, steps = np.array(reading.own), np.array(reading.steps)
    explained = np.hypot(scale * np.array(reading.explained), floor)
    gain, gain_explained = np.array(reading.gain), np.hypot(scale * np.array(reading.gain_explained), floor / 4)
    phases = [phase for phase in (steps == 0, steps > 0) if phase.any()]
    assert reading.channels is not None
    errors, variances = reading.channels
    with np.errstate(all="ignore"):
        variances = np.maximum(variances, np.median(variances)) * (rms(explained) / (rms(reading.explained) or 1)) ** 2
        figures = {
            "overall": max(rms(own[phase] / explained[phase]) for phase in phases),
            "token": float((own / explained).max()),
            "gain": max(abs(float(np.median(gain[phase] / gain_explained[phase]))) for phase in phases),
            "channel": float(np.sqrt(errors / variances).max()),
        }
    excesses = {
        test: np.nan_to_num(figure, nan=0.0, posinf=np.inf) / _ALLOWED[test] for test, figure in figures.items()
    }
    if not np.isfinite(own).all():
        excesses["token"] = np.inf
    test = max(excesses, key=excesses.__getitem__)
    limits = _ALLOWED["token" if test == "token" else "overall"] * explained
    over = {"gain": np.abs(gain) > _ALLOWED["gain"] / 2 * gain_explained, "channel": own >= 0}.get(test, own > limits)
    return Verdict(reading, float(excesses[test]), test, siblings, limits, over)


def _ceiling(reading: Reading, settings: Sequence[Mapping[str, str]], with_weights: bool) -> float:
    traits = reading.traits
    types = [traits.constants, *([traits.storage] if traits.storage and with_weights else [])]
    types += ["u4"] if traits.clips else []  # Calibration gives up rare values, which costs as much as 4 bits do.
    for side in settings:
        types.append(side.get("INFERENCE_PRECISION_HINT", "f32"))
        if side.get("weights") in ("f16", "bf16"):  # Export rounds the other constants to that type too.
            types.append(side["weights"])
        if traits.reads_cache:
            types.append(side.get("KV_CACHE_PRECISION", "f32"))
        if traits.storage and side.get("DYNAMIC_QUANTIZATION_GROUP_SIZE", "0") != "0":
            types.append("i8")
    ceiling = max(map(_type_ceiling, types))
    # An angle is a position times a frequency, so its rounding grows with the position.
    return ceiling * max(1.0, max(reading.positions) / 512) if traits.is_rotary else ceiling


def _type_ceiling(name: str) -> float:
    if name in _CEILINGS or name in ("dynamic", "undefined", "f64"):
        return _CEILINGS.get(name, _CEILINGS["f32"])
    return _CEILINGS_BY_BITS.get(element_type(name).bits, 1.0)
