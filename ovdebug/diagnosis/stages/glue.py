"""Is GenAI's own code right? Each model is made to give what the reference's gave, so only that code can differ."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.checks.precision import AGREEMENT, CLEARLY_MORE
from ovdebug.diagnosis.findings import Cause, Finding, Origin, Rank, StageResult
from ovdebug.diagnosis.proof import Proof
from ovdebug.diagnosis.stages.examination import Examination
from ovdebug.experiments.data import Call, Setup
from ovdebug.files import write_text
from ovdebug.kinds.staged.data import PICTURE, Flow, Suspect
from ovdebug.kinds.staged.kind import Stage
from ovdebug.models.exports import read_json
from ovdebug.runners.pipelines.ends import numbered
from ovdebug.text import first_difference, listing

_SHOWN_IDS = 6


@dataclass(frozen=True)
class _Reading:
    """How far a stage's result is from the reference's. It is `doubtful` if it has passed through an unpaired model."""

    distance: float
    said: str
    doubtful: str | None = None


Readings = dict[str, _Reading]


def check(exam: Examination) -> tuple[Flow, Flow]:
    """Add findings and verdicts. Return GenAI's flow as it is, and with each setting that was at fault put right."""
    flow, before = _measure(exam, [])
    suspects = exam.kind.suspects(exam.export, exam.setup, exam.request, exam.expected.files)
    mended, after = _measure(exam, suspects)
    if mended.outcome.error:
        exam.unchecked.append(f"GenAI does not run with the reference's {_names(suspects)}.")
        mended, after, suspects = flow, before, []
    shown = Readings()
    for suspect in suspects:
        others = [one for one in suspects if one is not suspect]
        without = _measure(exam, others)[1] if _improved(before, after) else after
        if stage := _improved(without, after):
            control = without if others else _measure(exam, [], attempt=1)[1]
            exam.findings.append(_finding(exam, suspect, suspects, stage, (before, after, control)))
            shown[stage] = control[stage]
        elif suspect.where != "file" or suspect.ours is not None:
            exam.notes.append(f"{_both_values(suspect)} That makes no difference to this input.")
    if exam.expected.resized and (resized := _ask_of_sizes(exam, suspects, after)):
        mended, after = resized
    if not exam.findings:
        _look_past_detail(exam, suspects, after)
    blamed = {one.stage for one in exam.findings}
    if wrong := next((name for name in after if name not in blamed and _is_off(exam, name, after)), None):
        _ask_of_the_rest(exam, wrong, after[wrong])
    blamed = {one.stage for one in exam.findings}
    for name, reading in (after | shown | {name: before[name] for name in before if name in blamed}).items():
        if name in blamed:
            exam.verdicts[name] = StageResult(name, "wrong", reading.said)
        elif exam.is_self or name in exam.expected.borrowed:
            exam.verdicts[name] = StageResult(name, "not checked", "its only reference is GenAI itself")
        elif not _is_off(exam, name, after):
            exam.verdicts[name] = StageResult(name, "right", reading.said)
    return flow, mended


def with_settings(path: Path, section: str | None, settings: dict[str, Any]) -> None:
    """Replace a twin's file, which may be a link to the original, by one with these settings."""
    whole = read_json(path)
    (whole[section] if section else whole).update(settings)
    write_text(path, json.dumps(whole, indent=2))


def _changed(exam: Examination, setup: Setup, suspects: Sequence[Suspect]) -> tuple[Setup, Call]:
    """Return the setup and the request with the reference's values for these settings."""
    if in_files := [one for one in suspects if one.file]:
        if (key := repr(in_files)) not in exam.twins:
            exam.twins[key] = twin = exam.lab.twin_folder(exam.export.folder)
            for one in in_files:
                with_settings(twin / str(one.file), one.section, {one.setting: one.theirs})
        setup = replace(setup, model=str(exam.twins[key]))
    properties, arguments = ({x.setting: x.theirs for x in suspects if x.where == y} for y in ("property", "argument"))
    return setup.changed(**properties), exam.request.changed(**arguments)


def _measure(exam: Examination, suspects: Sequence[Suspect], attempt: int = 0) -> tuple[Flow, Readings]:
    doing = f"Trying the reference's {_names(suspects)}" if suspects else "Checking GenAI's code"
    flow = exam.follow(doing, *_changed(exam, exam.plain, suspects), exam.expected.flow.passes, attempt)
    return flow, _readings(exam, flow)


