"""Is each IR right on the reference's inputs? Each climbs the same ladder as a language model."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ovdebug.diagnosis.code.examination import Examination
from ovdebug.diagnosis.findings import SELF_REFERENCE, Diagnosis, Finding, Rank, StageResult
from ovdebug.diagnosis.model.check import AGREES_WITH_PROBE, NOTHING_CUT, ModelCheck
from ovdebug.diagnosis.model.examining import Ladder
from ovdebug.diagnosis.stages.calls import allowance
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup
from ovdebug.graph.ir import Graph
from ovdebug.kinds.staged.data import Flow, largest
from ovdebug.kinds.staged.part import Episode, PartExample, run_untouched
from ovdebug.models.exports import Export, find_export, part_name
from ovdebug.models.references import Reference, Source
from ovdebug.runners.devices import PIPELINE_PROPERTIES, is_npu
from ovdebug.runners.pipelines.ends import Pass, episodes, of_model
from ovdebug.text import listing
from ovdebug.traces.event import Run
from ovdebug.traces.trace import Trace

# An episode with this many times the error of the largest is looked into in its place.
_FAR_WORSE = 2


@dataclass(frozen=True, eq=False)
class _Part:
    """One IR on the user's device. `shown` is the number of the episode whose layers are looked at."""

    name: str
    stage: str
    subject: Setup
    episodes: list[Episode]
    outputs: list[list[np.ndarray]]
    run: Run
    shown: int
    # Whether the source gives its outputs, and the inputs that only GenAI makes.
    is_paired: bool
    borrowed: list[str]


def check(exam: Examination, flow: Flow, ladder: Ladder, blank: Diagnosis) -> dict[str, Diagnosis]:
    """Add findings and verdicts, and return each model's own diagnosis. `flow` has the inputs that a source lacks."""
    irs = {part_name(xml): xml for xml in exam.export.irs}
    staged = {model: stage.name for stage in exam.kind.stages for model in stage.models}
    # A model that the kind does not know belongs to the first stage that has any.
    names = [name for name in dict.fromkeys([*staged, *irs]) if name in irs and of_model(flow.passes, name)]
    names += [
        name for name in staged if name in irs and name not in names and of_model(exam.expected.flow.passes, name)
    ]
    parts, results = [], {}
    for name in names:
        try:
            parts.append(_measure(exam, flow, name, staged.get(name, next(iter(staged.values()))), irs[name]))
        except WorkerDied:
            raise
        except OvdebugError as error:
            exam.gaps.append(f"{name} was not checked. {error}")
    if any(one.name in exam.recorded and exam.recorded[one.name].episode != one.shown for one in parts):
        exam.run_source({one.name: one.shown for one in parts if one.name in exam.recorded})
    for part in parts:
        results[part.name] = _climb(exam, part, ladder, blank)
    _gather(exam, parts, results)
    return results


