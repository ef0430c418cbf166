"""A Python op that shows values to a function in mid-inference, and passes on what it returns. CPU only."""

import itertools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.graph.ir import Port
from ovdebug.tensors.convert import assign, copy_tensor, to_numpy

OP_TYPE = "OvdebugTap"
OP_SET = "extension"

# Takes the number of a tap and copies of its values. Returns new values by input number.
Listener = Callable[[int, list[np.ndarray]], dict[int, np.ndarray]]

# GenAI keeps the first op class that it is given for the life of the process, so the class and the
# switchboards that it finds must outlive a reload of this module.
_shared: Any = sys.modules.setdefault("_ovdebug_taps", types.ModuleType("_ovdebug_taps"))


class Switchboard:
    """Connects the taps of one model to a listener. Without a listener they pass values through."""

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self._error: BaseException | None = None
        self._number = next(_shared.numbers)
        _shared.boards[self._number] = self

    def key(self, tap: int) -> str:
        return f"{self._number}:{tap}"

    def abort(self, error: BaseException) -> None:
        """Fail the inference at its next tap."""
        self._error = self._error or error

    def take_error(self) -> BaseException | None:
        """Return what a listener raised, which OpenVINO reports only as a RuntimeError."""
        error, self._error = self._error, None
        return error

    def pass_on(self, tap: int, outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
        # The tensors are the plugin's and die with the call: no frame that a traceback keeps may hold one.
        try:
            if self.listener and self._error is None:
                for number, values in self.listener(tap, [to_numpy(one).copy() for one in inputs]).items():
                    assign(outputs[number], values)
        except BaseException as error:
            self.abort(error)
        finally:
            del outputs, inputs
        return self._error is None


class OvdebugTap(ov.Op):
    """OpenVINO takes the op's type from the name of the class."""

    def __init__(self, inputs: Sequence[Any] | None = None, key: str = "") -> None:
        self._attributes = {"key": key}
        super().__init__(self, inputs)

    def validate_and_infer_types(self) -> None:
        self.set_output_size(self.get_input_size())
        for number in range(self.get_input_size()):
            self.set_output_type(number, self.get_input_element_type(number), self.get_input_partial_shape(number))

    def clone_with_new_inputs(self, new_inputs: Sequence[Any]) -> Any:
        return type(self)(new_inputs, self._attributes["key"])

    def visit_attributes(self, visitor: Any) -> bool:
        visitor.on_attributes(self._attributes)
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
        for number in range(len(inputs)):
            copy_tensor(inputs[number], outputs[number])
        board, tap = map(int, self._attributes["key"].split(":"))
        switchboard = _shared.boards.get(board)
        try:
            return switchboard is None or switchboard.pass_on(tap, outputs, inputs)
        finally:
            del outputs, inputs


if not hasattr(_shared, "op"):
    _shared.op, _shared.boards, _shared.numbers = OvdebugTap, weakref.WeakValueDictionary(), itertools.count()
    _shared.extension = ov.OpExtension(OvdebugTap)


def extension() -> Any:
    """Return the extension that lets a Core read an IR with taps."""
    return _shared.extension


def insert_tap(port: Port, key: str) -> Any:
    """Put a tap between a port and its consumers, and return the tap's output."""
    return splice(port.output, lambda source: _shared.op([source], key).output(0))


def splice(source: Any, build: Callable[[Any], Any]) -> Any:
    """Feed what `build` makes of an output to that output's readers. A model's output keeps its names."""
    targets = [target for target in source.get_target_inputs() if target.get_node().get_type_name() != "ShapeOf"]
    result = build(source)
    for target in targets:
        target.replace_source_output(result)
    if any(target.get_node().get_type_name() == "Result" for target in targets):
        names = source.get_names()
        source.get_tensor().set_names(set())
        result.get_tensor().set_names(names)
    return result
