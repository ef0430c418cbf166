"""What the prompt compares with: a model that follows the tokens taken, a recording, or one file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ovdebug.checks.comparison import Comparison
from ovdebug.checks.judge import Judge, is_logits, last_token_alike
from ovdebug.errors import OvdebugError
from ovdebug.formats import registry
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.models import references
from ovdebug.report.console import progress, say
from ovdebug.runners.following import follow
from ovdebug.runners.pytorch.stepper import SourceStepper
from ovdebug.runners.references import open_reference
from ovdebug.runners.stepper import Stepper
from ovdebug.tensors.view import View
from ovdebug.text import listing
from ovdebug.traces.event import Event, Run
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.recorder import versions
from ovdebug.traces.runs import judge_of
from ovdebug.traces.trace import Trace

# The ids that each step so far was given.
Fed = Sequence[list[int]]


@dataclass(frozen=True, slots=True)
class Compared:
    expected: View
    comparison: Comparison


class Reference:
    """Gives the reference's tensors for the step that the model is at. A model is loaded when first needed."""

    def __init__(
        self,
        given: references.Reference | str,
        rtol: float | None,
        atol: float | None,
        opening: Mapping[str, Any] | None = None,
    ) -> None:
        """`opening` has the arguments of a stepper's `start`, for a model that needs more than the prompt's ids."""
        self._reference, self._rtol, self._atol = references.resolve_reference(given), rtol, atol
        self._opening = opening
        if opening and isinstance(self._reference, references.Source):
            raise OvdebugError(
                "With pictures or sound, the debugger's reference is an export or a trace. "
                f"`ovdebug diagnose --reference {given}` compares with the source."
            )
        self._trace = self._reference if isinstance(self._reference, Trace) else None
        self._stepper: Stepper | SourceStepper | None = None
        self._events: dict[str, Event] = {}
        self._wanted: tuple[int, Collection[str]] = 0, ()
        self._warned = self._whole = False
        if isinstance(self._reference, Trace):
            self.name, self.kind = str(given), "a trace" if self._reference.recorded else "tensor files"
            if self._reference.statistics_only:
                raise OvdebugError(f"{given} holds statistics and no values. Record it again with values.")
        else:
            is_source = isinstance(self._reference, references.Source)
            self.name, self.kind = self._reference.name, "transformers in f32" if is_source else "CPU at full precision"

    def compare(self, run: Run, fed: Fed, actual: Mapping[str, View]) -> dict[str, Compared]:
        """Compare those tensors of the last step that the reference has too, which must be at least one."""
        stored = self._recorded(self._trace, fed, actual) if self._trace else self._computed(fed, actual)
        if not stored:
            raise OvdebugError(
                f"Nothing was compared: {self.name} has no {listing(list(actual), 3)} at step {len(fed) - 1}. "
                "Choose another tensor, or give a file."
            )
        side = self._trace or self._stepper
        assert side is not None
        known, whole_run = (self._trace.versions, self._trace.whole_run) if self._trace else (versions(), True)
        judge = judge_of(run, side.run, (versions(), known), whole_run, self._rtol, self._atol)
        return {name: _compared(judge, name, actual[name], stored[name]) for name in actual if name in stored}

    def compare_file(self, path: str, name: str, actual: View) -> Compared:
        """Compare a tensor with a file instead."""
        stored = registry.shaped_like(registry.read(path, Wanted(like=actual)), actual)
        return _compared(Judge(False, self._rtol, self._atol), name, actual, stored)

    def _computed(self, fed: Fed, actual: Mapping[str, View]) -> dict[str, Stored]:
        if self._stepper is None:
            assert not isinstance(self._reference, Trace)
            with progress() as doing:
                doing(f"Loading the reference, {self.name}")
                self._stepper = open_reference(self._reference, EVERY_LAYER, self._keep)
        # Ctrl-C can stop the stepper anywhere, so after one it starts afresh.
        if not self._whole:
            self._stepper.start(**self._opening or {"prompt": fed[0]})
        if self._stepper.prompt_ids != fed[0] and self._opening:
            raise OvdebugError(f"Nothing was compared: {self.name} makes another prompt of this input. Use `diagnose`.")
        self._whole, self._wanted, self._events = False, (len(fed) - 1, actual), {}
        for _ in follow(self._stepper, fed[0], [*(ids[0] for ids in fed[1:]), None]):
            pass
        self._whole = True
        return {name: registry.shaped_like(Stored(event.view), actual[name]) for name, event in self._events.items()}

    def _keep(self, event: Event) -> None:
        if event.step == self._wanted[0] and event.name in self._wanted[1]:
            self._events[event.name] = event

    def _recorded(self, trace: Trace, fed: Fed, actual: Mapping[str, View]) -> dict[str, Stored]:
        for step, ids in enumerate(fed):
            known = _fed_at(trace, step)
            if known and known != ids:
                cause = "had another prompt" if step == 0 else f"took another token at step {step - 1}"
                raise OvdebugError(
                    f"Nothing was compared: the run in {self.name} {cause}, and a recording cannot follow. "
                    "Feed the same tokens, or give a model as --reference."
                )
            if not known and step in trace.steps and not self._warned:
                self._warned = True
                say(f"note: {self.name} does not say which tokens it was fed. They may not be this run's.")
        entries = {name: trace.find(len(fed) - 1, name) for name in actual}
        return {name: entry.open(actual[name]) for name, entry in entries.items() if entry}


def _compared(judge: Judge, name: str, actual: View, stored: Stored) -> Compared:
    if is_logits(name):
        stored = replace(stored, view=last_token_alike(actual, stored.view)[1])
    return Compared(stored.view, judge(name, actual, stored))


def _fed_at(trace: Trace, step: int) -> list[int]:
    if trace.prompt_ids:
        return trace.tokens[step - 1 : step] if step else trace.prompt_ids
    return trace[step, "input_ids"].reshape(-1).tolist() if (step, "input_ids") in trace else []
