"""Does paged attention, which rewrites the graph, compute another model than SDPA? From which module on, and why?"""

from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.judge import WHOLE_PARTS
from ovdebug.checks.precision import AGREEMENT, LEAST_NOISE, token_limit
from ovdebug.checks.rows import row_errors
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Native, Setup, Workload
from ovdebug.graph.ir import Graph, upstream, within
from ovdebug.graph.language import reads_positions
from ovdebug.graph.layers import Layer, find_layers, outer_modules
from ovdebug.graph.states import find_states, is_hybrid
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.text.baseline import logits_of
from ovdebug.kinds.text.example import TextExample
from ovdebug.runners.devices import FULL_PRECISION, unquantised
from ovdebug.runners.following import follow
from ovdebug.runners.stepper import Stepper
from ovdebug.traces.event import Event
from ovdebug.traces.trace import Trace

_SDPA = {BACKEND: "SDPA", "scheduler_config": None}


@dataclass(frozen=True)
class PagedGap:
    """The gaps of paged attention and of SDPA to the IR on disk, all in f32."""

    paged: Gap
    plain: Gap


@dataclass(frozen=True)
class FirstModule:
    """The first value that differs. `step` is None in the prompt's pass."""

    name: str
    step: int | None
    error: float


@dataclass(frozen=True)
class WrongRotation:
    keys: float
    values: float


@dataclass(frozen=True)
class LostState:
    """SDPA comes within `gap` of the wrong logits once it forgets this `part` of its states."""

    part: str
    gap: Gap


@dataclass(frozen=True)
class CuredByPrefixCaching:
    gap: Gap


@dataclass(frozen=True)
class _Place:
    """The first module that differs, and the errors of what it writes to its cache."""

    layer: Layer
    step: int
    error: float
    keys: float | None
    values: float | None


def is_doubtful(check: ModelCheck) -> bool:
    """Whether the rewriting has more to do than usual: states to page, or positions to find."""
    if not (isinstance(check, TextCheck) and check.baseline.tapped and check.run.backend == "PA"):
        return False
    return is_hybrid(check.baseline.graph) or not reads_positions(check.baseline.graph)


def ask(check: ModelCheck) -> Finding | None:
    """Compare GenAI's two pipelines in f32, where 16 bits and a quantised cache hide nothing."""
    assert isinstance(check, TextCheck)
    example, lab, subject = replace(check.example, routing=None), check.lab, check.subject
    paged = replace(subject, emulate=None).changed(**unquantised("CPU", subject.properties) | FULL_PRECISION)
    plain, in_f32 = paged.changed(**_SDPA), check.outputs_in_f32

    def gap_of(setup: Setup, doing: str, attempt: int = 0) -> Gap:
        return example.gap(example.measure(lab, setup, doing, attempt)[0], in_f32)

    if (before := gap_of(paged, "Trying paged attention in f32")).worst <= AGREEMENT:
        return None
    if (after := gap_of(plain, "Trying SDPA in f32")).worst > AGREEMENT:
        return None
    ours, theirs = (example.gap(example.measure(lab, setup, "")[0]) for setup in (paged, plain))
    if ours.worst <= AGREEMENT < theirs.worst:
        check.notes.append(f"The export's fault shows only with SDPA: {theirs}. Paged attention in f32 has {ours}.")
        return None
    control = gap_of(paged, "Running the model again", 1)
    proof = test(lambda gap: gap.worst, before, (f"passing {BACKEND}=SDPA", after), (AGAIN, control), AGREEMENT)
    fix = {"properties": {key: value for key, value in _SDPA.items() if value or key in subject.properties}}
    finding = Finding("state", PagedGap(before, after), proof=proof, setting=BACKEND, fix=fix, rank=Rank.STATE)
    brief = example.shortened(int((before.distances > AGREEMENT).argmax()) + 1)
    if (place := _first_difference(check, brief, paged, plain)) is None:
        return finding
    step = example.first_step + place.step if place.step else None
    finding = replace(finding.adding(FirstModule(place.layer.name, step, place.error)), layer=place.layer.module)
    graph = check.baseline.graph
    finding = _of_positions(graph, place, finding) or _of_a_state(check, brief, paged, place, finding) or finding
    if (scheduler := subject.properties.get("scheduler_config")) is None:
        return finding
    cached = gap_of(paged.changed(scheduler_config=_caching(scheduler)), "Trying with prefix caching")
    return finding if cached.worst > AGREEMENT else _of_the_scheduler(finding, before, cached, control)


