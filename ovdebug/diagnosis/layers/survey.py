"""The probe's jobs. A survey is a plain replay for accumulated error and range, and one for each layer's own error."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovdebug.diagnosis.findings import Op
from ovdebug.diagnosis.layers.rounding import Rounding
from ovdebug.diagnosis.layers.segments import Segment, find_segments
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.experiments.reviving import Reviver
from ovdebug.graph.ir import Graph
from ovdebug.graph.layers import Layer, Point
from ovdebug.graph.weights import used_awq
from ovdebug.runners.probe import Expected, ForwardPass, Probe, key, outermost
from ovdebug.traces.trace import Trace

# Of a whole value, such as an image's feature map, only this many elements around the worst are kept to be shown.
_SHOWN = 4096


@dataclass(frozen=True)
class Recording:
    """Where a worker finds a trace."""

    folder: str
    run: int

    @classmethod
    def of(cls, trace: Trace) -> "Recording":
        return cls(str(trace.folder.absolute()), trace.run.number)

    def open(self) -> Trace:
        return Trace(self.folder, self.run)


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
    clips: bool = False
    # Of an IR without modules: the ops between the values before and this one.
    ops: tuple[Op, ...] = ()


@dataclass(slots=True, eq=False)
class Reading:
    """One name of one point, row by row: a row is a token, or else the whole value.

    `module` is to blame for its own error, and `key` replaces it.
    """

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

    outputs: list[np.ndarray] = field(default_factory=list)
    # The outputs when every layer that the reference has is replaced.
    own_outputs: list[np.ndarray] | None = None
    readings: list[Reading] = field(default_factory=list)
    accumulated: dict[str, list[float]] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    reference_peaks: dict[str, float] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    non_finite: NonFinite | None = None
    properties: dict[str, str] = field(default_factory=dict)
    awq: bool = False
    # Whether the graph rounds its activations. Such a model's biases are corrected too, so none of its ops is exact.
    fake_quantised: bool = False

    @property
    def complete(self) -> bool:
        """Whether the reference has nearly all of the model's values."""
        return len({reading.key for reading in self.readings}) >= 0.8 * len(self.modules)


def open_probe(bench: Bench, setup: Setup) -> Probe:
    def build() -> Probe:
        graph, properties = Graph.read(bench.export(setup.model).xml), Reviver(bench.kept)(setup.properties)
        return Probe(graph, setup.device, properties, setup.emulate, stepwise=setup.kind == STEPPER)

    return bench.hold(("probe", setup), build)


def replay(
    bench: Bench, setup: Setup, passes: list[ForwardPass], recording: Recording | None, assigned: set[str]
) -> list[np.ndarray]:
    return open_probe(bench, setup).run(passes, recording.open() if recording else None, assigned)


def take_survey(bench: Bench, setup: Setup, passes: list[ForwardPass], recording: Recording) -> Survey:
    probe, reference = open_probe(bench, setup), recording.open()
    survey = Survey(properties=probe.properties, awq=used_awq(probe.graph))
    survey.fake_quantised = any(node.type == "FakeQuantize" for node in probe.graph.nodes)
    survey.modules = {key(point): point.layers[0].module for point in probe.points}
    survey.names = {layer.name for point in probe.points for layer in point.layers}
    paired: dict[Point, None] = {}
    with np.errstate(all="ignore"):
        survey.outputs = probe.run(passes, reference, observe=lambda *seen: _note_plain(survey, paired, *seen))
        if paired:
            meter = _OwnError(find_segments(probe.graph, paired))
            survey.own_outputs = probe.run(passes, reference, {key(point) for point in paired}, meter)
            survey.readings = list(meter.readings.values())
    for reading in survey.readings if survey.fake_quantised else ():
        reading.traits, reading.explained = replace(reading.traits, constants="i8"), []
    return survey


