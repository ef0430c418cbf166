"""A generation that can go forth and back, with every tensor of its last step within reach.

`compare` and `assign` take `kv.3.key`, `kv.3.*` or `kv.**`, against the reference or, one at a time, a file. Each is
[batch, heads, tokens, head size] with all tokens so far. A trace must have been recorded with the tap `kv.**`.

Assigning the cache does not run the last step again: the next one reads it. To ask whether a wrong token comes from the
cache or from the step itself, use `back`, `assign kv.**` and `step`. Undoing a step undoes what was assigned after it.

- Generation is greedy and uses SDPA attention, so it can differ from a pipeline with paged attention or sampling.
- Up to 256 MiB of a step's layers are kept, on each side. Asking for another runs the step again. `compare` and `break
  mismatch` hold every tensor that they cover twice, so with a long prompt give them a NAME.
- With `ATTENTION_BACKEND=PA` the cache can be neither read nor assigned, and attention is known at step 0 only. The
  NPU's cannot be assigned, nor can a hybrid's recurrent and convolution states.
- `attention` shows neither Whisper's cross-attention nor the reference's weights. Where a picture adds positions to the
  prompt, the prompt's are shown without their tokens.
"""

import re
import signal
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.graph.states import find_states
from ovdebug.models.exports import Export
from ovdebug.runners.step import Step
from ovdebug.runners.stepper import Stepper
from ovdebug.tensors.convert import conform
from ovdebug.tensors.view import View
from ovdebug.traces.event import Event
from ovdebug.traces.hooks import NonFiniteError, StopOnNan
from ovdebug.traces.patterns import EVERY_LAYER, KV_PARTS, KV_PREFIX, kv_name, matches, select

# All layers of a long prompt would fill the memory. What does not fit is computed again when it is asked for.
KEPT_BYTES = 256 << 20
KV_NAME = re.compile(r"kv\.([0-9]{1,6})\.(key|value)")
_INPUTS = ("input_ids", "attention_mask", "position_ids")


