"""Events for the inference requests of code that we do not own."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.graph.ir import port_name
from ovdebug.runners import interception
from ovdebug.runners.devices import effective_properties
from ovdebug.runners.patching import is_called_by_ovdebug, patch
from ovdebug.tensors.convert import as_view, assign, to_tensor
from ovdebug.traces.event import Event, Hook, Kind, Run, as_hooks, emit, finish
from ovdebug.traces.patterns import Patterns, as_patterns

# A tapped model fails once its board is gone, and a request of it may be used at any later time.
_boards: list[Any] = []


@dataclass(slots=True)
class _Model:
    """The steps of one compiled model. Holding its port keeps the address that identifies it from being reused."""

    port: Any
    label: str | None
    run: Run
    steps: int = 0


@dataclass(eq=False)
class Watcher:
    """`only` is as in `watch`, or a function that tells the requests that are wanted."""

    hooks: Sequence[Hook]
    only: Any
    models: dict[int, _Model] = field(default_factory=dict)
    # Callbacks come on OpenVINO's threads; hooks need not be thread-safe.
    lock: threading.RLock = field(default_factory=threading.RLock)
    # The taps of each model that has any.
    boards: dict[int, tuple[Any, list[Any]]] = field(default_factory=dict)
    assigns = True

    def connect(self, port: Any, board: Any, points: list[Any]) -> None:
        """Emit the layers of the compiled model that has this first output."""
        self.boards[hash(port)] = board, points

    def wants(self, request: Any, owner: Any) -> bool:
        if isinstance(self.only, ov.CompiledModel):
            return bool(self.only.outputs[0] == request.model_outputs[0])
        return self.only(request) if inspect.ismethod(self.only) else self.only is None or self.only is owner

    def before(self, request: Any, tensors: list[Any]) -> tuple[Any, dict[int, Any]]:
        with self.lock:
            model = self._model(request)
            moment = model.label, model.run, model.steps
            model.steps += 1
            changed = {}
            if tapped := self.boards.get(hash(model.port)):
                tapped[0].listener = partial(self._show_layers, moment, tapped[1])
            for index, (port, tensor) in enumerate(zip(request.model_inputs, tensors, strict=True)):
                if event := self._emit(moment, "input", port_name(port, index), tensor, False):
                    changed[index] = to_tensor(event.view)
            return moment, changed

    def after(self, request: Any, moment: Any, results: dict[Any, np.ndarray] | None) -> None:
        self._raise_from_taps()
        ports = request.model_outputs
        with self.lock:
            for index, port in enumerate(ports):
                tensor = request.get_output_tensor(index)
                if event := self._emit(
                    moment, "output", port_name(port, index, "output"), tensor, index == len(ports) - 1
                ):
                    assign(tensor, event.array)
                    if results is not None:
                        interception.refresh(results, port, tensor)

    def failed(self, moment: Any, error: BaseException) -> None:
        self._raise_from_taps()

    def _raise_from_taps(self) -> None:
        for board, _ in self.boards.values():
            if own := board.take_error():
                raise own from None

    def alias(self, request: Any, same: Any) -> None:
        pass

    def _show_layers(self, moment: Any, points: list[Any], tap: int, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        changes: dict[int, np.ndarray] = {}
        with self.lock:
            for layer in points[tap].layers if arrays[0].size else ():
                if event := self._emit(moment, layer.kind, layer.name, changes.get(0, arrays[0]), False):
                    changes[0] = event.array
        return changes

    def reset(self, request: Any) -> None:
        with self.lock:
            model = self._model(request)
            if model.steps:
                model.run, model.steps = replace(model.run, number=model.run.number + 1), 0

    def _model(self, request: Any) -> _Model:
        port = request.model_outputs[0]
        if hash(port) not in self.models:
            label = f"model{len(self.models)}" if self.models else None
            first = next(iter(self.models.values()), None)
            run = (
                first.run if first else Run("watch", properties=effective_properties(request.get_compiled_model(), {}))
            )
            self.models[hash(port)] = _Model(port, label, run)
        return self.models[hash(port)]

    def _emit(self, moment: Any, kind: Kind, name: str, tensor: Any, ends_step: bool) -> Event | None:
        label, run, step = moment
        view = as_view(tensor)
        event = Event(kind, name, step, np.array(view.array()), run, model=label, ends_step=ends_step)
        event.element = view.element
        return event if emit(self.hooks, event) else None


@contextmanager
def watch(*hooks: Hook, only: Any = None, taps: Patterns = ()) -> Iterator[None]:
    """Give the hooks each input and output of every inference that runs in the block.

    `only` limits them to one `InferRequest`, `CompiledModel` or `AsyncInferQueue`. Steps count each model's
    inferences, from 0 again after `reset_state`. A model that is compiled in the block shows its `taps` too.
    """
    if only is not None and not isinstance(only, ov.InferRequest | ov.CompiledModel | ov.AsyncInferQueue):
        raise OvdebugError(f"`only` takes an InferRequest, a CompiledModel or an AsyncInferQueue, not {only!r}.")
    watcher = Watcher(as_hooks(hooks), only)
    with ExitStack() as stack:
        if patterns := as_patterns(taps):
            patch(stack, ov.Core, "compile_model", partial(_compile_tapped, watcher, patterns))
            stack.callback(_mute, watcher)
        stack.enter_context(interception.observing(watcher))
        yield
    if patterns and not watcher.boards:
        raise OvdebugError("watch has tapped no layer, since no model was compiled in its block. Compile it in there.")
    if not any(model.steps or model.run.number for model in watcher.models.values()):
        note = "watch saw no inference. GenAI's pipelines run in C++, out of its sight: use open_pipeline for them."
        warnings.warn(note, OvdebugWarning, stacklevel=3)
    finish(watcher.hooks)


def _compile_tapped(
    watcher: Watcher, patterns: Sequence[str], _: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    from ovdebug.runners.watch_layers import tap_in_place

    if is_called_by_ovdebug():
        return original(*args, **kwargs)
    bound = inspect.signature(original).bind(*args, **kwargs)
    board, points = tap_in_place(bound.arguments, patterns, str(bound.arguments.get("device_name") or "AUTO"))
    _boards.append(board)
    compiled = original(*bound.args, **bound.kwargs)
    watcher.connect(compiled.outputs[0], board, points)
    return compiled


def _mute(watcher: Watcher) -> None:
    for board, _ in watcher.boards.values():
        board.listener = lambda *_: {}
