"""Noting which file each compiled model came from, and what it was compiled with."""

import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import openvino as ov

from ovdebug.cases.folder import BUILD, COMPILED, Entry
from ovdebug.cases.inferences import InferenceListener
from ovdebug.cases.recording import Recording
from ovdebug.cases.secrets import without_secrets
from ovdebug.errors import OvdebugError
from ovdebug.runners import interception
from ovdebug.runners.devices import effective_properties, property_name, property_text
from ovdebug.runners.patching import is_called_by_ovdebug, patch, script_line
from ovdebug.runners.watch import Watcher
from ovdebug.text import visible
from ovdebug.traces.event import Hook


@dataclass
class _Compiled:
    """Holding a port keeps the model's identifying address from being reused. Without `built`, it is ovdebug's."""

    port: Any
    built: Entry | None
    recording: Recording | None = None


class CompiledModels:
    def __init__(self, recording: Callable[[], Recording], taps: Sequence[str], hooks: Sequence[Hook]) -> None:
        self._recording, self._taps = recording, taps
        self._watcher = Watcher(hooks, self._is_scripts) if hooks else None
        self.inferences = InferenceListener(recording, self._build_of)
        # For each model that was read, by identity: its file, and its outline at that time.
        self._read: dict[int, tuple[str, object]] = {}
        self._compiled: dict[int, _Compiled] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            patch(stack, ov.Core, "read_model", self._read_model)
            for name in ("compile_model", "import_model"):
                patch(stack, ov.Core, name, self._compile)
            if self._watcher:
                stack.enter_context(interception.observing(self._watcher))
            stack.enter_context(self.inferences.attached())
            yield

    def _read_model(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = original(*args, **kwargs)
        with self._recording().own_work():
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            path, weights = _ir_path(given["model"]), given.get("weights")
            is_beside = weights is None or (_is_path(weights) and _absolute(weights) == f"{path[:-4]}.bin")
            if path and is_beside:
                self._read[id(model)] = path, _outline(model)
                weakref.finalize(model, self._read.pop, id(model), None)
        return model

    def _compile(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recording, entry, board = self._recording(), None, None
        work = partial(original, *args, **kwargs)
        with recording.own_work(), suppress(TypeError):  # OpenVINO says what is wrong with the arguments.
            bound = inspect.signature(original).bind(*args, **kwargs)
            if not is_called_by_ovdebug():
                entry = Entry(recording.new_pipeline(), BUILD, self._described(bound.arguments), line=script_line())
            if entry and self._watcher and self._taps and "model" in bound.arguments:
                board = self._tap(bound.arguments, entry.setup.device)
                work = partial(original, *bound.args, **bound.kwargs)
        compiled = work() if entry is None else recording.around(entry, work)[1]
        with recording.own_work():
            port = compiled.outputs[0]
            self._compiled[hash(port)] = _Compiled(port, entry and replace(entry, finished=True), recording)
            if self._watcher and board:
                self._watcher.connect(port, *board)
        return compiled

    def _described(self, given: dict[str, Any]) -> dict[str, Any]:
        model, device = given.get("model"), given.get("device_name") or "AUTO"
        path, outline = self._read.get(id(model), (_ir_path(model), None))
        properties = {property_name(key): _plain(value) for key, value in (given.get("config") or {}).items()}
        if properties.get("CACHE_DIR"):
            properties["CACHE_DIR"] = _absolute(properties["CACHE_DIR"])
        is_same = outline is None or outline == _outline(model)
        device = device if isinstance(device, str) else "GPU"  # A remote context.
        return {"kind": COMPILED, "model": path * is_same, "device": device, "properties": without_secrets(properties)}

    def _tap(self, arguments: dict[str, Any], device: str) -> Any:
        """Put a tapped copy in the model's place. Where that cannot be, say why."""
        from ovdebug.runners.watch_layers import tap_in_place

        try:
            return tap_in_place(arguments, self._taps, device)
        except OvdebugError as error:
            print(visible(f"ovdebug: {error}"), file=sys.stderr)
            return None

    def _is_scripts(self, request: Any) -> bool:
        known = self._compiled.get(hash(request.model_outputs[0]))
        return known is None or known.built is not None

    def _build_of(self, request: Any) -> Entry | None:
        """Return the entry of a request's model in the case that is being written."""
        recording, port = self._recording(), request.model_outputs[0]
        if (known := self._compiled.get(hash(port))) is None and not is_called_by_ovdebug():
            compiled = request.get_compiled_model()
            properties, devices = effective_properties(compiled, {}), compiled.get_property("EXECUTION_DEVICES")
            device = (devices if isinstance(devices, str) else devices[0]).strip("()")
            properties = {key: value for key, value in properties.items() if value not in ("dynamic", "-1.0")}
            arguments = {"kind": COMPILED, "model": "", "device": device, "properties": properties}
            known = self._compiled[hash(port)] = _Compiled(port, Entry(0, BUILD, arguments, finished=True))
        if known and known.built and known.recording is not recording:
            arguments = known.built.arguments | {"earlier": True}
            known.built = replace(known.built, pipeline=recording.new_pipeline(), arguments=arguments)
            known.recording = recording
            recording.write_whole(known.built)
        return known.built if known else None


def _outline(model: Any) -> object:
    """Return what most edits change. A new shape is none: the file's is tried."""
    return len(model.get_ops()), [port.get_element_type().to_string() for port in (*model.inputs, *model.outputs)]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _absolute(path: Any) -> str:
    return str(Path(path).absolute())


def _ir_path(model: Any) -> str:
    return _absolute(model) if _is_path(model) and str(model).lower().endswith(".xml") else ""


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {property_name(key): _plain(item) for key, item in value.items()}
    if isinstance(value, ov.properties.streams.Num):
        return {-1: "AUTO", -2: "NUMA"}.get(value.to_integer(), str(value.to_integer()))
    if isinstance(value, ov.properties.log.Level):
        return "LOG_" + {"NO": "NONE", "ERR": "ERROR"}.get(value.name, value.name)
    return value if isinstance(value, bool | int | float) else str(value) if _is_path(value) else property_text(value)
