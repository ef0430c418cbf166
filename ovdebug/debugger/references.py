"""What the prompt compares with: a model that follows the tokens taken, a recording, or one file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ovdebug.checks.comparison import Comparison
from ovdebug.errors import OvdebugError
from ovdebug.formats import registry
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.models.exports import find_export, is_export
from ovdebug.report.console import progress, say
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.pytorch.following import Follower
from ovdebug.runners.pytorch.language import is_source
from ovdebug.runners.stepper import Stepper
from ovdebug.tensors.view import View
from ovdebug.text import listing
from ovdebug.traces.event import Event, Hook
from ovdebug.traces.judging import is_logits, judge, last_token_alike
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

# The ids that each step so far was given.
Fed = Sequence[list[int]]


@dataclass(frozen=True, slots=True)
class Compared:
    expected: View
    comparison: Comparison


class Reference:
    """Gives the reference's tensors for the step that the model is at. A model is loaded when first needed."""

    def __init__(self, name: str, rtol: float | None, atol: float | None) -> None:
        self.name, self._rtol, self._atol = name, rtol, atol
        self._trace: Trace | None = None
        self._warned = False
        if is_source(name):
            self.kind = "transformers in f32"
        elif Path(name).exists() and not is_export(Path(name)):
            self._trace = Trace(name)
            self.kind = "a trace" if self._trace.recorded else "tensor files"
            if self._trace.statistics_only:
                raise OvdebugError(f"{name} holds statistics and no values. Record it again with values.")
        else:
            find_export(name)
            self.kind = "CPU at full precision"

    def compare(self, fed: Fed, actual: Mapping[str, View]) -> dict[str, Compared]:
        """Compare those tensors of the last step that the reference has too, which must be at least one."""
        stored = self._recorded(self._trace, fed, actual) if self._trace else self._computed(fed, actual)
        if not stored:
            raise OvdebugError(
                f"Nothing was compared: {self.name} has no {listing(list(actual), 3)} at step {len(fed) - 1}. "
                "Choose another tensor, or give a file."
            )
        whole_run = self._trace is None or self._trace.whole_run
        return {name: self._judge(name, actual[name], stored[name], whole_run) for name in actual if name in stored}

    def compare_file(self, path: str, name: str, actual: View) -> Compared:
        """Compare a tensor with a file instead."""
        stored = registry.shaped_like(registry.read(path, Wanted(like=actual)), actual)
        return self._judge(name, actual, stored, whole_run=False)

    def _judge(self, name: str, actual: View, stored: Stored, whole_run: bool) -> Compared:
        if is_logits(name):
            stored = replace(stored, view=last_token_alike(actual, stored.view)[1])
        return Compared(stored.view, judge(actual, stored, whole_run=whole_run, rtol=self._rtol, atol=self._atol))

    @cached_property
    def _follow(self) -> Callable[[Fed, Hook], None]:
        with progress() as doing:
            doing(f"Loading the reference, {self.name}")
            return Follower(self.name).follow if is_source(self.name) else _ExportFollower(self.name).follow

    def _computed(self, fed: Fed, actual: Mapping[str, View]) -> dict[str, Stored]:
        found: dict[str, Stored] = {}

        def keep(event: Event) -> None:
            if event.name in actual:
                found[event.name] = registry.shaped_like(Stored(event.view), actual[event.name])

        self._follow(fed, keep)
        return found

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


class _ExportFollower:
    def __init__(self, name: str) -> None:
        self._stepper = Stepper(name, "CPU", taps=EVERY_LAYER, hooks=self._see, **FULL_PRECISION)
        self._hook: Hook | None = None
        self._whole = False

    def follow(self, fed: Fed, hook: Hook) -> None:
        stepper, tokens = self._stepper, [ids[0] for ids in fed[1:]]
        # Ctrl-C can stop the stepper anywhere, so after one it starts afresh.
        whole, self._whole = self._whole, False
        if not whole or stepper.prompt_ids != fed[0]:
            stepper.start(fed[0])
        same = [ours == theirs for ours, theirs in zip(stepper.tokens, tokens, strict=False)]
        shared = [*same, False].index(False)
        stepper.rewind(len(stepper.steps) - shared)
        for token in tokens[shared:]:
            stepper.step(token)
        self._hook = hook
        try:
            stepper.step()
        finally:
            self._hook = None
        self._whole = True

    def _see(self, event: Event) -> None:
        if self._hook:
            self._hook(event)


def _fed_at(trace: Trace, step: int) -> list[int]:
    if trace.prompt_ids:
        return trace.tokens[step - 1 : step] if step else trace.prompt_ids
    return trace[step, "input_ids"].reshape(-1).tolist() if (step, "input_ids") in trace else []
