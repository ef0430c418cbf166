"""`--fix` for a folder of several models: each confirmed edit of an IR or of a settings file, in one copy."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from ovdebug.diagnosis.code.processing import with_settings
from ovdebug.diagnosis.findings import Diagnosis, Finding
from ovdebug.diagnosis.job import Job
from ovdebug.diagnosis.outputs.timing import time_in_turns
from ovdebug.experiments.lab import Lab
from ovdebug.files import new_folder
from ovdebug.graph.edits import Edit, write_edited
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Graph
from ovdebug.kinds.staged import jobs
from ovdebug.models.exports import find_export, part_name


class StagedMender:
    """A `Mender` for the pipeline that has the first of the `cured` findings."""

    def __init__(self, lab: Lab, job: Job, cured: list[Finding]) -> None:
        self._lab, self._job = lab, job
        self._subject = next(one for one in job.staged if one.numbers is None or cured[0].call in one.numbers)
        self._findings = [one for one in cured if one.call in (self._subject.numbers or [None])]
        self._original = Path(self._subject.setup.model)
        self._twin = lab.twin_folder(self._original)
        self._changed_files: list[Path] = []
        self.changes = ""

    def try_out(self) -> Diagnosis:
        by_file = _apply(self._findings, self._original, self._twin)
        self._changed_files = [*by_file]
        self.changes = "; ".join(line for lines in by_file.values() for line in lines)
        return self._job.again(str(self._original), self._twin)

    def measure_cost(self) -> tuple[float | None, str]:
        subject = self._subject

        def timer(model: str, attempt: int) -> list[float]:
            setup = replace(subject.setup, model=model)
            return self._lab.compute("Timing it", jobs.time_calls, setup, list(subject.calls), attempt)

        work = "your calls, whose replies may differ in length" if subject.kind.decoder else "your calls"
        return time_in_turns(timer, subject.setup.model, str(self._twin), work)

    def write(self, folder: Path) -> Path:
        with new_folder(folder) as draft:
            own = partial(_own_folders, {draft.resolve(), folder.resolve()})
            shutil.copytree(self._original, draft, ignore=own, copy_function=shutil.copyfile, dirs_exist_ok=True)
            for name in self._changed_files:
                shutil.copyfile(self._twin / name, draft / name)
        return folder

    def how_it_went(self, after: Diagnosis) -> str:
        return f"Untapped, in your pipeline on {after.device}, against the reference: {after.outcome}."

    def remarks(self) -> list[str]:
        return []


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
