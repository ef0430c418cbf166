"""Two passes over every layer: a plain one for accumulated error and range, and one for each layer's own error."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ovdebug.diagnosis.baseline import Baseline
from ovdebug.diagnosis.probe import Moment, Probe, key, outermost
from ovdebug.diagnosis.rounding import Rounding
from ovdebug.diagnosis.segments import Segment, find_segments
from ovdebug.graph.layers import Layer, Point
from ovdebug.graph.weights import used_awq


@dataclass(frozen=True, slots=True)
class Traits:
    """What judging needs to know of a segment, without holding the graph."""

    storage: str | None = None
    weight: str = ""
    has_weights: bool = False
    constants: str = "f32"
    reads_cache: bool = False
    is_rotary: bool = False
    quantised: int = 0


@dataclass(slots=True, eq=False)
class Reading:
    """One name of one point, token by token. `module` is to blame for its own error; `key` replaces it."""

    name: str
    key: str
    module: str
    traits: Traits
    steps: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    own: list[float] = field(default_factory=list)
    # The part of the error that is the reference times a factor.
    gain: list[float] = field(default_factory=list)
    # What rounding the weights explains: of the error, of the gain, and by output channel as (error², variance).
    explained: list[float] = field(default_factory=list)
    gain_explained: list[float] = field(default_factory=list)
    channels: np.ndarray | None = None
    worst: tuple[int, np.ndarray, np.ndarray] | None = None


@dataclass(frozen=True, slots=True)
class NonFinite:
    """The first value of a plain run that is not finite."""

    name: str
    module: str
    step: int
    nan: int
    inf: int
    size: int


@dataclass(slots=True, eq=False)
class Survey:
    """Everything measured on the layers. Dictionaries are by point key."""

    logits: np.ndarray = field(default_factory=lambda: np.zeros(0))
    own_logits: np.ndarray | None = None
    readings: list[Reading] = field(default_factory=list)
    accumulated: dict[str, list[float]] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    reference_peaks: dict[str, float] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    non_finite: NonFinite | None = None
    properties: dict[str, str] = field(default_factory=dict)
    in_pieces: bool = False
    awq: bool = False

    @property
    def complete(self) -> bool:
        """Whether the reference has nearly all of the model's values."""
        return len({reading.key for reading in self.readings}) >= 0.8 * len(self.modules)


def take_survey(probe: Probe, baseline: Baseline) -> Survey:
    survey = Survey(properties=probe.properties, in_pieces=len(baseline.prompt_ids) > probe.piece)
    survey.awq = used_awq(probe.graph)
    survey.modules = {key(point): point.layers[0].module for point in probe.points}
    survey.names = {layer.name for point in probe.points for layer in point.layers}
    paired = probe.expected(baseline, 0, probe.points)
    with np.errstate(all="ignore"):
        survey.logits = probe.run(baseline, observe=lambda *seen: _note_plain(survey, *seen))
        if paired:
            meter = _OwnError(find_segments(probe.graph, paired))
            survey.own_logits = probe.run(baseline, {key(point) for point in paired}, meter)
            survey.readings = list(meter.readings.values())
    return survey


def _note_plain(survey: Survey, moment: Moment, point: Point, values: np.ndarray) -> None:
    name, peak = key(point), float(np.abs(values).max(initial=0))
    expected = outermost(moment.expected[point]) if point in moment.expected else None
    if np.isfinite(peak):
        survey.peaks[name] = max(peak, survey.peaks.get(name, 0.0))
    elif survey.non_finite is None and (expected is None or not np.array_equal(values, expected)):
        counts = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        survey.non_finite = NonFinite(name, point.layers[0].module, moment.step, *counts, values.size)
    if expected is not None and expected.shape == values.shape:
        reference = _by_token(expected, point)
        survey.accumulated.setdefault(name, []).extend(
            _relative(_by_token(values, point) - reference, reference).tolist()
        )
        survey.reference_peaks[name] = max(float(np.abs(expected).max()), survey.reference_peaks.get(name, 0.0))


class _OwnError:
    def __init__(self, segments: dict[Point, Segment]) -> None:
        self._segments = segments
        self._rounding = {point: Rounding(s.quantised[0]) for point, s in segments.items() if len(s.quantised) == 1}
        self.readings: dict[Layer, Reading] = {}

    def __call__(self, moment: Moment, point: Point, values: np.ndarray) -> None:
        if (segment := self._segments.get(point)) is None or segment.spans_blocks:
            return
        for index, (layer, expected) in enumerate(moment.expected.get(point, {}).items()):
            # A further name is judged against the one before. They differ when the IR lacks an op between them.
            if layer not in self.readings:
                module, traits = (layer.module, Traits()) if index else (segment.module, _traits(segment))
                self.readings[layer] = Reading(layer.name, key(point), module, traits)
            if expected.shape == values.shape:
                actual, reference = _by_token(values, point), _by_token(expected, point)
                variance = None if index else self._variance(moment, point, reference)
                _add(self.readings[layer], moment, actual, reference, variance)
            values = expected

    def _variance(self, moment: Moment, point: Point, expected: np.ndarray) -> np.ndarray | None:
        if point not in self._rounding:
            return None
        source = self._segments[point].operand
        operand = outermost(moment.expected[source]) if source in moment.expected and source else None
        return self._rounding[point].variance(operand, expected)


def _add(reading: Reading, moment: Moment, actual: np.ndarray, expected: np.ndarray, variance: Any) -> None:
    error, size = actual - expected, np.vecdot(expected, expected)
    own = _relative(error, expected)
    at = int(own.argmax())
    if reading.worst is None or own[at] > reading.own[reading.worst[0]]:
        reading.worst = len(reading.own) + at, actual[at].copy(), expected[at].copy()
    reading.steps += [moment.step] * len(own)
    reading.positions += range(moment.start, moment.start + len(own))
    reading.own += own.tolist()
    reading.gain += (np.vecdot(error, expected) / size).tolist()
    if variance is not None:
        reading.explained += np.sqrt(variance.sum(axis=1) / size).tolist()
        reading.gain_explained += (np.sqrt(np.vecdot(variance * expected, expected)) / size).tolist()
        channels = np.stack([(error * error).sum(axis=0), variance.sum(axis=0)])
        reading.channels = channels if reading.channels is None else reading.channels + channels


def _traits(segment: Segment) -> Traits:
    coarsest = min((weight.type for weight in segment.quantised), key=lambda t: t.nbytes / t.size, default=None)
    storage, weight = (coarsest.storage, f"{coarsest.storage}, {coarsest.quantisation}") if coarsest else (None, "")
    ops = segment.has_weights, segment.constants, segment.reads_cache, segment.is_rotary
    return Traits(storage, weight, *ops, len(segment.quantised))


def _by_token(values: np.ndarray, point: Point) -> np.ndarray:
    axis = point.token_axis or 0
    return values.swapaxes(0, axis).reshape(values.shape[axis], -1).astype(np.float32, copy=False)


def _relative(error: np.ndarray, expected: np.ndarray) -> np.ndarray:
    squares = np.vecdot(error, error)
    ratio = np.sqrt(squares / np.vecdot(expected, expected))
    return np.where(squares == 0, 0.0, np.where(np.isnan(ratio), np.inf, ratio))