def _readings(exam: Examination, flow: Flow) -> Readings:
    """Go through the passes in time, as far as both sides do the same work."""
    kind, theirs, found, unpaired = exam.kind, numbered(exam.expected.flow.passes), Readings(), None
    for (model, number), ours in numbered(flow.passes).items():
        if (partner := theirs.get((model, number))) is None and (model, 0) in theirs:
            break
        for name in (name for name in ours.inputs if partner and name in partner.inputs):
            assert partner is not None
            if (stage := kind.stage_of(model, name, number)) is None:
                continue
            where = f"{name} of {model}" + f", in its pass {number}" * bool(number)
            distance, how = apart(ours.inputs[name], partner.inputs[name])
            if stage not in found or distance > found[stage].distance:
                doubt = unpaired if ours.inputs[name].dtype.kind == "f" else None
                found[stage] = _Reading(distance, f"{where}: {how}", doubt)
            if distance == math.inf:
                return found
        unpaired = unpaired if partner and partner.outputs else model
    last, sides = kind.stages[-1].name, (flow.outcome, exam.expected.flow.outcome)
    if last not in found or kind.distance(*sides) >= found[last].distance:
        found[last] = _Reading(kind.distance(*sides), kind.against(*sides))
    return found


def apart(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, str]:
    """Ids are the same or not. So are shapes, but for axes of one."""
    is_whole = ours.dtype.kind != "f" and theirs.dtype.kind != "f"
    if is_whole and (at := first_difference(*(side.reshape(-1).tolist() for side in (ours, theirs)))) is not None:
        a, e = (side.reshape(-1)[at : at + _SHOWN_IDS].tolist() for side in (ours, theirs))
        return math.inf, f"{ours.size} values against {theirs.size}, and from index {at} on {a} against {e}"
    if ours.squeeze().shape != theirs.squeeze().shape:
        return math.inf, f"the shape {list(ours.shape)} against {list(theirs.shape)}"
    error = np.linalg.norm(ours.reshape(-1).astype(np.float64) - theirs.reshape(-1))
    distance = float(np.nan_to_num(error / (np.linalg.norm(theirs.astype(np.float64)) or 1), nan=math.inf))
    return distance, f"off by {distance:.2g} (relative L2)" if distance else "the same"


def _is_off(exam: Examination, stage: str, readings: Readings) -> bool:
    """A stage that was not reached is not known to be right."""
    return stage not in readings or readings[stage].distance > AGREEMENT + exam.expected.limits.get(stage, 0)


def _improved(before: Readings, after: Readings) -> str | None:
    """Return the first stage that has come clearly nearer to the reference."""
    both = (name for name in before if name in after)
    return next((x for x in both if before[x].distance > CLEARLY_MORE * after[x].distance + AGREEMENT), None)


def _stage(exam: Examination, name: str) -> tuple[Stage, Cause]:
    stages = exam.kind.stages
    place = [one.name for one in stages].index(name)
    return stages[place], "preprocessing" if any(one.models for one in stages[place:]) else "postprocessing"


def _names(suspects: Sequence[Suspect]) -> str:
    return listing([*dict.fromkeys(one.setting for one in suspects)])


def _both_values(suspect: Suspect) -> str:
    ours = "is not set" if suspect.ours is None else f"is {suspect.ours!r:.120}"
    where = f" in the export's {suspect.file}" if suspect.file else ""
    return f"{suspect.setting} {ours}{where}, and the reference's {suspect.source} calls for {suspect.theirs!r:.120}."


def _finding(
    exam: Examination, suspect: Suspect, every: list[Suspect], name: str, runs: tuple[Readings, Readings, Readings]
) -> Finding:
    """`runs` are the pipeline as it is, with every setting changed, and with all but this one."""
    (stage, cause), (_, after, control), setting = _stage(exam, name), runs, suspect.setting
    wanted = exam.expected.flow.outcome
    own, changed = (exam.outcome("Running your pipeline", *_changed(exam, exam.setup, some)) for some in ([], every))
    those = "that value" if len(every) == 1 else f"the reference's {_names(every)}"
    evidence = (
        _both_values(suspect),
        f"As it is, {stage.what}: {control[name].said}. With that value: {after[name].said}.",
        f"Your result against the reference's: {exam.kind.against(own, wanted)}. With {those}: "
        f"{exam.kind.against(changed, wanted)}.",
    )
    healthy = min(AGREEMENT + exam.expected.limits.get(name, 0), CLEARLY_MORE * after[name].distance + AGREEMENT)
    sizes = (run[name].distance if name in run else math.inf for run in runs)
    other = "changing the other settings instead" if len(every) > 1 else "running it again"
    origin: Origin = "export" if suspect.file else "application"
    if suspect.where == "property" and setting not in exam.setup.properties:
        origin, advice = "genai", f"GenAI does not read {suspect.source}. Pass {setting}={suspect.theirs!r}."
    elif suspect.file:
        advice = f"Put the reference's {setting} into {suspect.file}. --fix DIR writes a copy of the model with it."
    else:
        advice = f"Pass {setting}={suspect.theirs!r:.120}."
    place = {"file": "settings", "property": "properties", "argument": "generation"}[suspect.where]
    in_file = {"file": suspect.file, "section": suspect.section} if suspect.file else {}
    is_brief = len(values := f"is {suspect.ours!r}, not {suspect.theirs!r}") < 60
    return Finding(
        cause,
        f"{setting} {values if is_brief else 'is wrong'}, which changes {stage.what}",
        evidence,
        advice,
        proof=Proof(f"changing {setting}", other, *sizes, healthy),  # type: ignore[call-arg]
        setting=setting,
        origin=origin,
        stage=name,
        file=suspect.file or suspect.source,
        fix={place: {setting: suspect.theirs}, **in_file},
        rank=Rank.INPUT if cause == "preprocessing" else Rank.GENERATION,
    )