class Timeline:
    """A stepper with every module tapped. `opening` has the arguments of its `start`, and `fed` each step's ids."""

    def __init__(self, export: Export, device: str, settings: dict[str, Any], opening: dict[str, Any]) -> None:
        self.stepper = Stepper(export, device, taps=EVERY_LAYER, hooks=self._see, **settings)
        self.stepper.start(**opening)
        self.opening = opening
        self.names = [*_INPUTS, *self.stepper.layers, "logits"]
        blocks = sorted({cache_part(state.name)[0] for state in find_states(self.stepper.graph) if not state.whole})
        self.cache_names = [kv_name(block, part) for block in blocks for part in KV_PARTS]
        self.fed: list[list[int]] = []
        self._positions: list[range] = []
        # The tensor that was last looked at, or that a breakpoint named.
        self.current = "logits"
        # Where the latest pass first had a NaN or an Inf.
        self.non_finite: NonFiniteError | None = None
        self.assignments: dict[int, dict[str, np.ndarray]] = {}
        self._kept: dict[str, View] = {}
        # What the latest pass computed where something was assigned.
        self._replaced: dict[str, np.ndarray] = {}
        self._wanted: Collection[str] = ()
        self._seen: list[str] = []
        self._ids: list[int] = []
        self._appended = range(0)
        self._bytes = 0
        self._nan_check = StopOnNan()
        self._interrupted = self._may_abandon = False

    @property
    def last(self) -> Step:
        if not self.stepper.steps:
            raise OvdebugError("No step has run yet. `step` reads the prompt.")
        return self.stepper.steps[-1]

    @property
    def positions(self) -> range:
        """The positions that the last step read. With pictures, they can outnumber its ids."""
        return self._positions[self.last.index]

    @property
    def assigned(self) -> Collection[str]:
        """The tensors of the last step that hold assigned values."""
        return self.assignments.get(self.last.index, {}).keys()

    def find(self, pattern: str) -> list[str]:
        """Return the tensors that a name, a pattern or the end of a name stands for, which may be none."""
        if pattern in self.names or KV_NAME.fullmatch(pattern):
            return [pattern]
        if pattern.startswith(KV_PREFIX):
            return [name for name in self.cache_names if matches(name, [pattern])]
        whole = [name for name in self.names if matches(name, [pattern])]
        return whole or [name for name in self.names if matches(name, [f"**.{pattern}"])]

    def resolve(self, pattern: str) -> list[str]:
        """As `find`, but a pattern that stands for nothing is an error."""
        return self.find(pattern) or select(pattern, [*self.names, *self.cache_names], optional=())

    def advance(self, force: int | str | None = None) -> Step:
        """Run the next step. Ctrl-C abandons it."""
        with self._holding_interrupts(may_abandon=True):
            return self._run(force)

    def back(self, count: int) -> None:
        """Undo steps, with what was assigned in them."""
        with self._holding_interrupts():
            self._rewind(count)
            self.assignments = {step: values for step, values in self.assignments.items() if step < len(self.fed)}

    def restart(self, prompt: str | None = None) -> None:
        """Undo all steps, and go on with another prompt if one is given."""
        if prompt is None:
            self.back(len(self.fed))
            return
        opening: dict[str, Any] = self.opening | {"prompt": prompt}
        with self._holding_interrupts():
            self.stepper.start(**opening)
            self.opening, self.fed, self._positions, self.assignments, self._kept = opening, [], [], {}, {}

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

    def computed(self, name: str) -> np.ndarray:
        """Return a tensor as the last step computed it, before anything was assigned to it."""
        view = self.tensors([name])[name]
        return self._replaced.get(name, view.array())

    def assign(self, values: Mapping[str, View]) -> Step:
        """Put values in place of the last step's own. It runs again, unless they are all of the cache that it left."""
        last, own = self.last, self.tensors(values)
        fitted = {name: np.array(conform(view, own[name].element, own[name].shape)) for name, view in values.items()}
        for token in fitted.get("input_ids", np.empty(0)).flat:
            self.stepper.token_id(token)
        earlier = self.assignments.get(last.index, {})
        with self._holding_interrupts():
            if all(map(KV_NAME.fullmatch, fitted)):
                self._assign_cache(fitted)
                self.assignments[last.index] = earlier | fitted
                return last
            self._rewind(1)
            self.assignments[last.index] = earlier | fitted
            try:
                return self._run(last.token_id if last.forced else None)
            except OvdebugError:
                self.assignments[last.index] = earlier
                self._run(last.token_id)
                self.stepper.steps[-1] = last
                raise

    def _rewind(self, count: int) -> None:
        self.stepper.rewind(count)
        del self.fed[len(self.stepper.steps) :], self._positions[len(self.stepper.steps) :]
        self._kept = {}

    def _run(self, force: int | str | None, wanted: Collection[str] = ()) -> Step:
        self._kept, self._replaced, self._seen, self._bytes = {}, {}, [], 0
        self._wanted, self.non_finite = {*wanted}, None
        try:
            step = self.stepper.step(force)
        except BaseException:
            self._kept = {}
            raise
        self.fed.append(self._ids)
        self._positions.append(self._appended)
        self.names = self._seen
        assigned = self.assignments.get(step.index, {})
        self._assign_cache({name: values for name, values in assigned.items() if KV_NAME.fullmatch(name)})
        return step

    def _see(self, event: Event) -> None:
        if self._interrupted and self._may_abandon:
            raise KeyboardInterrupt
        if (values := self.assignments.get(event.step, {}).get(event.name)) is not None:
            self._replaced[event.name] = event.array
            event.assign(values)
        if event.name in ("input_ids", "inputs_embeds"):
            self._ids = event.array[0].tolist() if event.name == "input_ids" else list(event.token_ids or ())
            assert event.positions
            self._appended = range(event.positions[0], event.positions[-1] + 1)
        self._seen.append(event.name)
        self._bytes += event.array.nbytes
        if self._bytes <= KEPT_BYTES or event.kind != "layer" or event.name in self._wanted:
            self._kept[event.name] = event.view
        if self.non_finite is None:
            try:
                self._nan_check(event)
            except NonFiniteError as error:
                self.non_finite = error.with_traceback(None)

    def _cached(self, name: str) -> View | None:
        if not KV_NAME.fullmatch(name):
            return None
        block, part = cache_part(name)
        return View.of_array(getattr(self.stepper.kv(block), part))

    def _assign_cache(self, values: Mapping[str, np.ndarray]) -> None:
        for name, new in values.items():
            block, part = cache_part(name)
            own = getattr(self.stepper.kv(block), part).copy()
            self.stepper.assign_kv(block, **{part: new})
            self._replaced.setdefault(name, own)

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


def cache_part(name: str) -> tuple[int, str]:
    """Return the block and the part that a name such as kv.3.key stands for."""
    _, block, part = name.split(".")
    return int(block), part
