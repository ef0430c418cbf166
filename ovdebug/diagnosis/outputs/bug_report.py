"""What `--reproducer` writes: the faulty ops, and a report in Markdown for the project whose fault they are."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.kernels.reproducer import write_ops
from ovdebug.diagnosis.model.kernels.search import Location
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.reproducer import write_reproducer
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.files import write_text
from ovdebug.releases.release import Release
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.environment import describe_environment
from ovdebug.text import visible


@dataclass
class Reporter:
    """If `private`, nothing that it writes has the model's weights or names, a prompt, or a value computed from one."""

    lab: Lab
    folder: Path
    private: bool
    # The finding that a reproducer was tried for, and what came of it.
    _finding: Finding | None = None
    _outcome: str = "No reproducer was written: no layer is at fault."

    def reproduce(self, finding: Finding, shown: Location | ProbedLayers | None) -> None:
        """Write the reproducer, unless an earlier finding has one."""
        if self._has_script or shown is None:
            return
        self._finding = finding
        if isinstance(shown, Location) and shown.fault:
            self._outcome = write_ops(shown.isolation, shown.fault, self.folder, self.private)
        elif isinstance(shown, Location):
            self._outcome = f"No reproducer was written: taken out of the model, {finding.layer} is right."
        elif self.private:
            self._outcome = "No reproducer was written: this fault shows only with the real weights."
        else:
            self._outcome = write_reproducer(shown, finding.layer or "", self.folder)

    def report(self, result: Diagnosis, release: Release | None) -> list[str]:
        """Write the report, if a finding is some project's fault. Return notes on all that was written."""
        candidates = [self._finding] if self._finding and self._has_script else result.findings
        if (finding := next((one for one in candidates if one.tracker), None)) is None:
            return [self._outcome]
        machine = self.lab.compute("Looking at this machine", environment_of, Setup(IR, "", release=release))
        write_text(path := self.folder / "report.md", self._markdown(finding, result, machine))
        return [self._outcome, f"Read {path}, and paste it into an issue at {finding.tracker}"]

    @property
    def _has_script(self) -> bool:
        return (self.folder / "reproduce.py").is_file()

    def _markdown(self, finding: Finding, result: Diagnosis, machine: dict[str, Any]) -> str:
        """Whatever comes from the user's files stands in code blocks, where it cannot be taken for markup."""
        types = ", ".join(dict.fromkeys(op.type for op in finding.op or ()))
        what = f"{'f16 overflow' if finding.cause == 'overflow' else 'Wrong results'} on {result.device}"
        facts = {"ops": types, "kernel": finding.kernel, "setting": finding.setting}
        found = [f"{finding.cause}, {'confirmed by experiment' if finding.confirmed else 'not confirmed'}"]
        if not self.private:
            found = [f"{found[0]}: {finding.summary}", *(f"  - {line}" for line in finding.grounds)]
        settings = {key: value for key, value in result.properties.items() if not self.private or key in FULL_PRECISION}
        run = {"model": None if self.private else result.model, "device": result.device, "backend": result.backend}
        devices = {f"{name} {key}": value for name, known in machine["devices"].items() for key, value in known.items()}
        sections = [
            f"# [Bug]: {what} from {types}" if types else f"# [Bug]: {what}",
            f"<!-- For {finding.tracker} -->",
            "## What goes wrong",
            _block([*found, *_pairs(facts)]),
            "## How to reproduce it",
            *self._steps(result, machine["versions"].get("openvino", "")),
            "## Environment",
            _block(_pairs(run | settings | {"system": machine["system"]} | machine["versions"] | devices)),
        ]
        return "\n\n".join(sections) + "\n"

    def _steps(self, result: Diagnosis, version: str) -> list[str]:
        if self._has_script:
            weights = " Its weights and inputs are random." if self.private else ""
            return [
                f"The attached folder has the faulty ops alone, as `module.xml`.{weights}",
                _block([f"pip install openvino=={version}", "python reproduce.py"]),
                "It ends in `FAULT REPRODUCED`.",
            ]
        if self.private or not result.prompt:
            return ["The fault needs the whole model, which is not attached."]
        return ["The fault needs the whole model. It shows with this prompt:", _block(result.prompt.splitlines())]


def environment_of(bench: Bench, setup: Setup) -> dict[str, Any]:
    return asdict(describe_environment())


def _pairs(facts: dict[str, Any]) -> list[str]:
    return [f"{key}: {value}" for key, value in facts.items() if value]


def _block(lines: list[str]) -> str:
    text = "\n".join(map(visible, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
