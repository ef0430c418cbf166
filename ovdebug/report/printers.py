"""Showing a run's steps and mismatches as they happen."""

from typing import Any

import numpy as np

from ovdebug.report.console import show_text
from ovdebug.report.steps import HEADER, step_document, step_row
from ovdebug.runners.pipelines.opening import TapCheck
from ovdebug.runners.step import Step
from ovdebug.text import counted
from ovdebug.traces.checking import Checked
from ovdebug.traces.event import Event, Run
from ovdebug.traces.recorder import versions
from ovdebug.traces.results import differences_text
from ovdebug.traces.runs import setup_differences
from ovdebug.traces.trace import Trace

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
        self.saw_nan |= bool(np.isnan(step.logits).any())
        self.show(step_row(step, self._top - 1))

    def conclude(self, run: Run, tap_check: TapCheck | None, limit: int) -> bool:
        """Show the reply. Return whether all was well."""
        ids, tokens = run.sequences[0].prompt_ids, run.sequences[0].tokens
        if tokens and tokens[-1] in run.generation["stop_token_ids"]:
            ended = "a stop token"
        else:
            ended = "the token limit" if len(tokens) >= limit else "an unknown reason"
        self.document.update(text=run.text, tokens=tokens, prompt_ids=ids, ended=ended, run=run)
        outcome = f"{len(tokens)} generated, ended by {ended}" if tokens else "no steps to show under beam search"
        setup = " ".join(filter(None, [run.producer, run.device, run.backend]))
        self.show(f"\n{run.text}\n\n{counted(len(ids), 'prompt token')}, {outcome} ({setup})")
        if tap_check is not None:
            self.document["tap_check"] = tap_check
            self.show(tap_check)
        return not self.saw_nan and (tap_check is None or not tap_check.is_unexplained)

    def show(self, text: object) -> None:
        if not self._quiet:
            show_text(text)


class SetupPrinter:
    """A hook that prints how the first run was set up otherwise than the reference."""

    def __init__(self, reference: Trace) -> None:
        self._reference: Trace | None = reference

    def __call__(self, event: Event) -> None:
        if reference := self._reference:
            self._reference = None
            for line in differences_text(setup_differences(event.run, reference.run, (versions(), reference.versions))):
                show_text(line)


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