def _look_past_detail(exam: Examination, suspects: list[Suspect], readings: Readings) -> None:
    """Fine detail allows two resizers so much that a fault could hide. If a smooth picture is off too, it does not."""
    if (smooth := exam.expected.smooth) is None or not smooth.images:
        return
    name, (setup, request) = PICTURE, _changed(exam, exam.plain, suspects)
    if _is_off(exam, name, readings) or readings[name].distance <= AGREEMENT + smooth.limit:
        return
    asked = request.changed(prompt="?", images=smooth.images, max_new_tokens=1)
    passes = exam.follow("Trying a picture without detail", setup, asked).passes
    seen = (x for one in passes for key, x in one.inputs.items() if exam.kind.stage_of(one.model, key, 0) == name)
    if any(apart(a, e)[0] > AGREEMENT + smooth.limit for a, e in zip(seen, smooth.pixels, strict=False)):
        exam.expected.limits[name] = smooth.limit


def _ask_of_sizes(exam: Examination, suspects: list[Suspect], before: Readings) -> tuple[Flow, Readings] | None:
    """Return the flow with pictures that need no scaling, if that cures their stage."""
    name, (setup, request), resized = PICTURE, _changed(exam, exam.plain, suspects), exam.expected.resized
    if name not in before or before[name].distance < math.inf:
        return None
    doing, passes = "Trying pictures of the reference's size", exam.expected.flow.passes
    flow = exam.follow(doing, setup, request.changed(images=resized), passes)
    if _is_off(exam, name, after := _readings(exam, flow)):
        return None
    sizes = (run[name].distance for run in (before, after, _measure(exam, suspects, attempt=1)[1]))
    proof = Proof("scaling it first", "running it again", *sizes, AGREEMENT + exam.expected.limits[name])  # type: ignore[call-arg]
    given, chosen = (listing([f"{x.shape[1]}x{x.shape[0]}" for x in y]) for y in (request.arguments["images"], resized))
    evidence = (
        f"The reference scales {given} pixels to {chosen}.",
        f"As it is: {before[name].said}. With that size given to GenAI: {after[name].said}.",
    )
    summary, advice = "GenAI scales a picture to another size", f"Scale to {chosen} yourself, and report it."
    where = {"setting": "picture size", "origin": "genai", "stage": name, "rank": Rank.INPUT}
    exam.findings.append(Finding("preprocessing", summary, evidence, advice, proof=proof, **where))  # type: ignore[arg-type]
    return flow, after


def _ask_of_the_rest(exam: Examination, name: str, reading: _Reading) -> None:
    stage, cause = _stage(exam, name)
    if reading.doubtful:
        exam.gaps.append(f"{reading.said}. That may come from {reading.doubtful}, which has no partner in the source.")
        return
    evidence = [f"With each model's outputs replaced by the reference's, {stage.what}: {reading.said}."]
    advice = "No setting explains it. Report it to openvino.genai with `ovdebug env`."
    if exam.expected.lacking and name == (PICTURE if exam.expected.smooth else exam.kind.stages[-1].name):
        evidence.append(f"The source's {listing(exam.expected.lacking)}.")
        advice = "GenAI cannot do that. Make up for it in your own code or in the settings, and report it."
    summary = f"GenAI differs from the reference in {stage.what}"
    rank = Rank.INPUT if cause == "preprocessing" else Rank.GENERATION
    origin: Origin | None = None if name in ("tokens", "prompt") else "genai"  # The export's tokenizer has a part.
    exam.findings.append(Finding(cause, summary, tuple(evidence), advice, origin=origin, stage=name, rank=rank))
