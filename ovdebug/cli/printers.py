"""Showing a run's steps and mismatches as they happen."""

from typing import Any

from ovdebug.report.console import show_text
from ovdebug.report.steps import HEADER, step_document, step_row
from ovdebug.runners.step import Step
from ovdebug.traces.checking import Checked

_LISTED_MISMATCHES = 40


class StepPrinter:
    """Prints a row for each step, unless `quiet`, and fills the JSON document."""

    def __init__(self, document: dict[str, Any], top: int, quiet: bool) -> None:
        self.document = document
        self.saw_nan = False
        self._steps = document["steps"] = []
        self._top, self._quiet = top, quiet

    def __call__(self, step: Step) -> None:
        if not self._steps:
            self.show(HEADER)
        self._steps.append(step_document(step, self._top))
        self.saw_nan |= any("NaN" in flag for flag in step.flags)
        self.show(step_row(step, self._top - 1))

    def show(self, text: object) -> None:
        if not self._quiet:
            show_text(text)


class MismatchPrinter:
    """Prints the first mismatch in full, and the next ones as a line each."""

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, result: Checked) -> None:
        self._count += 1
        if self._count <= _LISTED_MISMATCHES:
            show_text(result if self._count == 1 else str(result).partition("\n")[0])
        elif self._count == _LISTED_MISMATCHES + 1:
            show_text("Further mismatches are only counted. --json lists them all.")
