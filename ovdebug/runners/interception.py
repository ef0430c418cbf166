"""Catching every way in which Python runs an inference request.

The patches go on the binding's own classes, below `ov.InferRequest`. There all inputs are tensors already, and a
method that was bound before the block is caught too. They are removed when the last observer leaves.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from openvino._pyopenvino import AsyncInferQueue, InferRequest

from ovdebug.errors import OvdebugWarning
from ovdebug.runners.unheard import is_busy, unheard
from ovdebug.tensors.convert import raw_array


class Observer(Protocol):
    # Whether it may change what the program gets.
    assigns: bool

    def wants(self, request: Any, owner: Any) -> bool: ...

    def before(self, request: Any, tensors: list[Any]) -> tuple[Any, dict[int, Any]]:
        """Return a token for `after`, and the tensors to use in place of some inputs."""

    def after(self, request: Any, token: Any, results: dict[Any, np.ndarray] | None) -> None: ...

    def failed(self, token: Any, error: BaseException) -> None: ...

    def reset(self, request: Any) -> None: ...

    def alias(self, request: Any, same: Any) -> None:
        """A queue's callback gets another object for the request."""


@dataclass(slots=True)
class _Inference:
    """An inference whose outputs have not been shown yet."""

    request: Any
    tokens: list[tuple[Observer, Any]] = field(default_factory=list)
    # The caller's own tensors, to be bound again once those that stood in for them have been used.
    displaced: dict[int, Any] = field(default_factory=dict)


_lock = threading.RLock()
_observers: list[Observer] = []
_originals: dict[tuple[type, str], Any] = {}
# By request or queue, then by slot. Callbacks take their inference out; `wait` finishes whatever is left.
_pending: dict[Any, dict[int, _Inference]] = {}
_errors: dict[Any, BaseException] = {}
_with_callback: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Tell the observer of each inference until the block ends."""
    with _lock:
        if not _observers:
            for (owner, name), patch in _PATCHES.items():
                _originals[owner, name] = vars(owner)[name]
                setattr(owner, name, patch)
        _observers.append(observer)
    try:
        yield
        for target in {*_pending, *_errors}:
            if target in _errors or any(o is observer for i in _slots(target) for o, _ in i.tokens):
                target.wait_all() if isinstance(target, AsyncInferQueue) else target.wait()
    finally:
        with _lock:
            _observers.remove(observer)
            if not _observers:
                for (owner, name), original in _originals.items():
                    setattr(owner, name, original)
                _pending.clear()
                _errors.clear()


def refresh(results: dict[Any, np.ndarray], port: Any, tensor: Any) -> None:
    """Make the arrays that `infer` is about to return show an output's new values."""
    if results[port].dtype.kind in "US":
        results[port] = tensor.str_data if results[port].dtype.kind == "U" else tensor.bytes_data
    else:
        results[port][...] = raw_array(tensor)


def _slots(target: Any) -> list[_Inference]:
    return list(_pending.get(target, {}).values())


def _begin(request: Any, owner: Any, inputs: Any) -> tuple[_Inference | None, Any]:
    observers = [] if is_busy() else [o for o in _observers if o.wants(request, owner)]
    if not observers:
        return None, inputs
    if not isinstance(inputs, dict):
        request.set_input_tensor(inputs)
    for key, tensor in inputs.items() if isinstance(inputs, dict) else ():
        request.set_input_tensor(key, tensor) if isinstance(key, int) else request.set_tensor(key, tensor)
    inference = _Inference(request)
    own = [request.get_input_tensor(index) for index in range(len(request.model_inputs))]
    tensors = list(own)
    with unheard():
        for observer in observers:
            token, changed = observer.before(request, tensors)
            inference.tokens.append((observer, token))
            tensors = [changed.get(index, tensor) for index, tensor in enumerate(tensors)]
    for index, tensor in enumerate(tensors):
        if tensor is not own[index]:
            inference.displaced[index] = own[index]
            request.set_input_tensor(index, tensor)
    return inference, {}


def _rebind(inference: _Inference) -> None:
    while inference.displaced:
        inference.request.set_input_tensor(*inference.displaced.popitem())


def _fail(inference: _Inference, error: BaseException) -> None:
    _rebind(inference)
    with ExitStack() as stack:  # One may raise the error of a hook in the place of this one.
        for observer, token in inference.tokens:
            stack.callback(observer.failed, token, error)


def _end(inference: _Inference | None, results: dict[Any, np.ndarray] | None = None) -> None:
    if inference is None:
        return
    try:
        with unheard():
            for observer, token in inference.tokens:
                if observer in _observers:
                    observer.after(inference.request, token, results)
    finally:
        _rebind(inference)


def _take(target: Any, slot: int) -> _Inference | None:
    with _lock:
        slots = _pending.get(target, {})
        inference = slots.pop(slot, None)
        if not slots:
            _pending.pop(target, None)
        return inference


