"""Is GenAI's own code right? Each model is made to give what the reference's gave, so only that code can differ."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.checks.coverage import Coverage, Missed
from ovdebug.checks.precision import AGREEMENT, CLEARLY_MORE
from ovdebug.diagnosis.code import template_file
from ovdebug.diagnosis.code.examination import Examination
from ovdebug.diagnosis.findings import Cause, Finding, Origin, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.diagnosis.result import StageResult
from ovdebug.experiments.data import Call, Setup
from ovdebug.files import write_text
from ovdebug.kinds.kind import PipelineStep
from ovdebug.kinds.staged.data import PICTURE, Flow, Suspect
from ovdebug.models.exports import read_json
from ovdebug.runners.pipelines.ends import numbered
from ovdebug.text import first_difference, listing

_SHOWN_IDS = 6
# Where a finding's `fix` has a setting, by where the setting is.
_FIX_KEYS = {"file": "settings", "property": "properties", "argument": "generation"}


@dataclass(frozen=True)
class WrongSetting:
    """How `what` a step makes, and the user's `result`, differ from the reference's: before the change, and after.

    For the result, `every` setting that differs was changed.
    """

    suspect: Suspect
    what: str
    step: tuple[str, str]
    result: tuple[str, str]
    every: list[str]


@dataclass(frozen=True)
class OtherPictureSize:
    """Sizes are widths and heights. `step` is the difference with GenAI's scaling, and without."""

    given: list[tuple[int, int]]
    wanted: list[tuple[int, int]]
    step: tuple[str, str]


@dataclass(frozen=True)
class WrongCode:
    """`lacking` is what the original model does and GenAI cannot."""

    what: str
    difference: str
    lacking: list[str]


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
    fixed, after = _measure(exam, suspects)
    if fixed.outcome.error:
        exam.notes.append(f"GenAI does not run with the reference's {_names(suspects)}.")
        fixed, after = flow, before
        suspects = []
    controls = _ask_of_settings(exam, suspects, before, after)
    if resized := _ask_of_sizes(exam, suspects, after):
        fixed, after = resized
    if not exam.findings and (narrower := _leeway_without_detail(exam, suspects, after)) is not None:
        exam.leeway[PICTURE] = narrower
    blamed = {one.stage for one in exam.findings}
    if wrong := next((name for name in after if name not in blamed and _is_off(exam, name, after)), None):
        _ask_of_the_rest(exam, wrong, after[wrong])
    _give_verdicts(exam, before, after, controls)
    return flow, fixed


def _ask_of_settings(exam: Examination, suspects: list[Suspect], before: Readings, after: Readings) -> Readings:
    """Blame each setting that a stage needs right. Return those stages' readings with only that setting wrong."""
    controls = Readings()
    guilty: dict[str, Suspect] = {}
    harmless = []
    for suspect in suspects:
        others = [one for one in suspects if one is not suspect]
        without = _measure(exam, others)[1] if _improved(before, after) else after
        if stage := _improved(without, after):
            control = without if others else _measure(exam, [], attempt=1)[1]
            exam.findings.append(_finding(exam, suspect, suspects, stage, before=before, after=after, control=control))
            controls[stage] = control[stage]
            guilty[suspect.setting] = suspect
        elif suspect.where != "file" or suspect.ours is not None:
            harmless.append(suspect)
    for suspect in harmless:
        if (same := guilty.get(suspect.setting)) and same.file:
            exam.notes.append(f"{both_values(suspect)} GenAI follows {same.file} here, but keep the two alike.")
        else:
            exam.notes.append(f"{both_values(suspect)} That makes no difference to this input, but may to others.")
    return controls


def _give_verdicts(exam: Examination, before: Readings, after: Readings, controls: Readings) -> None:
    """A stage that is blamed is shown as it is, or else, where an earlier fault hides it, as in its control."""
    blamed = {one.stage for one in exam.findings}
    shown = after | controls | {name: reading for name, reading in before.items() if name in blamed}
    for name, reading in shown.items():
        if name in blamed:
            exam.verdicts[name] = StageResult(name, "wrong", reading.said)
        elif exam.is_self or name in exam.expected.borrowed:
            why = "pass --reference with the original model" if exam.is_self else "the reference takes it from GenAI"
            exam.verdicts[name] = StageResult(name, "not checked", why)
        elif not _is_off(exam, name, after):
            exam.verdicts[name] = StageResult(name, "right", reading.said)


def with_settings(path: Path, section: str | None, settings: dict[str, Any]) -> None:
    """Replace a copy's file, which may be a link to the original, by one with these settings."""
    whole = read_json(path)
    (whole[section] if section else whole).update(settings)
    write_text(path, json.dumps(whole, indent=2))


def _changed(exam: Examination, setup: Setup, suspects: Sequence[Suspect]) -> tuple[Setup, Call]:
    """Return the setup and the request with the reference's values for these settings."""
    if in_files := [one for one in suspects if one.file]:
        if (key := repr(in_files)) not in exam.copies:
            exam.copies[key] = copy = exam.lab.folder_copy(exam.export.folder)
            for one in in_files:
                with_settings(copy / str(one.file), one.section, {one.setting: one.theirs})
        setup = replace(setup, model=str(exam.copies[key]))
    properties = {one.setting: one.theirs for one in suspects if one.where == "property"}
    arguments = {one.setting: one.theirs for one in suspects if one.where == "argument"}
    return setup.changed(**properties), exam.request.changed(**arguments)


