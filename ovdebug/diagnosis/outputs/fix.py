"""`--fix`: a copy of the model with each confirmed edit, written once all that was asked of the model goes well.

An edit changes the XML alone, and not what the model means. It goes to the blocks that were seen to be wrong, or else
to the same ops of every block. A finding's `fix` names it as `edit`, with its `ops`:

- `output` makes the ops' values further outputs, and `copy` passes them through `Maximum(x, x)`. No plugin fuses across
  either, so they are tried for ops that are wrong together.
- `f32` marks ops as `precise`. For an overflow, those are all that make or read a value over half of f16's range. Norms
  in `apart` are kept from being fused, since a fused one takes f16.
- `scale` makes its `factor` the model's ACTIVATIONS_SCALE_FACTOR.

Before anything is written, the copy gets a whole diagnosis: your prompts or calls run untapped in your pipeline,
against the same reference. If that finds a fault of the plugin, there is no copy, and a note says why. Both models are
then timed in turns, twice each, and the best runs compared. A difference within the spread of either's runs is called
noise. The exit status stays 1, since the original has a fault.

The folder gets copies of the export's files, not links, and appears whole or not at all. The original is only read.

- A copy is right for the inputs, the device and the release that were tried. For an overflow, give several prompts.
- No edit fixes one op that is wrong in f32 too, a faulty weight, or a fault of GenAI.
- Two faults that need different edits get no copy.
- `--emulate` has no kernels, and an NPU's language model is not taken apart. Neither gets an edit.
"""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ovdebug.checks.precision import PRECISION
from ovdebug.diagnosis.code.processing import with_settings
from ovdebug.diagnosis.diagnoser import Diagnoser
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.outputs.timing import time_in_turns
from ovdebug.diagnosis.result import Diagnosis, FixedModel
from ovdebug.diagnosis.steps.steps import Steps
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import IR
from ovdebug.files import new_folder
from ovdebug.graph.edits import Edit, write_edited
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Graph
from ovdebug.models.exports import Export, part_name
from ovdebug.models.pipelines import STAGED
from ovdebug.text import counted

_NONE = "No fixed model was written"


def write_fixed(diagnoser: Diagnoser, result: Diagnosis, folder: Path) -> Diagnosis:
    """Return the diagnosis with the fixed model, or with a note on why there is none."""
    cured = [one for one in result.findings if one.confirmed and {"edit", "settings"} & {*(one.fix or ())}]
    if not cured:
        return _noted(result, f"{_NONE}: {_why_not(result)}")
    steps = next(one for one in diagnoser.opened if cured[0].call in (None, *one.subject.numbers))
    subjects = [one.subject for one in diagnoser.opened if one.subject.setup.model == steps.subject.setup.model]
    cured = [one for one in cured if one.call is None or any(one.call in subject.numbers for subject in subjects)]
    export, setup = steps.judge.export, steps.subject.setup
    copy = diagnoser.lab.folder_copy(export.folder, export.xml.stem if setup.kind == IR else None)
    original, model = (place if setup.kind in STAGED else place / export.xml.name for place in (export.folder, copy))
    again = Diagnoser(diagnoser.lab, steps.reference, diagnoser.limit, diagnoser.portable, thorough=diagnoser.thorough)
    changes = "the edit"
    try:
        edited = _apply(cured, export, copy)
        changes = "; ".join(line for lines in edited.values() for line in lines)
        again.diagnose([replace(subject.with_model(model), sweep=()) for subject in subjects])
    except OvdebugError as error:
        return _noted(result, f"{_NONE}: with {changes}, it could not be checked. {error}")
    after = again.result()
    if left := next((one for one in after.findings if _is_uncured(one, result, cured)), None):
        return _noted(
            result, f"{_NONE}: with {changes}, another diagnosis still finds this. {left.cause}: {left.summary}."
        )
    slowdown, cost = time_in_turns(partial(_time, steps), str(original.absolute()), str(model))
    try:
        _write(export, copy, [*edited], folder, setup.kind == IR)
    except OvdebugError as error:
        return _noted(result, f"{_NONE}. {error}")
    evidence = [_how_it_went(after), *(f"Not cured by it: {one.summary}." for one in after.findings), *after.gaps, cost]
    if any(one.fix and one.fix.get("edit") and Edit.of(one.fix).kind == "output" for one in cured):
        evidence.append("The model's own outputs come first, and the extra ones can be ignored.")
    summary = f"{folder / export.xml.name if setup.kind == IR else folder} is a copy of the model with {changes}."
    return replace(result, mended=FixedModel(str(folder), cured[0].fix or {}, summary, tuple(evidence), slowdown))


