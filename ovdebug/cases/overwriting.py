"""Noticing that a script reads an output after a later inference has written over it.

An array that shares a request's memory is handed out as a subclass that tells when it is read. One view that is kept
and read after every inference is right. It is stale only once the script has asked for that output again.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino as ov
from openvino._pyopenvino import InferRequest

from ovdebug.cases.folder import OVERWRITTEN, Entry
from ovdebug.cases.recording import Recording
from ovdebug.checks.sampling import spread
from ovdebug.graph.ir import port_name
from ovdebug.runners.patching import patch, replace_member, script_line
from ovdebug.runners.unheard import is_busy

_READING = (
    *("argmax", "argmin", "argsort", "argpartition", "astype", "copy", "flatten", "item", "tolist", "tobytes", "take"),
    *("dot", "round", "nonzero", "__float__", "__int__", "__bool__", "__repr__", "__str__", "__reduce_ex__"),
    *("__copy__", "__deepcopy__"),
)
# One or two are what variables hold anyway. So many stale outputs from one line are kept on purpose.
_KEPT = 3
_STAMPED = 64
_UNSEEN = {"read": None, "changed": None}


@dataclass(eq=False)
class _Outputs:
    """Of one request: its inferences so far, the latest whose output the script has looked into, and what is held."""

    report: Callable[["_Fetch", dict[str, Any]], None]
    pipeline: int
    inferences: int = 0
    line: str | None = None
    viewed: dict[str, int] = field(default_factory=dict)
    unstamped: list[weakref.ref[Any]] = field(default_factory=list)
    held: "weakref.WeakSet[_Fetch]" = field(default_factory=weakref.WeakSet)

    def report_unread(self, name: str, inference: int) -> None:
        """Native code reads unseen. So an array may yet be read that nothing was seen to, and that outlives a later."""
        for one in [*self.held]:
            if (
                one.name == name
                and one.inference < inference
                and not one.is_read
                and one.view
                and one.view() is not None
            ):
                self.report(one, _UNSEEN)


@dataclass(eq=False)
class _Fetch:
    outputs: _Outputs
    name: str
    inference: int
    line: str | None
    view: weakref.ref[Any] | None = None
    is_read: bool = False

    def check(self, values: np.ndarray, stamp: np.ndarray | None, is_tensor: bool = False) -> None:
        """A tensor is also stale beside a later one that has not been looked into yet."""
        later = (one.name == self.name and one.inference > self.inference for one in [*self.outputs.held] if is_tensor)
        is_stale = stamp is not None and (self.outputs.viewed.get(self.name, 0) > self.inference or any(later))
        if stamp is not None and is_stale and not is_busy():
            now = _stamp(values)
            same = now == stamp if now.shape == stamp.shape else np.zeros(stamp.shape, bool)
            if not (same | (stamp != stamp)).all():
                self.outputs.report(self, {"read": script_line(), "changed": float(1 - same.mean())})


class _View(np.ndarray):
    fetch: _Fetch | None = None
    stamp: np.ndarray | None = None

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, _View) and (fetch := parent.fetch) and np.may_share_memory(_bare(self), _bare(parent)):
            self.fetch = fetch
            fetch.check(_bare(parent), parent.stamp)
            fetch.outputs.unstamped += [weakref.ref(self)] * (fetch.inference == fetch.outputs.inferences)

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return item if isinstance(item, _View) and item.fetch else _read(self)[key]

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_read(args), **_read(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_read(args), **_read(kwargs))


def _reading(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(_read(self), name)(*args, **kwargs)


for _name in _READING:
    setattr(_View, _name, _reading(_name))


def _bare(view: np.ndarray) -> np.ndarray:
    return np.ndarray.view(view, np.ndarray)


def _read(value: Any) -> Any:
    """Return arguments with plain arrays in the place of views."""
    if isinstance(value, _View):
        if value.fetch:
            value.fetch.is_read = True
            value.fetch.check(_bare(value), value.stamp)
        return _bare(value)
    if isinstance(value, list | tuple):
        return [*map(_read, value)] if isinstance(value, list) else (*map(_read, value),)
    return {key: _read(item) for key, item in value.items()} if isinstance(value, dict) else value


def _stamp(values: np.ndarray) -> np.ndarray:
    return values.flat[spread(values.size, _STAMPED)]


class OutputViews:
    """`identify` gives the same object for all that stand for one request."""

    def __init__(self, recording: Callable[[], Recording], identify: Callable[[Any], Any]) -> None:
        self._identify = identify
        self._recording, self._data = recording, vars(ov.Tensor)["data"]
        self._outputs: weakref.WeakKeyDictionary[Any, _Outputs] = weakref.WeakKeyDictionary()
        # For each output tensor that the script holds: how it got it, and its stamp.
        self._tensors: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._reported: set[tuple[int, int, str | None, bool]] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("get_tensor", "get_output_tensor"):
                patch(stack, InferRequest, name, self._get_tensor)
            tensors = property(lambda one: [*map(one.get_output_tensor, range(len(one.model_outputs)))])
            replace_member(stack, InferRequest, "output_tensors", tensors)
            replace_member(stack, ov.Tensor, "data", property(self._get_data, doc=self._data.__doc__))
            yield

    def finish(self) -> None:
        for outputs in [*self._outputs.values()]:
            for name, inference in outputs.viewed.items():
                outputs.report_unread(name, inference)

    def overwriting(self, request: Any, pipeline: int) -> None:
        """An inference is about to start. Stamp what the script still holds of the last one."""
        outputs = self._outputs.setdefault(self._identify(request), _Outputs(self._report, pipeline))
        for held in (one for ref in outputs.unstamped if (one := ref()) is not None):
            if isinstance(held, _View):
                held.stamp = _stamp(_bare(held))
            else:
                self._tensors[held][1] = _stamp(self._data.fget(held))
        outputs.unstamped.clear()
        outputs.pipeline, outputs.inferences, outputs.line = pipeline, outputs.inferences + 1, script_line()
        lines: dict[tuple[str, str | None], set[int]] = {}
        for fetch in [*outputs.held][: 4 * _KEPT * len(request.model_outputs)]:
            lines.setdefault((fetch.name, fetch.line), set()).add(fetch.inference)
            if len(lines[fetch.name, fetch.line]) == _KEPT:
                self._report(fetch, _UNSEEN)

    def returned(self, request: Any, results: dict[Any, np.ndarray] | None) -> None:
        """`infer` gives copies, unless it is told to share its outputs."""
        for index, (port, values) in enumerate([*(results or {}).items()]):
            if results and values.base is not None and values.dtype.kind not in "US":
                results[port] = _view(values, self._fetched(request, port_name(port, index, "output")))

    def _fetched(self, request: Any, name: str) -> _Fetch:
        outputs = self._outputs[self._identify(request)]
        fetch = _Fetch(outputs, name, outputs.inferences, script_line())
        outputs.held.add(fetch)
        return fetch

    def _get_tensor(self, name: str, original: Callable[..., Any], request: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensor = original(request, *args, **kwargs)
        if self._identify(request) in self._outputs and self._recording().is_on:
            with self._recording().own_work():
                output = _output_name(request, next(iter((*args, *kwargs.values())), 0))
                if output and type(tensor) is ov.Tensor and tensor.element_type != ov.Type.string:
                    self._tensors[tensor] = [self._fetched(request, output), None]
                    self._outputs[self._identify(request)].unstamped.append(weakref.ref(tensor))
        return tensor

    def _get_data(self, tensor: Any) -> np.ndarray:
        values = self._data.fget(tensor)
        if is_busy() or (known := self._tensors.get(tensor)) is None:
            return values
        known[0].check(values, known[1], True)
        return _view(values, known[0])

    def _report(self, fetch: _Fetch, seen: dict[str, Any]) -> None:
        recording, outputs = self._recording(), fetch.outputs
        if (key := (id(recording), outputs.pipeline, fetch.line, bool(seen["read"]))) not in self._reported:
            self._reported.add(key)
            with recording.own_work():
                arguments = {"output": fetch.name, "taken": fetch.line, "overwritten": outputs.line, **seen}
                recording.write(Entry(outputs.pipeline, OVERWRITTEN, arguments, True, line=fetch.line))


def _output_name(request: Any, key: Any) -> str | None:
    """A key is an index, a name or a port, and may be an input's."""
    for index, port in enumerate(request.model_outputs):
        if key in port.get_names() if isinstance(key, str) else key == (index if isinstance(key, int) else port):
            return port_name(port, index, "output")
    return None


def _view(values: np.ndarray, fetch: _Fetch) -> np.ndarray:
    view = values.view(_View)
    view.fetch, fetch.view, viewed = fetch, weakref.ref(view), fetch.outputs.viewed
    viewed[fetch.name] = max(viewed.get(fetch.name, 0), fetch.inference)
    weakref.finalize(view, fetch.outputs.report_unread, fetch.name, fetch.inference).atexit = False
    fetch.outputs.unstamped += [weakref.ref(view)] * (fetch.inference == fetch.outputs.inferences)
    return view
