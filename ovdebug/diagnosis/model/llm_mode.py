"""The NPU's LLM mode gives wrong logits: with which of its settings, and from which module on?

A real NPU shows no layer in that mode. But the CPU can execute what the plugin makes of a model, and then taps run.

In a mixture of experts, logits that part at a near tie between two experts are no finding. The plugin's router cannot
be steered, so the verdict is `incomplete`.

A real NPU shows neither extra outputs nor its cache in the LLM mode. So layers come from two other runs:

- A copy with fixed shapes and no cache, on the NPU, for faults of its arithmetic. The stepper's taps use it too. It is
  compiled for the next power of two in length, as the LLM mode compiles for the prompt but in one part, and reads the
  whole sequence again at each step.
- **The LLM mode with `NPUW_DEVICES=CPU`**, for faults of the rewriting. If it is wrong in the same way, each block's
  modules are tapped there, and the first that differs from the CPU's is the `layer`. If not, the finding says why no
  layer can be named.

A fault that needs an earlier call gets no layer. For the parts that the LLM mode really runs, the plugin has a check of
its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

import numpy as np

from ovdebug.checks.coverage import MODEL, Coverage, Missed
from ovdebug.checks.precision import PRECISION, token_limit
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.paging import FirstModule
from ovdebug.diagnosis.model.routing import is_tie_at
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.diagnosis.search import OnTheCpu, SearchTask, search
from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import fed_length
from ovdebug.graph.layers import Point, group, outer_modules
from ovdebug.kinds import npu as features
from ovdebug.kinds.example import Example
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.judge import Attempt
from ovdebug.kinds.limits import allowed_noise
from ovdebug.kinds.symptoms import OtherLogits, Sign, Symptom
from ovdebug.kinds.text.example import TextExample
from ovdebug.models.exports import find_export
from ovdebug.runners import npu
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import FULL_PRECISION

# A row of a module's output is kept as so many random sums of its values, which estimate its error well enough.
_SKETCH = 32
Feed = dict[str, np.ndarray]


class Blind(Enum):
    NOT_ON_THE_CPU = auto()
    OTHERWISE_ON_THE_CPU = auto()
    NO_TAPS = auto()
    TAPS_CURE = auto()
    NONE_OFF = auto()


@dataclass(frozen=True)
class NoModule:
    why: Blind
    error: str = ""


@dataclass(frozen=True)
class InTheRewriting:
    """The fault shows also where the CPU executes the plugin's models."""


@dataclass(frozen=True)
class RightWithoutCache:
    """The gap of a static-shape copy on the same device."""

    gap: Gap


def explain(check: ModelCheck, example: Example, is_wrong: Callable[[Gap], bool]) -> Finding | Coverage:
    """`example` is the check's own, or a longer one. What may be a router's tie is no finding, and no pass."""
    lab, setup = check.lab, check.subject

    def gap_of(one: Setup, doing: str, repeat: int = 0) -> Gap:
        return example.gap(example.measure(lab, one, doing, repeat)[0])

    def symptom_in(attempt: Attempt, doing: str, repeat: int) -> Symptom | None:
        if is_wrong(gap := gap_of(attempt.setup, doing, repeat)):
            return Symptom(Sign.WRONG, OtherLogits(str(gap)))
        is_changed = attempt.setup != setup and attempt.setup.device == setup.device and example is check.example
        borne_out = check.in_the_pipeline(attempt.setup) if is_changed else None
        return Symptom(Sign.UNJUDGED, borne_out[1]) if borne_out and not borne_out[0] else None

    # A workaround must leave room for the user's whole reply.
    whole = check.request.answer if isinstance(check, TextCheck) else None
    reply = max(len(example.outputs), len((whole and whole.tokens) or ()))
    tried, lengths = [*features.given_features(setup)], features.Lengths(fed_length(example.inputs_at(0)), reply)
    if "NPUW_WHISPER" not in setup.properties:
        tried += features.llm_features(setup, find_export(Path(setup.model)).text_config, lengths)
    symptom = Symptom(Sign.WRONG, OtherLogits(str(gap_of(setup, "Reading the logits"))))
    finding = search(SearchTask(Attempt.of_a_build(setup), symptom, tried, symptom_in), int)
    if not finding.confirmed and OnTheCpu(True) in finding.also:
        # No setting cures it, but the mode itself is the cause.
        control = next((f"doing without {one}" for one in finding.facts.innocent), AGAIN)
        finding = replace(
            finding, cause="state", proof=test(bool, True, ("running it on the CPU", False), (control, True))
        )
    finding = replace(finding, rank=Rank.STATE if finding.confirmed else Rank.SYMPTOM)
    try:
        return _with_module(check, example, is_wrong, finding)
    except OvdebugError as error:
        return finding.adding(NoModule(Blind.NO_TAPS, str(error)))


