"""From a program that fails to a finding with its case and its script."""

import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ovdebug.cases.folder import CaseWriter
from ovdebug.diagnosis.diagnoser import Diagnoser
from ovdebug.diagnosis.quick import Failure, QuickCheck, kind_of
from ovdebug.diagnosis.result import Diagnosis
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

    def diagnose(self, run: QuickCheck) -> Diagnosis:
        """Judge the run's last call as `diagnose` judges its case."""
        shutil.rmtree(case := self.lab.scratch / "case", ignore_errors=True)
        self._write_case(case, run)
        asked = Arguments(case, call=len(run.workload.asking) - 1)
        reference: Reference | None = run.reference or (
            None if run.judge.export.gguf else ExportReference(run.judge.export)
        )
        diagnoser = Diagnoser(self.lab, reference, None, max_kl=self.max_kl, thorough=True)
        subjects, diagnoser.coverage = subjects_of_case(self.lab, asked, run.setup.release)
        diagnoser.diagnose(subjects)
        return diagnoser.result()

    def add(
        self, needs: tuple[str, ...], run: QuickCheck, failure: Failure, result: Diagnosis | None, left: float
    ) -> int:
        """Return the place of its finding. Without a `result`, that is what was seen. `left` are the seconds."""
        finding = next((one for one in (result.findings if result else ()) if not one.expected), failure.finding)
        for place, known in enumerate(self.found):
            if kind_of(known.finding) == kind_of(finding) and {*known.needs} <= {*needs}:
                return place
        folder = self.out / f"{len(self.found) + 1}-{finding.cause}"
        shutil.rmtree(folder, ignore_errors=True)  # Ctrl-C may have left a part of it.
        self._write_case(folder / "case", run)
        write_script(script := folder / "show.py", run, failure, finding, result)
        shown = None
        if run.setup.release is None and left:
            with suppress(subprocess.TimeoutExpired):
                shown = _shows(talk_to([sys.executable, script], timeout=left), bool(run.asked) and not run.raising)
        self.found.append(FoundFault(finding, needs, str(folder / "case"), str(script), shown, self._flags(run)))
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


def _shows(done: "subprocess.CompletedProcess[str]", has_result: bool) -> bool:
    """A script that dies where it should give a result shows something else."""
    return done.returncode == 1 and "Traceback" not in done.stderr if has_result else done.returncode != 0
