"""Does paged attention, which rewrites the graph, compute another model than SDPA? From which module on, and why?"""

from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.judge import WHOLE_PARTS
from ovdebug.checks.precision import AGREEMENT, LEAST_NOISE, token_limit
from ovdebug.checks.rows import row_errors
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import BACKEND, ModelCheck, TextCheck
from ovdebug.diagnosis.proof import Proof
from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Native, Setup, Workload
from ovdebug.graph.ir import Graph, block, upstream, within
from ovdebug.graph.language import reads_positions
from ovdebug.graph.layers import Layer, find_layers
from ovdebug.graph.states import find_states, is_hybrid
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import logits_of
from ovdebug.kinds.text.example import TextExample
from ovdebug.runners.devices import FULL_PRECISION, unquantised
from ovdebug.runners.following import follow
from ovdebug.runners.stepper import Stepper
from ovdebug.traces.event import Event
from ovdebug.traces.patterns import INPUT_SUFFIX
from ovdebug.traces.trace import Trace

_SDPA = {BACKEND: "SDPA", "scheduler_config": None}
_USE_SDPA = f'Pass {BACKEND}="SDPA"'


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
        check.notes.append(f"Only SDPA meets the export's fault: {theirs}. Paged attention in f32 has {ours}.")
        return None
    control = gap_of(paged, "Repeating that", 1)
    finding = Finding(
        "state",
        "paged attention computes other values than SDPA",
        (f"In f32, against the IR as it is on disk, paged attention has {before}, and SDPA {after}.",),
        f"{_USE_SDPA}, and report it with `ovdebug env`.",
        proof=Proof.of_gaps(f"passing {BACKEND}=SDPA", "running it again", before, after, control, AGREEMENT),
        setting=BACKEND,
        fix={"properties": {key: value for key, value in _SDPA.items() if value or key in subject.properties}},
        rank=Rank.STATE,
    )
    brief = example.shortened(int((before.distances > AGREEMENT).argmax()) + 1)
    if (place := _first_difference(check, brief, paged, plain)) is None:
        return finding
    when = f"at step {place.step}; the steps before are right" if place.step else "in the prompt"
    found = (
        f"Inside the pipeline, {place.layer.name} is the first to differ, by {place.error:.2g} (relative L2), {when}."
    )
    finding = replace(
        finding,
        summary=f"{finding.summary}, from {place.layer.module} on",
        evidence=(*finding.evidence, found),
        layer=place.layer.module,
    )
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
    """Tap each block's own modules only. A tap within one could keep the rewriting from finding its ops."""
    layers = find_layers(check.baseline.graph)
    outer = [x for x in layers if x.kind == "layer" and not (x.shared or x.chosen or x.name.endswith(INPUT_SUFFIX))]
    outer = [x for x in outer if not block(x.name) or x.name.removeprefix(block(x.name)).count(".") <= 1]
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
        check.notes.append("With taps between the modules, paged attention is right, so none could be named.")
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
    evidence = (
        f"Its keys are off by {place.keys:.2g} and its values by {place.values:.1g}, so the rotation is what differs.",
        "The export makes its rotary angles from the shapes of its inputs, not from position_ids. Paged attention "
        "puts tokens on the batch axis, where those shapes no longer count them.",
    )
    return replace(
        finding,
        summary=f"the export ignores position_ids, so paged attention gives {place.layer.module} wrong positions",
        evidence=(*finding.evidence, *evidence),
        advice=f"{_USE_SDPA}, and report it to optimum-intel with `ovdebug env`.",
        origin="export",
    )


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
            evidence = f"SDPA gives the same wrong logits once its {part} states are cleared after each step: {gap}."
            summary = f"paged attention does not carry the {part} state of {place.layer.module} to the next step"
            return replace(finding, summary=summary, evidence=(*finding.evidence, evidence))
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
    undoing = "turning prefix caching on"
    return replace(
        finding,
        summary=f"without prefix caching, {finding.summary}",
        evidence=(*finding.evidence, f"With enable_prefix_caching=True in the SchedulerConfig: {cached}."),
        advice="Set enable_prefix_caching=True in the SchedulerConfig, and report it with `ovdebug env`.",
        proof=Proof.of_gaps(undoing, "running it again", before, cached, control, AGREEMENT),
        setting="enable_prefix_caching",
        origin="genai",
        fix={"properties": {"scheduler_config": {"enable_prefix_caching": True}}},
    )
