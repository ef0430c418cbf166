"""Is each IR right on the reference's inputs? Each gets the same checks as a language model."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ovdebug.checks.coverage import Compared, Coverage, Missed
from ovdebug.checks.precision import AGREEMENT, bits
from ovdebug.diagnosis.code.examination import Examination
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.examining import Reproduce, examine_model
from ovdebug.diagnosis.result import Diagnosis, StageResult
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup
from ovdebug.graph.ir import Graph
from ovdebug.kinds import room
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.limits import allowance
from ovdebug.kinds.staged.data import Flow, largest
from ovdebug.kinds.staged.part import Episode, PartExample, run_untouched
from ovdebug.models.exports import part_name
from ovdebug.references.models import ExportReference
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.npu_parts import placed
from ovdebug.runners.pipelines.ends import Pass, episodes, of_model
from ovdebug.runners.sizes import NoRoom
from ovdebug.traces.event import Run
from ovdebug.traces.trace import Trace

# An episode with this many times the error of the largest is looked into in its place.
_FAR_WORSE = 2


@dataclass(frozen=True)
class InPart:
    """A finding is of one of several IRs, and of its run `shown` of so many `runs`."""

    is_alone: bool
    shown: int
    runs: int
    # The inputs that only GenAI makes.
    borrowed: tuple[str, ...]


@dataclass(frozen=True)
class AlsoRounded:
    model: str
    gap: Gap


@dataclass(frozen=True, eq=False)
class MeasuredPart:
    """One IR on the user's device. `shown` is the number of the episode whose layers are looked at."""

    name: str
    stage: str
    subject: Setup
    episodes: list[Episode]
    outputs: list[list[np.ndarray]]
    run: Run
    shown: int
    # Whether the original gives its outputs, and the inputs that only GenAI makes.
    is_paired: bool
    borrowed: list[str]

    @property
    def gap(self) -> Gap:
        return self.episodes[self.shown].gap(self.outputs[self.shown])


def examine_parts(
    exam: Examination, flow: Flow, blank: Diagnosis, reproduce: Reproduce | None
) -> dict[MeasuredPart, Diagnosis]:
    """Add findings and verdicts, and return each model's diagnosis. `flow` has the inputs that an original lacks."""
    irs = {part_name(xml): xml for xml in exam.export.irs}
    staged = {model: stage.name for stage in exam.kind.steps for model in stage.models}
    # A model that the kind does not know belongs to the first stage that has any.
    names = [name for name in dict.fromkeys([*staged, *irs]) if name in irs and of_model(flow.passes, name)]
    names += [
        name for name in staged if name in irs and name not in names and of_model(exam.expected.flow.passes, name)
    ]
    parts = []
    for name in names:
        stage = staged.get(name, next(iter(staged.values())))
        try:
            parts.append(_measure(exam, flow, name, stage, irs[name]))
        except (WorkerDied, NoRoom):
            raise
        except OvdebugError as error:
            exam.coverage.append(replace(Coverage.of(stage, Missed.FAILED, error=str(error)), model=name))
    if any(one.name in exam.recorded and exam.recorded[one.name].episode != one.shown for one in parts):
        exam.run_original({one.name: one.shown for one in parts if one.name in exam.recorded})
    results = {part: _examine(exam, part, blank, reproduce) for part in parts}
    _gather(exam, results)
    return results


def _measure(exam: Examination, flow: Flow, name: str, stage: str, xml: Path) -> MeasuredPart:
    """Run every episode untouched. The largest is looked into, unless another is far worse."""
    graph, setup = Graph.read(xml), exam.setup
    device = exam.kind.device_of(setup, name)
    device, properties = placed(setup.kind, exam.export, graph.is_stateful, device, setup.properties)
    own, theirs = (of_model(side.passes, name) for side in (flow, exam.expected.flow))
    is_paired = bool(theirs) and all(one.outputs for one in theirs)
    passes = theirs if is_paired else own
    borrowed = [key for key in graph.inputs if key != "beam_idx" and not (passes and key in passes[0].inputs)]
    if not passes or (borrowed and len(own) < len(passes)):
        raise OvdebugError("GenAI does not get as far as to feed it.")
    if borrowed and is_paired and not all(map(_fit_together, own, theirs)):
        passes, borrowed = own, []
        is_paired = False
    if borrowed:
        passes = [replace(one, inputs=ours.inputs | one.inputs) for one, ours in zip(passes, own, strict=False)]
    grouped = episodes(passes, graph.is_stateful)
    found = [Episode.of(graph, one) for one in grouped]
    room.require_for_layers(exam.lab, xml, found[largest(grouped)].passes[0].inputs, 1)
    subject = Setup(found[0].probe_kind, str(xml.absolute()), device, properties, setup.emulate, setup.release)
    if name in exam.kind.choosing:
        subject = replace(subject, device="CPU", properties=FULL_PRECISION, emulate=None)
        exam.coverage.append(replace(Coverage.of(stage, Compared.ONLY_IN_F32), model=name))
    doing = f"Running {name} on {subject.device}"
    outputs, run = exam.lab.compute(doing, run_untouched, subject, [one.passes for one in found], 0)
    errors = [one.gap(given).worst for one, given in zip(found, outputs, strict=True)]
    shown = largest(grouped)
    is_rounded = name in exam.kind.choosing and bits(run.weights) < 32 and not exam.is_self
    if is_rounded and any(same := [*map(_same_choices, found, outputs)]):
        # Rounded weights change a close choice, and nothing says how close it was. Layers and weights show a fault.
        shown, count = same.index(max(same)), max(same) * len(graph.outputs)
        whole, outputs[shown] = found[shown], outputs[shown][:count]
        choices = [x if x is not None and x.dtype.kind == "i" else None for x in whole.expected[:count]]
        found[shown] = replace(whole, passes=whole.passes[: max(same)], expected=choices)
    elif max(errors) > max(_FAR_WORSE * errors[shown], allowance(run)):
        shown = errors.index(max(errors))
    elif len(found) > 1 and max(errors) > AGREEMENT:
        # Rounding on the device can hide that one episode is worse.
        in_f32 = Setup(subject.kind, subject.model, "CPU", FULL_PRECISION)
        exact = exam.lab.compute(f"Running {name} in f32", run_untouched, in_f32, [one.passes for one in found], 0)[0]
        errors = [one.gap(given).worst for one, given in zip(found, exact, strict=True)]
        shown = errors.index(max(errors)) if max(errors) > max(_FAR_WORSE * errors[shown], AGREEMENT) else shown
    return MeasuredPart(
        name=name,
        stage=stage,
        subject=subject,
        episodes=found,
        outputs=outputs,
        run=run,
        shown=shown,
        is_paired=is_paired and name in exam.recorded,
        borrowed=borrowed,
    )