def _measure(exam: Examination, suspects: Sequence[Suspect], attempt: int = 0) -> tuple[Flow, Readings]:
    doing = f"Trying the reference's {_names(suspects)}" if suspects else "Checking GenAI's code"
    flow = exam.follow(doing, *_changed(exam, exam.plain, suspects), exam.expected.flow.passes, attempt)
    return flow, _readings(exam, flow)


def _readings(exam: Examination, flow: Flow) -> Readings:
    """Go through the passes in time, as far as both sides do the same work."""
    kind, theirs = exam.kind, numbered(exam.expected.flow.passes)
    found = Readings()
    # The latest model whose outputs are GenAI's own, since the reference has none to put in their place.
    unpaired = None
    for (model, number), ours in numbered(flow.passes).items():
        partner = theirs.get((model, number))
        if partner is None and (model, 0) in theirs:
            break
        wanted = partner.inputs if partner else {}
        for name, values in ours.inputs.items():
            if name not in wanted or (stage := kind.stage_of(model, name, number)) is None:
                continue
            if _has_nan(wanted[name]):
                return found
            where = f"{name} of {model}, in its pass {number}" if number else f"{name} of {model}"
            distance, how = apart(values, wanted[name])
            if stage not in found or distance > found[stage].distance:
                doubt = unpaired if values.dtype.kind == "f" else None
                found[stage] = _Reading(distance, f"{where}: {how}", doubt)
            if distance == math.inf:
                return found
        if not (partner and partner.outputs):
            unpaired = model
    if _has_nan(exam.expected.flow.outcome.values):
        return found
    last = kind.steps[-1].name
    distance = kind.distance(flow.outcome, exam.expected.flow.outcome)
    if last not in found or distance >= found[last].distance:
        said = kind.against(flow.outcome, exam.expected.flow.outcome)
        # The user's own reply may differ all the same, by an earlier stage.
        found[last] = _Reading(distance, said if distance else "from the reference's model outputs, the same result")
    return found


def _has_nan(values: np.ndarray | None) -> bool:
    """A reference that has NaN itself is no measure of GenAI's code."""
    return values is not None and values.dtype.kind == "f" and bool(np.isnan(values).any())


def apart(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, str]:
    """Ids are the same or not. So are shapes, but for axes of one."""
    if ours.dtype.kind != "f" and theirs.dtype.kind != "f":
        our_ids, their_ids = ours.reshape(-1).tolist(), theirs.reshape(-1).tolist()
        if (at := first_difference(our_ids, their_ids)) is not None:
            shown = f"{our_ids[at : at + _SHOWN_IDS]} against {their_ids[at : at + _SHOWN_IDS]}"
            return math.inf, f"{ours.size} values against {theirs.size}, and from index {at} on {shown}"
    if ours.squeeze().shape != theirs.squeeze().shape:
        return math.inf, f"the shape {list(ours.shape)} against {list(theirs.shape)}"
    # A mask has infinities.
    compared = ~(np.isinf(theirs) & (ours.reshape(theirs.shape) == theirs))
    ours, theirs = ours.reshape(theirs.shape)[compared], theirs[compared]
    error = np.linalg.norm(ours.astype(np.float64) - theirs)
    distance = float(np.nan_to_num(error / (np.linalg.norm(theirs.astype(np.float64)) or 1), nan=math.inf))
    return distance, f"off by {distance:.2g} (relative L2)" if distance else "the same"


def _distance(stage: str, readings: Readings) -> float:
    return readings[stage].distance if stage in readings else math.inf


def _is_off(exam: Examination, stage: str, readings: Readings) -> bool:
    """A stage that was not reached is not known to be right."""
    return stage not in readings or readings[stage].distance > exam.limit(stage)


def _improved(before: Readings, after: Readings) -> str | None:
    """Return the first stage that has come clearly nearer to the reference."""
    for name, reading in before.items():
        if name in after and reading.distance > CLEARLY_MORE * after[name].distance + AGREEMENT:
            return name
    return None


def _stage(exam: Examination, name: str) -> tuple[PipelineStep, Cause]:
    stages = exam.kind.steps
    place = [one.name for one in stages].index(name)
    return stages[place], "preprocessing" if any(one.models for one in stages[place:]) else "postprocessing"


def _names(suspects: Sequence[Suspect]) -> str:
    return listing([*dict.fromkeys(one.setting for one in suspects)])


def both_values(suspect: Suspect) -> str:
    ours = "is not set" if suspect.ours is None else f"is {suspect.ours!r:.120}"
    where = f" in the export's {suspect.file}" if suspect.file else ""
    return (
        f"{suspect.setting} {ours}{where}, and the reference's {suspect.their_file} calls for {suspect.theirs!r:.120}."
    )


