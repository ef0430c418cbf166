"""From a program that fails to a finding with its case and its script."""

import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ovdebug.cases.folder import CaseWriter
from ovdebug.diagnosis.diagnoser import Diagnoser
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.quick import Failure, QuickCheck
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.references.models import ExportReference
from ovdebug.references.reference import Reference
from ovdebug.releases.processes import talk_to
from ovdebug.subjects.arguments import Arguments
from ovdebug.subjects.cases import subjects_of_case
from ovdebug.sweep.result import FoundFault
from ovdebug.sweep.scripts import write_script


@dataclass(eq=False)
class Findings:
    """Each gets a folder in `out`. `machine` is what a case says of the one that ran it."""

    lab: Lab
    out: Path
    machine: dict[str, object]
    max_kl: float | None
    found: list[FoundFault] = field(default_factory=list)
    _setups: list[Setup] = field(default_factory=list)

    def uses(self, folder: Path) -> bool:
        """Whether the case of any has a file in this folder."""
        return any(repr(str(folder))[1:-1] in repr(one.properties) for one in self._setups)

    def diagnose(self, run: QuickCheck) -> Diagnosis:
        """Judge the run's last call as `diagnose` judges its case."""
        shutil.rmtree(case := self.lab.scratch / "case", ignore_errors=True)
        self._write_case(case, run)
        asked = Arguments(case, call=len(run.workload.asking) - 1)
        reference: Reference | None = run.reference or (
            None if run.judge.export.gguf else ExportReference(run.judge.export)
        )
        diagnoser = Diagnoser(self.lab, reference, None, max_kl=self.max_kl)
        subjects, diagnoser.coverage = subjects_of_case(self.lab, asked, run.setup.release)
        diagnoser.diagnose(subjects)
        return diagnoser.result()

    def add(
        self, needs: tuple[str, ...], run: QuickCheck, failure: Failure, result: Diagnosis | None, left: float
    ) -> int:
        """Return the place of its finding. Without a `result`, that is what was seen. `left` are the seconds."""
        finding = (result and first_fault(result)) or failure.finding
        for place, known in enumerate(self.found):
            if _cause(known.finding) == _cause(finding) and {*known.needs} <= {*needs}:
                return place
        folder = self.out / f"{len(self.found) + 1}-{finding.cause}"
        self._write_case(folder / "case", run)
        write_script(script := folder / "show.py", run, failure, finding, result)
        shown = None
        if run.setup.release is None and left:
            with suppress(subprocess.TimeoutExpired):
                shown = _shows(talk_to([sys.executable, script], timeout=left), bool(run.asked) and not run.raising)
        self.found.append(FoundFault(finding, needs, str(folder / "case"), str(script), shown, self._flags(run)))
        self._setups.append(run.setup)
        return len(self.found) - 1

    def _flags(self, run: QuickCheck) -> tuple[str, ...]:
        release, flags = run.setup.release, dict[str, object]()
        flags["--reference"] = run.reference and run.reference.location
        flags["--max-kl"] = self.max_kl if run.reference else None
        flags |= {"--python": release.python} if release and release.python else {"--release": release and release.name}
        return tuple(word for flag, value in flags.items() if value is not None for word in (flag, str(value)))

    def _write_case(self, folder: Path, run: QuickCheck) -> None:
        writer = CaseWriter(folder)
        for entry in run.entries():
            writer.write(entry)
        writer.note(machine=self.machine, entries=writer.count)


def first_fault(result: Diagnosis) -> Finding | None:
    return next((one for one in result.findings if not one.expected), None)


def _shows(done: "subprocess.CompletedProcess[str]", has_result: bool) -> bool:
    """A script that dies where it should give a result shows something else."""
    return done.returncode == 1 and "Traceback" not in done.stderr if has_result else done.returncode != 0


def _cause(finding: Finding) -> tuple[object, ...]:
    seen = getattr(getattr(finding.facts, "symptom", None), "seen", finding.facts)
    return (
        *finding.identity,
        type(seen) if finding.cause == "unknown" else None,
        getattr(seen, "promise", None),
        getattr(seen, "has_hung", None),
        getattr(finding.facts, "pattern", None),
    )
