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
from ovdebug.tensors.convert import assign, pass_through

OP_TYPE = "OvdebugTap"
OP_SET = "extension"

# Takes the number of a tap and copies of its values. Returns new values by input number.
Listener = Callable[[int, list[np.ndarray]], dict[int, np.ndarray]]

# GenAI keeps the first op class that it is given for the life of the process, so the class and the
# switchboards that it finds must outlive a reload of this module.
_shared: Any = sys.modules.setdefault("_ovdebug_taps", types.ModuleType("_ovdebug_taps"))


class Switchboard:
    """Connects the taps of one model to a listener. Without a listener they pass values through.

    It owns the taps, and every copy that OpenVINO makes of them. A model that outlives it fails when it is run.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.ops: list[OvdebugTap] = []
        self._error: BaseException | None = None
        self._number = str(next(_shared.numbers))
        _shared.boards[self._number] = self

    # Whether a listener's error ends the inference at once. Otherwise it runs to its end, with no more listening.
    fails_inference = True

    def key(self, tap: int) -> str:
        return f"{self._number}:{tap}"

    def abort(self, error: BaseException) -> None:
        """Fail the inference at its next tap."""
        self._error = self._error or error

    def take_error(self) -> BaseException | None:
        """Return what a listener raised, which OpenVINO reports only as a RuntimeError."""
        error, self._error = self._error, None
        return error

    def pass_on(self, tap: int, arrays: list[np.ndarray], outputs: Sequence[Any]) -> bool:
        try:
            if self.listener and self._error is None and (changes := self.listener(tap, arrays)):
                for number, values in changes.items():
                    assign(outputs[number], values)
        except BaseException as error:
            self.abort(error)
        finally:
            del outputs  # The tensors die with the call, so no frame that a traceback keeps may hold one.
        return self._error is None or not self.fails_inference


class OvdebugTap(ov.Op):
    """The Python half of an op. The native half lasts as long as this one, or as any model that has it."""

    def __init__(self, inputs: Sequence[Any] | None = None, key: str = "") -> None:
        self._attributes = {"key": key}
        self._stand_in: Any = None
        self._board: Callable[[], Switchboard | None] = lambda: None
        self._tap = 0
        # The native half holds its first argument. Given `self`, as is usual, the two would hold each other and all the
        # weights before them for good. It may let go without the GIL, so it gets an object that is never freed.
        super().__init__(Ellipsis, inputs)
        _shared.unowned.add(self)
        self._join_board()

    def get_type_info(self) -> Any:
        return ov.DiscreteTypeInfo(OP_TYPE, OP_SET)

    def validate_and_infer_types(self) -> None:
        self.set_output_size(self.get_input_size())
        for number in range(self.get_input_size()):
            self.set_output_type(number, self.get_input_element_type(number), self.get_input_partial_shape(number))

    def clone_with_new_inputs(self, new_inputs: Sequence[Any]) -> Any:
        board = self._board()
        if board is None or board.listener is None:
            return type(self)(new_inputs, self._attributes["key"])
        # In mid-inference the plugin clones an op at every step, only to read its output shapes. Python ops are slow
        # to make and the board keeps them, so it gets the input itself, which has the same shape, or always one op.
        if len(new_inputs) == 1:
            return new_inputs[0].get_node()
        if self._stand_in is None:
            self._stand_in = type(self)(new_inputs, self._attributes["key"])
        self._stand_in.set_arguments(new_inputs)
        return self._stand_in

    def visit_attributes(self, visitor: Any) -> bool:
        visitor.on_attributes(self._attributes)
        self._join_board()  # An op that is read from an IR learns its key here.
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
        board = self._board()
        if len(inputs) == 1:  # Nearly every tap. It spares them the loop.
            arrays = [pass_through(inputs[0], outputs[0])]
        else:
            arrays = [pass_through(inputs[number], outputs[number]) for number in range(len(inputs))]
        try:
            return board is None or board.pass_on(self._tap, arrays, outputs)
        finally:
            del outputs, inputs

    def _join_board(self) -> None:
        number, _, tap = self._attributes["key"].partition(":")
        if self in _shared.unowned and (board := _shared.boards.get(number)) is not None:
            self._board, self._tap = weakref.ref(board), int(tap)
            board.ops.append(self)
            _shared.unowned.remove(self)


if not hasattr(_shared, "op"):
    _shared.op, _shared.boards, _shared.numbers = OvdebugTap, weakref.WeakValueDictionary(), itertools.count()
    # Ops that know no board yet. OpenVINO holds only their native halves.
    _shared.unowned = set()
    _shared.extension = None


def extension() -> Any:
    """Return the extension that lets a Core read an IR with taps. Releases before 2025.0 have no such class."""
    if _shared.extension is None:
        _shared.extension = ov.OpExtension(_shared.op)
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