def _finding(
    exam: Examination,
    suspect: Suspect,
    every: list[Suspect],
    name: str,
    *,
    before: Readings,
    after: Readings,
    control: Readings,
) -> Finding:
    """`before` is the pipeline as it is, `after` has every setting changed, and `control` all but this one."""
    stage, cause = _stage(exam, name)
    setting, wanted = suspect.setting, exam.expected.flow.outcome
    own = exam.outcome("Running your pipeline", *_changed(exam, exam.setup, []))
    changed = exam.outcome("Running your pipeline", *_changed(exam, exam.setup, every))
    result = exam.kind.against(own, wanted), exam.kind.against(changed, wanted)
    facts = WrongSetting(
        suspect, stage.what, (control[name].said, after[name].said), result, [x.setting for x in every]
    )
    # A fault may be smaller than the stage's leeway, so the change can narrow the limit. It never widens it.
    limit = min(exam.limit(name), CLEARLY_MORE * after[name].distance + AGREEMENT)
    others = "changing the other settings instead" if len(every) > 1 else AGAIN
    proof = test(partial(_distance, name), before, (f"changing {setting}", after), (others, control), limit)
    # A script's own template is never a suspect.
    also = (template_file.of_export(exam.export, exam.reference, suspect.theirs),) if setting == "chat_template" else ()
    origin: Origin = "export" if suspect.file or also else "application"
    if suspect.where == "property" and setting not in exam.setup.properties:
        origin = "genai"
    in_file = {"file": suspect.file, "section": suspect.section} if suspect.file else {}
    return Finding(
        cause,
        facts,
        also=also,
        proof=proof,
        setting=setting,
        origin=origin,
        stage=name,
        file=suspect.file or suspect.their_file,
        fix={_FIX_KEYS[suspect.where]: {setting: suspect.theirs}, **in_file},
        rank=Rank.INPUT if cause == "preprocessing" else Rank.GENERATION,
    )


def _leeway_without_detail(exam: Examination, suspects: list[Suspect], readings: Readings) -> float | None:
    """Return the leeway of a smooth picture, if GenAI exceeds it on that picture too.

    Fine detail allows two resizers so much that a fault could hide.
    """
    if (pictures := exam.expected.pictures) is None or not pictures.smooth:
        return None
    limit = AGREEMENT + pictures.smooth_limit
    if _is_off(exam, PICTURE, readings) or readings[PICTURE].distance <= limit:
        return None
    setup, request = _changed(exam, exam.plain, suspects)
    asked = request.changed(prompt="?", images=pictures.smooth, max_new_tokens=1)
    pixels = [
        values
        for one in exam.follow("Trying a picture without detail", setup, asked).passes
        for name, values in one.inputs.items()
        if exam.kind.stage_of(one.model, name, 0) == PICTURE
    ]
    pairs = zip(pixels, pictures.smooth_pixels, strict=False)
    return pictures.smooth_limit if any(apart(ours, theirs)[0] > limit for ours, theirs in pairs) else None


def _ask_of_sizes(exam: Examination, suspects: list[Suspect], before: Readings) -> tuple[Flow, Readings] | None:
    """Return the flow with pictures that need no scaling, if that cures their stage."""
    resized = exam.expected.pictures.resized if exam.expected.pictures else []
    if not resized or PICTURE not in before or before[PICTURE].distance < math.inf:
        return None
    setup, request = _changed(exam, exam.plain, suspects)
    doing = "Trying pictures of the reference's size"
    flow = exam.follow(doing, setup, request.changed(images=resized), exam.expected.flow.passes)
    after = _readings(exam, flow)
    if _is_off(exam, PICTURE, after):
        return None
    _, control = _measure(exam, suspects, attempt=1)
    proof = test(
        partial(_distance, PICTURE), before, ("scaling it first", after), (AGAIN, control), exam.limit(PICTURE)
    )
    given, wanted = ([(one.shape[1], one.shape[0]) for one in side] for side in (request.arguments["images"], resized))
    facts = OtherPictureSize(given, wanted, (before[PICTURE].said, after[PICTURE].said))
    finding = Finding("preprocessing", facts, proof=proof, setting="picture size", origin="genai", stage=PICTURE)
    exam.findings.append(replace(finding, rank=Rank.INPUT))
    return flow, after


def _ask_of_the_rest(exam: Examination, name: str, reading: _Reading) -> None:
    stage, cause = _stage(exam, name)
    if reading.doubtful:
        exam.coverage.append(Coverage.of(name, Missed.UNPAIRED_INPUT, difference=reading.said, model=reading.doubtful))
        return
    is_lacking = name == (PICTURE if exam.expected.pictures else exam.kind.steps[-1].name)
    facts = WrongCode(stage.what, reading.said, exam.expected.lacking if is_lacking else [])
    rank = Rank.INPUT if cause == "preprocessing" else Rank.GENERATION
    origin: Origin | None = None if name in ("tokens", "prompt") else "genai"  # The export's tokenizer has a part.
    exam.findings.append(Finding(cause, facts, origin=origin, stage=name, rank=rank))
