"""Events for the inference requests of code that we do not own."""

import inspect
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.graph.ir import port_name
from ovdebug.runners import interception
from ovdebug.runners.devices import effective_properties
from ovdebug.tensors.convert import as_view, assign, to_tensor
from ovdebug.traces.event import Event, Hook, Kind, Run, as_hooks, emit, finish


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
        pass

    def alias(self, request: Any, same: Any) -> None:
        pass

    def _show_layers(self, moment: Any, points: list[Any], tap: int, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        with self.lock:
            for layer in points[tap].layers if arrays[0].size else ():
                self._emit(moment, layer.kind, layer.name, arrays[0], False)
        return {}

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
def watch(*hooks: Hook, only: Any = None) -> Iterator[None]:
    """Give the hooks each input and output of every inference that runs in the block.

    `only` limits them to one `InferRequest`, `CompiledModel` or `AsyncInferQueue`. Steps count each model's
    inferences, from 0 again after `reset_state`.
    """
    if only is not None and not isinstance(only, ov.InferRequest | ov.CompiledModel | ov.AsyncInferQueue):
        raise OvdebugError(f"`only` takes an InferRequest, a CompiledModel or an AsyncInferQueue, not {only!r}.")
    watcher = Watcher(as_hooks(hooks), only)
    with interception.observing(watcher):
        yield
    if not any(model.steps or model.run.number for model in watcher.models.values()):
        note = "watch saw no inference. GenAI's pipelines run in C++, out of its sight: use open_pipeline for them."
        warnings.warn(note, OvdebugWarning, stacklevel=3)
    finish(watcher.hooks)
