"""What the prompt compares with: a model that follows the tokens taken, a recording, or one file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ovdebug.checks.comparison import Comparison
from ovdebug.checks.judge import Judge, is_logits, last_token_alike
from ovdebug.debugger.timeline import KEPT_BYTES, KV_NAME, cache_part
from ovdebug.errors import OvdebugError
from ovdebug.formats import registry
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.models import references
from ovdebug.models.exports import Export
from ovdebug.report.console import progress, say
from ovdebug.runners.following import follow
from ovdebug.runners.pytorch.stepper import OriginalStepper
from ovdebug.runners.references import open_reference
from ovdebug.runners.stepper import Stepper
from ovdebug.shell import command_line
from ovdebug.tensors.view import View
from ovdebug.text import counted, listing
from ovdebug.traces.event import Event, Run
from ovdebug.traces.patterns import EVERY_LAYER, KV_PREFIX
from ovdebug.traces.recorder import versions
from ovdebug.traces.runs import judge_of
from ovdebug.traces.trace import Trace

# The ids that each step so far was given.
Fed = Sequence[list[int]]


@dataclass(frozen=True, slots=True)
class Compared:
    expected: View
    comparison: Comparison


class StepReference:
    """Gives the reference's tensors for the step that the model is at. A model is loaded when first needed."""

    def __init__(
        self,
        given: Trace | Export | references.OriginalModel | str,
        rtol: float | None,
        atol: float | None,
        opening: Mapping[str, Any] | None = None,
    ) -> None:
        """`opening` has the arguments of a stepper's `start`, for a model that needs more than the prompt's ids."""
        self._reference, self._rtol, self._atol = references.resolve_reference(given), rtol, atol
        self._opening = opening
        if opening and isinstance(self._reference, references.OriginalModel):
            raise OvdebugError(
                "With pictures or sound, the debugger's reference is an export or a trace. "
                f"`{command_line(['ovdebug', 'diagnose', '--reference', given])}` compares with the original model."
            )
        self._trace = self._reference if isinstance(self._reference, Trace) else None
        self._stepper: Stepper | OriginalStepper | None = None
        # What the reference was last fed, and its tensors at that step. Those that did not fit are None.
        self._fed: Fed = []
        self._kept: dict[str, View | None] = {}
        self._bytes = 0
        # The keys and values that each step of an original added, by name and step.
        self._appended: dict[tuple[str, int], np.ndarray] = {}
        self._wanted: tuple[int, Collection[str]] = 0, ()
        self._warned = self._whole = False
        if isinstance(self._reference, Trace):
            self.name, self.kind = str(given), "a trace" if self._reference.recorded else "tensor files"
            if self._reference.statistics_only:
                raise OvdebugError(f"{given} holds statistics and no values. Record it again with values.")
        else:
            is_original = isinstance(self._reference, references.OriginalModel)
            self.name, self.kind = (
                self._reference.name,
                "transformers in f32" if is_original else "CPU at full precision",
            )

    def reopen(self, opening: Mapping[str, Any]) -> None:
        """Start afresh next time, because the prompt has changed."""
        self._opening, self._whole = self._opening and opening, False

    def tensors(self, fed: Fed, actual: Mapping[str, View]) -> dict[str, View]:
        """Return the reference's partners of those tensors of the last step that it has."""
        stored = self._stored(fed, actual)
        return {name: _for_last_token(name, actual[name], one).view for name, one in stored.items()}

    def compare(self, run: Run, fed: Fed, actual: Mapping[str, View]) -> dict[str, Compared]:
        """Compare those tensors of the last step that the reference has too, which must be at least one."""
        if not (stored := self._stored(fed, actual)):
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
        return self.compare_values(name, actual, stored)

    def compare_values(self, name: str, actual: View, given: Stored) -> Compared:
        """Compare a tensor with given values, one by one."""
        return _compared(Judge(False, self._rtol, self._atol), name, actual, given)

    def _stored(self, fed: Fed, actual: Mapping[str, View]) -> dict[str, Stored]:
        return self._recorded(self._trace, fed, actual) if self._trace else self._computed(fed, actual)

    def _computed(self, fed: Fed, actual: Mapping[str, View]) -> dict[str, Stored]:
        if self._stepper is None:
            assert not isinstance(self._reference, Trace)
            # An export's cache can be read whole at any time. That of an original shows only in events.
            states = [f"{KV_PREFIX}**"] if isinstance(self._reference, references.OriginalModel) else []
            with progress() as doing:
                doing(f"Loading the reference, {self.name} ({self.kind}), once")
                self._stepper = open_reference(self._reference, [*EVERY_LAYER, *states], self._keep)
        if self._whole and fed[:-1] == self._fed and self._stepper.tokens[-1:] == fed[-1]:
            # One step more, as under a breakpoint, is too quick to speak of.
            self._follow(self._stepper, fed, actual)
        elif not (self._whole and fed == self._fed) or any(self._kept.get(name, True) is None for name in actual):
            with progress() as doing:
                doing(f"Running the reference on {counted(len(fed[0]), 'prompt token')}, up to step {len(fed) - 1}")
                self._follow(self._stepper, fed, actual)
        views = {name: view for name in actual if (view := self._kept.get(name))}
        views |= {name: view for name in actual if KV_NAME.fullmatch(name) and (view := self._cache(name, len(fed)))}
        return {name: registry.shaped_like(Stored(view), actual[name]) for name, view in views.items()}

    def _follow(self, stepper: Stepper | OriginalStepper, fed: Fed, wanted: Collection[str]) -> None:
        # Ctrl-C can stop the stepper anywhere, so after one it starts afresh.
        if not self._whole:
            stepper.start(**self._opening or {"prompt": fed[0]})
        if stepper.prompt_ids != fed[0] and self._opening:
            raise OvdebugError(f"Nothing was compared: {self.name} makes another prompt of this input. Use `diagnose`.")
        self._whole, self._wanted, self._kept, self._bytes = False, (len(fed) - 1, wanted), {}, 0
        for _ in follow(stepper, fed[0], [*(ids[0] for ids in fed[1:]), None]):
            pass
        self._whole, self._fed = True, list(fed)

    def _cache(self, name: str, steps: int) -> View | None:
        if not isinstance(self._stepper, Stepper):
            return _joined([self._appended.get((name, step)) for step in range(steps)])
        block, part = cache_part(name)
        return View.of_array(getattr(self._stepper.kv(block), part))

    def _keep(self, event: Event) -> None:
        if KV_NAME.fullmatch(event.name):
            self._appended[event.name, event.step] = event.array
        elif event.step == self._wanted[0]:
            self._bytes += event.array.nbytes
            self._kept[event.name] = event.view if self._bytes <= KEPT_BYTES or event.name in self._wanted[1] else None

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
        found = {}
        for name, view in actual.items():
            if KV_NAME.fullmatch(name):
                entries = [trace.find(step, name) for step in range(len(fed))]
                if cache := _joined([entry.open(None).view.array() if entry else None for entry in entries]):
                    found[name] = Stored(cache)
            elif entry := trace.find(len(fed) - 1, name):
                found[name] = entry.open(view)
        return found


def _joined(appended: Sequence[np.ndarray | None]) -> View | None:
    """Return a cache from what each step added to it, unless a step is missing or has another layout."""
    parts = [part for part in appended if part is not None and part.ndim == 4]
    return View.of_array(np.concatenate(parts, axis=2)) if len(parts) == len(appended) else None


def _for_last_token(name: str, actual: View, stored: Stored) -> Stored:
    return replace(stored, view=last_token_alike(actual, stored.view)[1]) if is_logits(name) else stored


def _compared(judge: Judge, name: str, actual: View, stored: Stored) -> Compared:
    stored = _for_last_token(name, actual, stored)
    return Compared(stored.view, judge(name, actual, stored))


def _fed_at(trace: Trace, step: int) -> list[int]:
    if trace.prompt_ids:
        return trace.tokens[step - 1 : step] if step else trace.prompt_ids
    return trace[step, "input_ids"].reshape(-1).tolist() if (step, "input_ids") in trace else []