def _end_all(target: Any) -> None:
    for slot in list(_pending.get(target, {})):
        _end(_take(target, slot))
    if (error := _errors.pop(target, None)) is not None:
        raise error


def _end_in_callback(target: Any, slot: int) -> None:
    try:
        _end(_take(target, slot))
    except BaseException as error:  # Raised here, it would lose its type or abort the process.
        _errors.setdefault(target, error)


def _start(target: Any, slot: int, inference: _Inference | None, start: Callable[[], None]) -> None:
    if inference is None:
        return start()
    with _lock:
        _pending.setdefault(target, {})[slot] = inference
    try:
        start()
    except BaseException as error:
        _take(target, slot)
        _fail(inference, error)
        raise


def _infer(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    inference, inputs = _begin(self, self, inputs)
    try:
        results = _originals[InferRequest, "infer"](self, inputs, *args, **kwargs)
    except BaseException as error:
        if inference:
            _fail(inference, error)
        raise
    _end(inference, results)
    return results


def _start_async(self: Any, inputs: Any, userdata: Any) -> None:
    if self in _pending:
        _wait(self)
    inference, inputs = _begin(self, self, inputs)
    _start(self, 0, inference, lambda: _originals[InferRequest, "start_async"](self, inputs, userdata))


def _wait(self: Any) -> None:
    try:
        _originals[InferRequest, "wait"](self)
    except RuntimeError as error:
        if inference := _take(self, 0):
            _fail(inference, error)
        raise
    _end_all(self)


def _wait_for(self: Any, timeout: int) -> bool:
    if done := _originals[InferRequest, "wait_for"](self, timeout):
        _end_all(self)
    return done


def _set_callback(self: Any, callback: Callable[[Any], object], userdata: Any) -> None:
    request = weakref.ref(self)  # The request holds its callback, in C++, where no cycle is collected.

    def show_then_call(userdata: Any) -> None:
        _end_in_callback(request(), 0)
        callback(userdata)

    _originals[InferRequest, "set_callback"](self, show_then_call, userdata)


def _reset_state(self: Any) -> None:
    _originals[InferRequest, "reset_state"](self)
    for observer in () if is_busy() else list(_observers):
        if observer.wants(self, self):
            observer.reset(self)


def _queue_start_async(self: Any, inputs: Any, userdata: Any) -> None:
    slot = self.get_idle_request_id()
    inference, inputs = _begin(self[slot], self, inputs)
    if inference and self not in _with_callback and any(one.assigns for one, _ in inference.tokens):
        note = (
            "This queue's callback, if it has one, was set before watch began, so it runs before the output hooks "
            "and does not see what they assign. Call set_callback inside the block."
        )
        warnings.warn(note, OvdebugWarning, stacklevel=3)
    _start(self, slot, inference, lambda: _originals[AsyncInferQueue, "start_async"](self, inputs, userdata))


def _queue_idle_id(self: Any) -> int:
    # The slot is about to be given new inputs, so this is the last moment for its outputs.
    slot = _originals[AsyncInferQueue, "get_idle_request_id"](self)
    _end(_take(self, slot))
    if (error := _errors.pop(self, None)) is not None:
        raise error
    return slot


def _queue_wait_all(self: Any) -> None:
    _originals[AsyncInferQueue, "wait_all"](self)
    _end_all(self)


def _queue_set_callback(self: Any, callback: Callable[[Any, Any], object]) -> None:
    queue = weakref.ref(self)
    _with_callback.add(self)

    def show_then_call(request: Any, userdata: Any) -> None:
        # The callback is not told its slot, but each slot has output tensors of its own.
        for slot, inference in list(_pending.get(queue(), {}).items()):
            if _same_request(inference.request, request):
                for observer, _ in inference.tokens:
                    observer.alias(inference.request, request)
                _end_in_callback(queue(), slot)
        callback(request, userdata)

    _originals[AsyncInferQueue, "set_callback"](self, show_then_call)


def _same_request(one: Any, other: Any) -> bool:
    try:
        with unheard():
            first, second = (raw_array(request.get_output_tensor(0)) for request in (one, other))
    except RuntimeError:  # A slot that is still running is not the one that has finished.
        return False
    return bool(first.ctypes.data == second.ctypes.data)


_PATCHES: dict[tuple[type, str], Callable[..., Any]] = {
    (InferRequest, "infer"): _infer,
    (InferRequest, "start_async"): _start_async,
    (InferRequest, "wait"): _wait,
    (InferRequest, "wait_for"): _wait_for,
    (InferRequest, "set_callback"): _set_callback,
    (InferRequest, "reset_state"): _reset_state,
    (AsyncInferQueue, "start_async"): _queue_start_async,
    (AsyncInferQueue, "get_idle_request_id"): _queue_idle_id,
    (AsyncInferQueue, "wait_all"): _queue_wait_all,
    (AsyncInferQueue, "set_callback"): _queue_set_callback,
}
