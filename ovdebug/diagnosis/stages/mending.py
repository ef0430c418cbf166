"""`--fix` for a folder of several models: each confirmed edit of an IR or of a settings file, in one copy."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from ovdebug.diagnosis.findings import Diagnosis, Finding, Mended
from ovdebug.diagnosis.job import Job
from ovdebug.diagnosis.mending import NONE, cost_of, is_among, is_uncured, noted, why_not
from ovdebug.diagnosis.stages.glue import with_settings
from ovdebug.diagnosis.stages.subjects import StagedSubject
from ovdebug.errors import OvdebugError
from ovdebug.experiments.lab import Lab
from ovdebug.files import new_folder
from ovdebug.graph.edits import Edit, write_edited
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Graph
from ovdebug.kinds.staged import jobs
from ovdebug.models.exports import find_export, part_name


def mend(lab: Lab, job: Job, result: Diagnosis, folder: Path) -> Diagnosis:
    """Return the diagnosis with the mended model, or with a note on why there is none."""
    cured = [one for one in result.findings if one.confirmed and {"edit", "settings"} & {*(one.fix or {})}]
    if not cured:
        return noted(result, f"{NONE}: {why_not(result)}")
    subject = next(one for one in job.staged if one.numbers is None or cured[0].call in one.numbers)
    original = Path(subject.setup.model)
    twin = lab.twin_folder(original)
    try:
        changes = _apply([one for one in cured if one.call in (subject.numbers or [None])], original, twin)
        after = job.again(str(original), twin)
    except OvdebugError as error:
        return noted(result, f"{NONE}: it could not be checked. {error}")
    said = "; ".join(line for lines in changes.values() for line in lines)
    stays = (one for one in after.findings if is_uncured(result, one) or is_among(one, cured))
    if left := next(stays, None):
        return noted(result, f"{NONE}: with {said}, another diagnosis still finds this. {left.cause}: {left.summary}.")
    slowdown, cost = _cost(lab, subject, twin)
    try:
        with new_folder(folder) as draft:
            others = partial(_own_folders, {draft.resolve(), folder.resolve()})
            shutil.copytree(original, draft, ignore=others, copy_function=shutil.copyfile, dirs_exist_ok=True)
            for name in changes:
                shutil.copyfile(twin / name, draft / name)
    except OvdebugError as error:
        return noted(result, f"{NONE}. {error}")
    checked = f"Untapped, in your pipeline on {after.device}, against the reference: {after.outcome}."
    evidence = checked, *(f"Not cured by it: {one.summary}." for one in after.findings), cost
    summary = f"{folder} is a copy of the model with {said}."
    return replace(result, mended=Mended(str(folder), cured[0].fix or {}, summary, evidence, slowdown))


def _own_folders(own: set[Path], folder: str, names: list[str]) -> list[str]:
    """The copy may lie inside the original."""
    return [name for name in names if Path(folder, name).resolve() in own]


def _apply(findings: list[Finding], original: Path, twin: Path) -> dict[Path, list[str]]:
    """Change the twin, and return what was done to each file. An IR gets its first edit."""
    irs = {part_name(xml): xml.relative_to(original) for xml in find_export(original).irs}
    changes: dict[Path, list[str]] = {}
    for finding in findings:
        fix = finding.fix or {}
        if "settings" in fix:
            with_settings(twin / fix["file"], fix["section"], fix["settings"])
            values = (f"{key}={json.dumps(value):.80} in {fix['file']}" for key, value in fix["settings"].items())
            changes.setdefault(Path(fix["file"]), []).extend(values)
        elif (name := irs[finding.model or ""]) not in changes:
            write_edited(Parts(Graph.read(original / name)), edit := Edit.of(fix), twin / name)
            changes[name] = [f"{edit}, in {finding.model}"]
    return changes


def _cost(lab: Lab, subject: StagedSubject, twin: Path) -> tuple[float | None, str]:
    setups = subject.setup, replace(subject.setup, model=str(twin))
    try:
        before, after = (lab.compute("Timing it", jobs.time_calls, setup, list(subject.calls)) for setup in setups)
    except OvdebugError as error:
        return None, f"Its cost in speed is not known. {error}"
    return cost_of(before, after, "your calls" + ", whose replies may differ in length" * bool(subject.kind.decoder))
