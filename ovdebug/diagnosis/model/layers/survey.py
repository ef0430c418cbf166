"""The probe's jobs. A survey is a plain replay for accumulated error and range, and one for each layer's own error."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from ovdebug.checks.routing import Flip, find_flips
from ovdebug.diagnosis.model.layers.outline import Meter
from ovdebug.diagnosis.model.layers.readings import Reading, difference, relative, rows
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.experiments.probes import advancing, open_probe
from ovdebug.graph.ir import Graph, upstream
from ovdebug.graph.layers import Point
from ovdebug.graph.weights import compressed_with, find_weights
from ovdebug.models.exports import read_json
from ovdebug.runners.probe import Expected, ForwardPass, key, outermost
from ovdebug.traces.trace import Trace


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
    passed: int = 0
    awq: bool = False
    # Whether the graph rounds its activations. Such a model's biases are corrected too, so none of its ops is exact.
    fake_quantised: bool = False
    # The type of a quantised weight behind the last layer, such as a head that has lost its name to a factor.
    tail_storage: str | None = None
    # Whether the config caps attention's logits, which the graph's attention op cannot do.
    drops_cap: bool = False
    # The keys of the routers' scores by their names, and the tokens that a plain run sends to other experts.
    routers: dict[str, str] = field(default_factory=dict)
    flips: list[Flip] = field(default_factory=list)
    # Of a long prompt's middle: the own errors that span several points, and the keys of those points.
    outline: list[Reading] = field(default_factory=list)
    spans: dict[str, set[str]] = field(default_factory=dict)

    @property
    def paired(self) -> float:
        """The share of the model's values that the reference has too."""
        return (len({reading.key for reading in self.readings}) + self.passed) / max(len(self.modules), 1)

    @property
    def complete(self) -> bool:
        return self.paired >= 0.8


def replay(
    bench: Bench, setup: Setup, passes: list[ForwardPass], recording: Recording | None, assigned: set[str]
) -> list[np.ndarray]:
    reference = recording.open() if recording else None
    return open_probe(bench, setup).run(passes, reference, assigned, after=advancing(bench, passes))


def take_survey(
    bench: Bench,
    setup: Setup,
    passes: list[ForwardPass],
    recording: Recording,
    passed: set[str],
    unpaired: set[str],
    routed: bool,
) -> Survey:
    """The points that are `passed` keep their own values, so that the next one is judged on both.

    The `unpaired` ones are treated as if the reference lacked them. If it is `routed`, the plain replay takes the
    reference's experts too.
    """
    probe, reference = open_probe(bench, setup), recording.open()
    survey = Survey(properties=probe.properties, passed=len(passed), awq=compressed_with(probe.graph, "awq"))
    survey.fake_quantised = any(node.type == "FakeQuantize" for node in probe.graph.nodes)
    survey.drops_cap, survey.tail_storage = _drops_cap(probe.graph), _tail_storage(probe.graph, probe.points)
    survey.modules = {key(point): point.layers[0].module for point in probe.points}
    survey.names = {layer.name for point in probe.points for layer in point.layers}
    survey.routers = {point.routing.name: key(point) for point in probe.points if point.routing}
    # Each point that the reference has, and whether it has that for a long prompt's middle too.
    paired: dict[Point, bool] = {}
    with np.errstate(all="ignore"):
        assigned, note = [*survey.routers.values()] if routed else [], partial(_note_plain, survey, paired)
        survey.outputs = probe.run(passes, reference, assigned, note, after=advancing(bench, passes, 0, 2))
        if paired := {point: outlined for point, outlined in paired.items() if key(point) not in unpaired}:
            meter = Meter(probe.graph, paired, passed)
            assigned = [key(point) for point in paired if key(point) not in passed]
            survey.own_outputs = probe.run(passes, reference, assigned, meter, after=advancing(bench, passes, 1, 2))
            survey.readings, survey.outline, survey.spans = meter.readings, meter.outline, meter.spans
    for name in survey.spans:
        del survey.accumulated[name][slice(*passes[0].middle)]
    for reading in [*survey.readings, *survey.outline] if survey.fake_quantised else ():
        reading.traits, reading.explained = replace(reading.traits, constants="i8"), []
    return survey


def _tail_storage(graph: Graph, points: list[Point]) -> str | None:
    cut, weights = {point.port for point in points}, {one.reader: one.type for one in find_weights(graph).values()}
    ends = (upstream(end, lambda port: port.node.role == "data" and port not in cut) for end in graph.outputs.values())
    return next((weights[x].storage for nodes in ends for x in nodes if x in weights and weights[x].quantisation), None)


def _drops_cap(graph: Graph) -> bool:
    path = (graph.path or Path()).parent / "config.json"
    attends = any(node.type == "ScaledDotProductAttention" for node in graph.nodes)
    return attends and path.is_file() and bool(read_json(path).get("attn_logit_softcapping"))


def _note_plain(
    survey: Survey, paired: dict[Point, bool], one: ForwardPass, known: Expected, point: Point, values: np.ndarray
) -> None:
    name, values = key(point), values.astype(np.float32, copy=False)
    expected = outermost(known[point]) if point in known else None
    if np.isfinite(peak := float(np.abs(values).max(initial=0))):
        survey.peaks[name] = max(peak, survey.peaks.get(name, 0.0))
    # A mask's -Inf is meant, where the reference has it too.
    elif survey.non_finite is None and (
        expected is None or not np.array_equal(values, expected) or values.max() == np.inf
    ):
        counts = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        survey.non_finite = NonFinite(name, point.layers[0].module, one.step, *counts, values.size)
    if expected is not None and expected.shape == values.shape and values.size:
        if not one.step:
            paired[point] = paired.get(point, False) or one.in_outline
        if (router := point.routing) and np.isfinite(values).all():
            ours, theirs = (rows(side, point, one) for side in (values, expected))
            survey.flips += find_flips(router.name, one.step, one.position, ours, theirs, router.chosen)
        error, reference = difference(rows(values, point, one), rows(expected, point, one))
        survey.accumulated.setdefault(name, []).extend(relative(error, reference).tolist())
        survey.reference_peaks[name] = max(float(np.abs(expected).max()), survey.reference_peaks.get(name, 0.0))