def _same_choices(episode: Episode, outputs: list[np.ndarray]) -> int:
    """Return how many of an episode's first passes give the reference's integers."""
    pairs = enumerate(zip(outputs, episode.expected, strict=True))
    others = (n for n, (a, e) in pairs if e is not None and a.dtype.kind == "i" and not np.array_equal(a, e))
    return next(others, len(outputs)) * len(episode.passes) // len(outputs)


def _fit_together(ours: Pass, theirs: Pass) -> bool:
    """Whether GenAI's inputs can stand beside the original's values. After a wrong stage, their sizes may differ."""
    pairs = ((ours.inputs, theirs.inputs), (ours.outputs, theirs.outputs))
    return all(a[name].size == e[name].size for a, e in pairs for name in a.keys() & e.keys())


def _examine(exam: Examination, part: MeasuredPart, blank: Diagnosis, reproduce: Reproduce | None) -> Diagnosis:
    episode = part.episodes[part.shown]
    reference = _reference(exam, part)
    weights = None
    if reference.export:
        example = PartExample.recorded(exam.lab, episode, str(reference.export.xml.absolute()))
        if part.name in exam.kind.choosing:
            example = replace(example, expected=episode.expected)
    else:
        recorded = exam.recorded[part.name]
        example = PartExample(episode.passes, episode.expected, episode.stepwise, Trace(exam.recordings / part.name))
        weights = recorded.weights
    check = ModelCheck(
        lab=exam.lab,
        subject=part.subject,
        example=example,
        reference=reference,
        outputs=part.outputs[part.shown],
        run=part.run,
        weights=weights,
    )
    result = examine_model(check, blank, reproduce)
    # Each stage's figure says that its outputs agree.
    return replace(result, remarks=tuple(check.notes))


def _reference(exam: Examination, part: MeasuredPart) -> Reference:
    if (export := exam.reference.export) is None and part.is_paired:
        return exam.reference
    theirs = {part_name(xml): xml for xml in export.irs} if export else {}
    if part.name not in theirs:
        exam.coverage.append(replace(Coverage.of(part.stage, Compared.NO_PARTNER), model=part.name))
    return ExportReference.at(theirs.get(part.name, part.subject.model))


def _gather(exam: Examination, results: dict[MeasuredPart, Diagnosis]) -> None:
    """Name the model in all that was found. Where several have rounded weights, that is one finding."""
    is_alone, rounded = len(exam.export.irs) == 1, dict[MeasuredPart, Finding]()
    for part, result in results.items():
        for finding in (_placed(one, part, is_alone) for one in result.findings):
            if finding.cause == "weight-compression":
                rounded[part] = finding
            else:
                exam.findings.append(finding)
        exam.notes += [note if is_alone else f"{part.name}: {note}" for note in result.remarks]
        exam.coverage += [replace(x, step=part.stage, model=None if is_alone else part.name) for x in result.coverage]
    if rounded:
        worst, *others = sorted(rounded, key=lambda part: -part.gap.distance)
        exam.findings.append(rounded[worst].adding(*(AlsoRounded(part.name, part.gap) for part in others)))
    for stage in dict.fromkeys(part.stage for part in results):
        own = [part for part in results if part.stage == stage]
        ranks = [one.rank for part in own for one in results[part].findings]
        is_wrong = any(rank < Rank.RISK or rank == Rank.UNEXPLAINED for rank in ranks)
        detail = str(max((part.gap for part in own), key=lambda gap: gap.worst))
        if is_wrong or Rank.COMPRESSION in ranks:
            exam.verdicts[stage] = StageResult(stage, "wrong" if is_wrong else "rounded", detail)
        elif not any(one.is_gap for part in own for one in results[part].coverage):
            exam.verdicts[stage] = StageResult(stage, "right", detail)


def _placed(finding: Finding, part: MeasuredPart, is_alone: bool) -> Finding:
    is_of_export = part.is_paired and finding.origin == "export" and finding.cause != "weight-compression"
    place = InPart(is_alone, part.shown, len(part.episodes), tuple(part.borrowed) if is_of_export else ())
    return replace(finding.adding(place), stage=part.stage, model=part.name)