def _measure(exam: Examination, flow: Flow, name: str, stage: str, xml: Path) -> _Part:
    """Run every episode untouched. The largest is looked into, unless another is far worse."""
    graph, setup = Graph.read(xml), exam.setup
    if graph.is_stateful and is_npu(setup.device):
        raise OvdebugError("On an NPU, only GenAI can run this model. Its results were compared with the CPU's.")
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
    properties = {
        k: v for k, v in setup.properties.items() if k.isupper() and k not in (*PIPELINE_PROPERTIES, "CACHE_DIR")
    }
    subject = Setup(found[0].probe_kind, str(xml.absolute()), setup.device, properties, setup.emulate, setup.release)
    doing = f"Running {name} on {setup.device}"
    outputs, run = exam.lab.compute(doing, run_untouched, subject, [one.passes for one in found], 0)
    errors = [one.gap(given).worst for one, given in zip(found, outputs, strict=True)]
    shown = largest(grouped)
    if max(errors) > max(_FAR_WORSE * errors[shown], allowance(run)):
        shown = errors.index(max(errors))
    return _Part(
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


def _fit_together(ours: Pass, theirs: Pass) -> bool:
    """Whether GenAI's inputs can stand beside the source's values. After a wrong stage, their sizes may differ."""
    pairs = ((ours.inputs, theirs.inputs), (ours.outputs, theirs.outputs))
    return all(a[name].size == e[name].size for a, e in pairs for name in a.keys() & e.keys())


def _climb(exam: Examination, part: _Part, ladder: Ladder, blank: Diagnosis) -> Diagnosis:
    episode = part.episodes[part.shown]
    reference = _reference(exam, part)
    weights = None
    if isinstance(reference, Export):
        example = PartExample.recorded(exam.lab, episode, str(reference.xml.absolute()))
    else:
        recorded = exam.recorded[part.name]
        example = PartExample(episode.passes, episode.expected, episode.stepwise, Trace(recorded.folder))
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
    return ladder.climb(check, blank)


def _reference(exam: Examination, part: _Part) -> Reference:
    if isinstance(exam.reference, Source) and part.is_paired:
        return exam.reference
    theirs = {part_name(xml): xml for xml in exam.reference.irs} if isinstance(exam.reference, Export) else {}
    if part.name not in theirs:
        exam.unchecked.append(f"{part.name} has no partner in the reference, so it was compared with itself in f32.")
    return find_export(theirs.get(part.name, Path(part.subject.model)))


def _gather(exam: Examination, parts: list[_Part], results: dict[str, Diagnosis]) -> None:
    """Name the model in all that was found. Where several have rounded weights, that is one finding."""
    is_alone, rounded = len(exam.export.irs) == 1, list[tuple[float, Finding]]()
    for part in parts:
        result, where = results[part.name], "" if is_alone else f"{part.name}: "
        for finding in (_placed(one, part, is_alone) for one in result.findings):
            if finding.cause == "weight-compression":
                rounded.append((result.distance or 0, finding))
            else:
                exam.findings.append(finding)
        exam.notes += [where + note for note in result.notes if note != SELF_REFERENCE and not _is_routine(note)]
        exam.unchecked += [where + line for line in result.unchecked]
        exam.gaps += [where + line for line in result.gaps]
    if rounded:
        worst = max(rounded, key=lambda one: one[0])[1]
        others = [
            f"The same in {one.model}: {one.evidence[0].partition(': ')[2]}" for _, one in rounded if one is not worst
        ]
        exam.findings.append(replace(worst, evidence=(*worst.evidence, *others)))
    for stage in dict.fromkeys(part.stage for part in parts):
        own = [part for part in parts if part.stage == stage]
        ranks = [one.rank for part in own for one in results[part.name].findings]
        is_wrong = any(rank < Rank.RISK or rank == Rank.UNEXPLAINED for rank in ranks)
        gaps = [part.episodes[part.shown].gap(part.outputs[part.shown]) for part in own]
        detail = str(max(gaps, key=lambda gap: gap.worst))
        if is_wrong or Rank.COMPRESSION in ranks:
            exam.verdicts[stage] = StageResult(stage, "wrong" if is_wrong else "rounded", detail)
        elif not any(results[part.name].gaps for part in own):
            exam.verdicts[stage] = StageResult(stage, "right", detail)


def _is_routine(note: str) -> bool:
    """Each stage's figure says that its outputs agree."""
    return note.endswith((AGREES_WITH_PROBE, NOTHING_CUT))


def _placed(finding: Finding, part: _Part, is_alone: bool) -> Finding:
    evidence = list(finding.evidence)
    if len(part.episodes) > 1:
        evidence.append(f"This is run {part.shown} of the {len(part.episodes)} that {part.name} makes, counted from 0.")
    if part.borrowed and part.is_paired and finding.origin == "export" and finding.cause != "weight-compression":
        evidence.append(f"Its inputs {listing(part.borrowed)} are GenAI's: the source has no such values to compare.")
    summary = finding.summary if is_alone else f"in {part.name}, {finding.summary}"
    return replace(finding, summary=summary, evidence=tuple(evidence), stage=part.stage, model=part.name)
