"""A generation that can go forth and back, with every tensor of its last step within reach."""

import re
import signal
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.models.exports import Export
from ovdebug.runners.step import Step
from ovdebug.runners.stepper import Stepper
from ovdebug.tensors.convert import conform
from ovdebug.tensors.view import View
from ovdebug.traces.event import Event
from ovdebug.traces.hooks import NonFiniteError, StopOnNan
from ovdebug.traces.patterns import EVERY_LAYER, matches, select

# All layers of a long prompt would fill the memory. What does not fit is computed again when it is asked for.
KEPT_BYTES = 256 << 20
KV_NAME = re.compile(r"kv\.([0-9]{1,6})\.(key|value)")
_INPUTS = ("input_ids", "attention_mask", "position_ids")


class Timeline:
    """A stepper with every module tapped. `opening` has the arguments of its `start`, and `fed` each step's ids."""

    def __init__(self, export: Export, device: str, settings: dict[str, Any], opening: dict[str, Any]) -> None:
        self.stepper = Stepper(export, device, taps=EVERY_LAYER, hooks=self._see, **settings)
        self.stepper.start(**opening)
        self.names = [*_INPUTS, *self.stepper.layers, "logits"]
        self.fed: list[list[int]] = []
        # Where the latest pass first had a NaN or an Inf.
        self.non_finite: str | None = None
        self._assigned: dict[int, dict[str, np.ndarray]] = {}
        self._kept: dict[str, View] = {}
        self._wanted: Collection[str] = ()
        self._seen: list[str] = []
        self._ids: list[int] = []
        self._bytes = 0
        self._nan_check = StopOnNan()
        self._interrupted = self._may_abandon = False

    @property
    def last(self) -> Step:
        if not self.stepper.steps:
            raise OvdebugError("No step has run yet. `step` reads the prompt.")
        return self.stepper.steps[-1]

    @property
    def assigned(self) -> Collection[str]:
        """The tensors of the last step that hold assigned values."""
        return self._assigned.get(self.last.index, {}).keys()

    def resolve(self, pattern: str) -> list[str]:
        """Return the tensors that a name, a pattern or the end of a name stands for."""
        if pattern in self.names or KV_NAME.fullmatch(pattern):
            return [pattern]
        for attempt in (pattern, f"**.{pattern}"):
            if found := [name for name in self.names if matches(name, [attempt])]:
                return found
        return select(pattern, self.names, optional=())

    def advance(self, force: int | str | None = None) -> Step:
        """Run the next step. Ctrl-C abandons it."""
        with self._holding_interrupts(may_abandon=True):
            return self._run(force)

    def back(self, count: int) -> None:
        """Undo steps, with what was assigned in them."""
        with self._holding_interrupts():
            self._rewind(count)
            self._assigned = {step: values for step, values in self._assigned.items() if step < len(self.fed)}

    def tensors(self, names: Collection[str]) -> dict[str, View]:
        """Return tensors of the last step. A layer that gave no values is left out."""
        last = self.last
        if not self._kept or any(name in self._seen and name not in self._kept for name in names):
            with self._holding_interrupts():
                self._rewind(1)
                self._run(last.token_id, wanted=names)
                # Looking changes nothing: the token was forced only so that it could not.
                self.stepper.steps[-1] = last
        found = {name: self._kept.get(name) or self._cached(name) for name in names}
        return {name: view for name, view in found.items() if view is not None}

    def assign(self, values: Mapping[str, View]) -> Step:
        """Run the last step again with these values in place of its own."""
        last, own = self.last, self.tensors(values)
        fitted = {name: np.array(conform(view, own[name].element, own[name].shape)) for name, view in values.items()}
        for token in fitted.get("input_ids", np.empty(0)).flat:
            self.stepper.token_id(token)
        earlier = self._assigned.get(last.index, {})
        with self._holding_interrupts():
            self._rewind(1)
            self._assigned[last.index] = earlier | fitted
            try:
                return self._run(last.token_id if last.forced else None)
            except OvdebugError:
                self._assigned[last.index] = earlier
                self._run(last.token_id)
                self.stepper.steps[-1] = last
                raise

    def _rewind(self, count: int) -> None:
        self.stepper.rewind(count)
        del self.fed[len(self.stepper.steps) :]
        self._kept = {}

    def _run(self, force: int | str | None, wanted: Collection[str] = ()) -> Step:
        self._kept, self._seen, self._bytes, self._wanted, self.non_finite = {}, [], 0, {*wanted}, None
        try:
            step = self.stepper.step(force)
        except BaseException:
            self._kept = {}
            raise
        self.fed.append(self._ids)
        self.names = self._seen
        return step

    def _see(self, event: Event) -> None:
        if self._interrupted and self._may_abandon:
            raise KeyboardInterrupt
        if (values := self._assigned.get(event.step, {}).get(event.name)) is not None:
            event.assign(values)
        if event.name == "input_ids":
            self._ids = event.array[0].tolist()
        elif event.name == "inputs_embeds":
            self._ids = list(event.token_ids or ())
        self._seen.append(event.name)
        self._bytes += event.array.nbytes
        if self._bytes <= KEPT_BYTES or event.kind != "layer" or event.name in self._wanted:
            self._kept[event.name] = event.view
        if self.non_finite is None:
            try:
                self._nan_check(event)
            except NonFiniteError as error:
                self.non_finite = str(error)

    def _cached(self, name: str) -> View | None:
        match = KV_NAME.fullmatch(name)
        return View.of_array(getattr(self.stepper.kv(int(match[1])), match[2])) if match else None

    @contextmanager
    def _holding_interrupts(self, may_abandon: bool = False) -> Iterator[None]:
        """Let Ctrl-C act only where the state is whole: in a hook of a new step, or after the block."""
        self._interrupted, self._may_abandon = False, may_abandon
        handler = signal.signal(signal.SIGINT, lambda *_: setattr(self, "_interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
        if self._interrupted:
            raise KeyboardInterrupt