def _note_plain(
    survey: Survey, paired: dict[Point, None], one: ForwardPass, known: Expected, point: Point, values: np.ndarray
) -> None:
    name, values = key(point), values.astype(np.float32, copy=False)
    expected = outermost(known[point]) if point in known else None
    if np.isfinite(peak := float(np.abs(values).max(initial=0))):
        survey.peaks[name] = max(peak, survey.peaks.get(name, 0.0))
    elif survey.non_finite is None and (expected is None or not np.array_equal(values, expected)):
        counts = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        survey.non_finite = NonFinite(name, point.layers[0].module, one.step, *counts, values.size)
    if expected is not None and expected.shape == values.shape and values.size:
        if not one.step:
            paired[point] = None
        error, reference = _difference(_rows(values, point, one), _rows(expected, point, one))
        survey.accumulated.setdefault(name, []).extend(_relative(error, reference).tolist())
        survey.reference_peaks[name] = max(float(np.abs(expected).max()), survey.reference_peaks.get(name, 0.0))


class _OwnError:
    def __init__(self, segments: dict[Point, Segment]) -> None:
        self._segments = segments
        self._rounding = {point: Rounding(s.quantised[0]) for point, s in segments.items() if len(s.quantised) == 1}
        self.readings: dict[Layer, Reading] = {}

    def __call__(self, one: ForwardPass, known: Expected, point: Point, values: np.ndarray) -> None:
        if (segment := self._segments.get(point)) is None or segment.spans_blocks:
            return
        # A matrix's rounding is predicted for each row that it multiplies.
        by_vector = point in self._rounding and self._rounding[point].is_matrix
        for index, (layer, expected) in enumerate(known.get(point, {}).items()):
            # A further name is judged against the one before. They differ when the IR lacks an op between them.
            if layer not in self.readings:
                module, traits = (layer.module, Traits()) if index else (segment.module, _traits(segment))
                self.readings[layer] = Reading(layer.name, key(point), module, traits)
            if expected.shape == values.shape:
                actual, reference = (_rows(side, point, one, by_vector) for side in (values, expected))
                variance = None if index else self._variance(known, point, reference)
                _add(self.readings[layer], one, actual, reference, variance)
            values = expected

    def _variance(self, known: Expected, point: Point, expected: np.ndarray) -> np.ndarray | None:
        if point not in self._rounding:
            return None
        source = self._segments[point].operand
        return self._rounding[point].variance(
            outermost(known[source]) if source in known and source else None, expected
        )


def _add(reading: Reading, one: ForwardPass, actual: np.ndarray, expected: np.ndarray, variance: Any) -> None:
    error, expected = _difference(actual, expected)
    own, size = _relative(error, expected), np.vecdot(expected, expected)
    at = int(own.argmax())
    if reading.worst is None or own[at] > reading.own[reading.worst[0]]:
        shown = slice(None)
        if one.total is None:
            start = int(np.nan_to_num(np.abs(error[at]), nan=np.inf).argmax()) // _SHOWN * _SHOWN
            shown = slice(start, start + _SHOWN)
        reading.worst = len(reading.own) + at, actual[at, shown].copy(), expected[at, shown].copy()
    reading.steps += [one.step] * len(own)
    reading.positions += range(one.position, one.position + len(own))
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
    return Traits(storage, weight, *ops, len(segment.quantised), segment.clips, segment.ops)


def _rows(values: np.ndarray, point: Point, one: ForwardPass, by_vector: bool = False) -> np.ndarray:
    values = values.astype(np.float32, copy=False)
    if one.total is None:
        return values.reshape(-1, values.shape[-1] if by_vector else values.size)
    axis = point.token_axis or 0
    return values.swapaxes(0, axis).reshape(values.shape[axis], -1)


def _difference(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the error and the reference, both zero where the two hold NaN or the same infinity, as masks do."""
    if np.isfinite(expected).all():
        return actual - expected, expected
    same = (np.isinf(expected) & (actual == expected)) | (np.isnan(expected) & np.isnan(actual))
    return np.where(same, 0, actual - expected), np.where(same, 0, expected)


def _relative(error: np.ndarray, expected: np.ndarray) -> np.ndarray:
    squares = np.vecdot(error, error)
    ratio = np.sqrt(squares / np.vecdot(expected, expected))
    return np.where(squares == 0, 0.0, np.where(np.isnan(ratio), np.inf, ratio))