def _with_module(
    check: ModelCheck, example: Example, is_wrong: Callable[[Gap], bool], finding: Finding
) -> Finding | Coverage:
    setup = check.subject
    hosted = setup.changed(**npu.changing(setup.properties, {"NPUW_DEVICES": "CPU", PRECISION: "f32"}))
    own, outputs = (example.measure(check.lab, x, "Trying the plugin's models on the CPU")[0] for x in (setup, hosted))
    if not is_wrong(gap := example.gap(outputs)):
        return finding.adding(NoModule(Blind.NOT_ON_THE_CPU))
    is_finite = example.gap(own).finite
    if is_finite != gap.finite or (is_finite and example.gap(outputs, own).distance > gap.distance / 2):
        return finding.adding(NoModule(Blind.OTHERWISE_ON_THE_CPU))
    finding = finding.adding(InTheRewriting())
    steps = next(n for n in range(1, len(gap.distances) + 1) if is_wrong(gap.of_first(n)))
    feeds = [example.inputs_at(step) for step in range(steps)]
    # A tap in a head that prompt and reply share makes the plugin fail.
    tapped = hosted.changed(**npu.changing(hosted.properties, {"NPUW_LLM_SHARED_HEAD": "NO"}))
    errors, logits = check.lab.compute("Tapping the plugin's models", compare_modules, tapped, feeds)
    if not is_wrong(Gap.of_logits(logits, example.outputs[:steps])):
        return finding.adding(NoModule(Blind.TAPS_CURE))
    limit = token_limit(allowed_noise(check.run))
    for step, name, module, rows in errors:
        if not (error := float(rows.max(initial=0))) <= limit:
            off = np.flatnonzero(~(rows <= limit))
            if isinstance(example, TextExample) and is_tie_at(check, example, module, step, off, limit):
                return Coverage.of(MODEL, Missed.ROUTER_TIE_ON_NPU, module=module)
            place = FirstModule(name, example.first_step + step if step else None, error)
            return replace(finding.adding(place), layer=module)
    return finding.adding(NoModule(Blind.NONE_OFF))


def compare_modules(
    bench: Bench, setup: Setup, feeds: list[Feed]
) -> tuple[list[tuple[int, str, str, np.ndarray]], list[np.ndarray]]:
    """Return each token's error at each step and module, against the CPU in f32, and the logits of each step."""
    bench.release()
    theirs, _ = _sketch(replace(setup, device="CPU", properties=FULL_PRECISION), feeds)
    ours, logits = _sketch(setup, feeds)
    errors = [(*place, _errors(ours[place], rows[0])) for place, rows in theirs.items() if place in ours]
    return errors, logits


def _sketch(setup: Setup, feeds: list[Feed]) -> tuple[dict[tuple[int, str, str], list[np.ndarray]], list[np.ndarray]]:
    """The LLM mode runs a module once for each chunk of the prompt."""
    graph, found = Graph.read(Path(setup.model)), dict[tuple[int, str, str], list[np.ndarray]]()
    logits, head = list[np.ndarray](), graph.outputs["logits"].inputs[0].dims
    points = [x for x in group(outer_modules(graph)) if x.token_axis == 1 and len(x.dims or ()) == 3 and x.dims != head]

    def keep(point: Point, values: np.ndarray) -> None:
        weights = np.random.default_rng(0).standard_normal((values.shape[-1], _SKETCH), np.float32)
        place = len(logits), point.layers[-1].name, point.layers[-1].module
        found.setdefault(place, []).append(values[0].astype(np.float32) @ weights)

    decoder = Decoder(graph, points, setup.device, setup.properties, hosted=True)
    for feed in feeds:
        logits.append(decoder.forward({x: y for x, y in feed.items() if x in graph.inputs}, keep)[0, 0])
    return found, logits


def _errors(chunks: list[np.ndarray], expected: np.ndarray) -> np.ndarray:
    """A chunk that is not full has its padding at one end or the other."""
    found = [np.empty(0)]
    for chunk in chunks:
        wanted, expected = expected[: len(chunk)], expected[len(chunk) :]
        if count := len(wanted):
            sizes = np.linalg.norm(wanted, axis=1).clip(np.finfo(np.float32).tiny)
            ends = (np.linalg.norm(rows - wanted, axis=1) / sizes for rows in (chunk[:count], chunk[-count:]))
            found.append(min((np.nan_to_num(one, nan=np.inf, posinf=np.inf) for one in ends), key=np.max))
    return np.concatenate(found)