def _apply(findings: list[Finding], export: Export, copy: Path) -> dict[Path, list[str]]:
    """Change the copy, and return what was done to each file. An IR gets its first edit."""
    irs = {part_name(xml): xml for xml in export.irs}
    changes: dict[Path, list[str]] = {}
    for finding in findings:
        fix = finding.fix or {}
        if "settings" in fix:
            with_settings(copy / fix["file"], fix["section"], fix["settings"])
            values = (f"{key}={json.dumps(value):.80} in {fix['file']}" for key, value in fix["settings"].items())
            changes.setdefault(Path(fix["file"]), []).extend(values)
        elif (name := (xml := irs.get(finding.model or "", export.irs[0])).relative_to(export.folder)) not in changes:
            write_edited(Parts(Graph.read(xml)), edit := Edit.of(fix), copy / name)
            changes[name] = [f"{edit}, in {finding.model}" if finding.model else str(edit)]
    return changes


def _time(steps: Steps[Any], model: str, attempt: int) -> list[float]:
    return list(steps.judge.time(replace(steps.subject.setup, model=model), steps.subject.workload, attempt))


def _write(export: Export, copy: Path, edited: list[Path], folder: Path, is_plain: bool) -> None:
    """Files are copied, not linked, so that nothing done to the result can reach the original."""
    with new_folder(folder) as draft:
        # The result may lie inside the original. A model of one IR has no folders of its own.
        own = {draft.resolve(), folder.resolve()}

        def is_left_out(path: Path) -> bool:
            is_stranger = path.name != export.xml.with_suffix(".bin").name if is_plain else False
            return is_stranger or path.resolve() in own or (path.is_dir() and len(export.irs) == 1)

        def left_out(parent: str, names: list[str]) -> list[str]:
            return [name for name in names if is_left_out(Path(parent, name))]

        shutil.copytree(export.folder, draft, ignore=left_out, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for name in edited:
            shutil.copyfile(copy / name, draft / name)


def _how_it_went(after: Diagnosis) -> str:
    where = f"With the copy in your pipeline on {after.device}"
    if after.stages:
        return f"{where}, against the reference: {after.outcome}."
    if after.expected is None or after.mean_kl is None:
        return f"On {after.device}, the copy's outputs are within {after.distance or 0:.1g} of the reference's."
    step = after.first_divergent_step
    gives = counted(len(after.expected.tokens), "token") if step is None else f"tokens up to step {step}"
    return f"{where}, it gives the reference's {gives}; mean KL {after.mean_kl:.2g}."


def _noted(result: Diagnosis, note: str) -> Diagnosis:
    return replace(result, remarks=(*result.remarks, note))


def _why_not(result: Diagnosis) -> str:
    if result.verdict != "faulty":
        return "no fault was found."
    if "emulate" in result.properties:
        return "only the device itself can show that an edit cures it. Run this there, without --emulate."
    known = (one.fix["properties"] for one in result.findings if one.confirmed and one.fix and "properties" in one.fix)
    passing = ", ".join(f"{key}={value}" for key, value in next(known, {}).items())
    instead = f" Pass {passing} instead." if passing else ""
    return f"no edit of the model was shown to cure the fault.{instead}"


def _is_uncured(finding: Finding, before: Diagnosis, cured: list[Finding]) -> bool:
    """Whether a finding of the edited model keeps the edit from being a fix. The weights' rounding is not its job."""
    if finding.identity in (one.identity for one in cured) and finding.rank != Rank.RISK:
        return True
    if finding.cause in ("near-tie", "weight-compression") or finding.rank in (Rank.RISK, Rank.MINOR):
        return False
    if finding.cause == "runtime-setting":
        return finding.setting == PRECISION and any("edit" in (one.fix or ()) for one in cured)
    return finding.origin in ("plugin", None) or finding.identity not in (one.identity for one in before.findings)