def refine(check: ModelCheck) -> None:
    """Look inside the pipeline where a finding says only that paged attention is worse."""
    vague = next((one for one in check.findings if one.setting == BACKEND and one.confirmed and not one.layer), None)
    if vague and isinstance(check, TextCheck) and check.baseline.tapped and (found := ask(check)):
        check.findings[check.findings.index(vague)] = replace(found, origin=found.origin or vague.origin)


def _first_difference(check: TextCheck, example: TextExample, paged: Setup, plain: Setup) -> _Place | None:
    outer, layers = outer_modules(check.baseline.graph), find_layers(check.baseline.graph)
    cache = [x for x in layers if x.kind == "state" and x.name.endswith((".key", ".value"))]
    taps, asking = [x.name for x in (*outer, *cache)], Workload.of("generate", inputs=example.prompt_ids)
    try:
        ours, theirs = (
            check.lab.run("Tapping both backends", setup, asking, taps=taps, follow=example.tokens)
            for setup in (paged, plain)
        )
    except OvdebugError as error:
        check.notes.append(f"The module at which paged attention goes wrong was not found. {error}")
        return None
    if Gap.of_logits(*(logits_of(side, example.tokens) for side in (ours, theirs))).worst <= AGREEMENT:
        check.notes.append("With debug outputs between the modules, paged attention is right, so none could be named.")
        return None
    for step in range(len(example.tokens)):
        for layer in outer:
            if (size := _error(ours, theirs, step, layer.name) or 0) > token_limit(LEAST_NOISE):
                own = {x.name.rpartition(".")[2]: x.name for x in cache if within(x.module, layer.module)}
                keys, values = (_error(ours, theirs, step, own.get(part, "")) for part in ("key", "value"))
                return _Place(layer, step, size, keys, values)
    return None


def _error(ours: Trace, theirs: Trace, step: int, name: str) -> float | None:
    if (step, name) not in ours or (step, name) not in theirs or ours[step, name].shape != theirs[step, name].shape:
        return None
    return float(row_errors(ours[step, name], theirs[step, name]).max())


def _of_positions(graph: Graph, place: _Place, finding: Finding) -> Finding | None:
    """Its keys are off and its values right, and the angles that turn the keys come from shapes alone."""
    limit = token_limit(LEAST_NOISE)
    if place.keys is None or place.values is None or not place.values <= limit < place.keys:
        return None
    angles = [n for n in upstream(place.layer.port.node, lambda _: True) if n.type in ("Sin", "Cos")]
    if not angles or any(node.role == "data" for node in angles):
        return None
    return replace(finding.adding(WrongRotation(place.keys, place.values)), origin="export")


def _of_a_state(
    check: TextCheck, example: TextExample, paged: Setup, place: _Place, finding: Finding
) -> Finding | None:
    """If SDPA errs just as paged attention does once it forgets a state, that state is the one that is lost."""
    states = [state for state in find_states(check.baseline.graph) if within(state.module, place.layer.module)]
    parts = [part for part in WHOLE_PARTS if place.step and any(state.name.endswith(part) for state in states)]
    wrong = example.measure(check.lab, paged, "Trying paged attention in f32")[0] if parts else []
    for part in parts:
        arguments = check.subject.model, example.prompt_ids, example.tokens, part
        forgetful = check.lab.compute(f"Trying SDPA without its {part} states", follow_forgetting, *arguments)
        if (gap := Gap.of_logits(forgetful, wrong)).worst <= AGREEMENT:
            return finding.adding(LostState(part, gap))
    return None


def follow_forgetting(bench: Bench, model: str, ids: list[int], tokens: list[int], part: str) -> list[np.ndarray]:
    def clear(event: Event) -> None:
        if event.kind == "state":
            event.assign(np.zeros_like(event.array))

    bench.release()
    stepper = Stepper(bench.export(model), taps=f"kv.*.{part}", hooks=clear, **FULL_PRECISION)
    return list(follow(stepper, ids, tokens))


def _caching(scheduler: Native) -> Native:
    return scheduler.changed(enable_prefix_caching=True)


def _of_the_scheduler(finding: Finding, before: Gap, cached: Gap, control: Gap) -> Finding:
    proof = test(lambda gap: gap.worst, before, ("turning prefix caching on", cached), (AGAIN, control), AGREEMENT)
    finding, fix = finding.adding(CuredByPrefixCaching(cached)), {"scheduler_config": {"enable_prefix_caching": True}}
    return replace(finding, proof=proof, setting="enable_prefix_caching", origin="genai", fix={"properties": fix})
