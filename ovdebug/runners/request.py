"""An inference request of our own, with taps on the CPU and cuts on any device."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.errors import BuildFailed, OvdebugError, native_reason
from ovdebug.graph.cuts import insert_cuts
from ovdebug.graph.inline import Switchboard, insert_tap
from ovdebug.graph.ir import Graph
from ovdebug.graph.layers import Point, find_layers, group
from ovdebug.releases.release import Release
from ovdebug.runners.devices import Properties, compile_model, has_taps, is_cpu, is_npu, plugin_properties
from ovdebug.runners.npu import TEXT_EMBED
from ovdebug.tensors.convert import to_numpy, to_tensor
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.emulation import check_emulated, round_through

# Sees a value as the model computed it, and returns another to go on with, or None.
Visit = Callable[[Point, np.ndarray], np.ndarray | None]
# A flag or a mask of where to replace, and the values to put there.
Replacement = tuple[np.ndarray, np.ndarray]

_F32 = np.dtype(np.float32)


class TappedRequest:
    """Edits a graph's model so that its points can be visited, then compiles and runs it.

    Taps also run in an NPU's model that is `hosted`: one that its plugin has the CPU execute.
    """

    def __init__(
        self,
        graph: Graph,
        points: Sequence[Point],
        device: str,
        *,
        portable: bool = False,
        emulate: str | None = None,
        masked: bool = False,
        shifting: bool = False,
        hosted: bool = False,
    ) -> None:
        self.graph, self.points, self.device = graph, list(points), device
        self.portable = portable or not has_taps("CPU" if hosted else device)
        self._emulate = check_emulation(emulate, device)
        self._board = Switchboard()
        self._visit: Visit | None = None
        rounded = group([], [layer for layer in find_layers(graph) if layer.port.is_float]) if emulate else []
        visited = [] if self.portable else self.points
        self._taps = list({point.port: point for point in (*rounded, *visited)}.values())
        self._rounded = {point.port for point in rounded}
        sources = {point.port: insert_tap(point.port, self._board.key(i)) for i, point in enumerate(self._taps)}
        cut = self.points if self.portable else []
        flags = [_mask_shape(point) if masked else [] for point in cut]
        ends = insert_cuts(
            graph.model, [sources.get(point.port) or point.port.output for point in cut], flags, shifting
        )
        self.cuts = dict(zip(cut, ends, strict=True))
        self._bound: dict[Point, Replacement | None] = {}
        # What `shifting` cuts add to their values, in every pass until it is changed.
        self.shifts: Mapping[Point, np.ndarray] = {}
        self.compiled: Any = None
        self.native: Any = None
        # What `compile_when_fed` was given, and the shapes that it has last compiled for.
        self._fixing: tuple[Properties, Collection[str]] = {}, ()
        self._fixed: dict[str, tuple[int, ...]] = {}

    def compile(self, properties: Properties, model: Any = None) -> None:
        """Compile the edited model, or a reshaped copy of it."""
        if model is None:
            model = self.graph.model
            model.validate_nodes_and_infer_types()
        self.compiled = compile_model(model, self.device, properties, self.graph.path)
        if self.device == "CPU":
            # With one thread, the plugin raises nothing at a failed tap, and later passes leave a wrong cache.
            self._board.fails_inference = self.compiled.get_property("INFERENCE_NUM_THREADS") != 1
        self._inputs = self.compiled.inputs
        self._types = {name: node.op.get_element_type() for name, node in self.graph.inputs.items()}
        self._is_stateful = self.graph.is_stateful
        self._new_request()

    def compile_when_fed(self, properties: Properties, names: Collection[str]) -> None:
        """An NPU takes fixed shapes only. So compile for those that these inputs have, whenever they change."""
        self._fixing = properties, names
        if not names:
            self.compile(properties)

    def reset(self) -> None:
        """Forget all state. An NPU's request keeps some of it through `reset_state`."""
        if self.native is not None:
            self._new_request() if is_npu(self.device) and self._is_stateful else self.native.reset_state()

    def _new_request(self) -> None:
        self.native, self._bound = None, {}
        # The tensors of the inputs that must stay where they are, by index.
        self._resident: dict[int, Any] = {}
        try:
            self.native = self.compiled.create_infer_request()
        except RuntimeError as error:
            raise BuildFailed(f"Cannot run {self.graph.path} on {self.device}", error) from error

    def _fix_shapes(self, feed: Mapping[str, np.ndarray]) -> None:
        properties, names = self._fixing
        if (shapes := {name: feed[name].shape for name in names}) == self._fixed:
            return
        model, places = self.graph.model.clone(), {name: index for index, name in enumerate(self.graph.inputs)}
        try:
            # One value stands for any shape, until each cut's own is known.
            idle = {cut.value: [1] * len(point.dims or ()) for point, cut in self.cuts.items()}
            model.reshape(
                {at: ov.PartialShape([*x]) for at, x in (idle | {places[x]: shapes[x] for x in names}).items()}
            )
            model.reshape({cut.value: model.output(cut.own).get_partial_shape() for cut in self.cuts.values()})
        except RuntimeError as error:
            raise BuildFailed(f"Cannot give {self.graph.path} fixed shapes", error, "Use the CPU") from error
        self.compile(properties, model)
        self._fixed = shapes

    def run(
        self,
        feed: Mapping[str, np.ndarray],
        visit: Visit | None = None,
        preset: Mapping[Point, np.ndarray] | None = None,
        undo: Callable[[], None] = lambda: None,
    ) -> None:
        """Infer, visiting each point in turn. `preset` replaces values whatever the model computes; it needs cuts.

        With cuts, a replacement that `visit` returns costs another pass, after `undo` has put the state back.
        """
        replaced = {point: (np.array(False), values) for point, values in self.shifts.items()}
        replaced |= {point: (np.array(True), values) for point, values in (preset or {}).items()}
        self.infer(feed, replaced, None if self.portable else visit)
        for point in self.cuts if visit else ():
            if visit and (values := visit(point, self.own(point))) is not None:
                replaced[point] = np.array(True), values
                undo()
                self.infer(feed, replaced)

    def infer(
        self, feed: Mapping[str, np.ndarray], replaced: Mapping[Point, Replacement], visit: Visit | None = None
    ) -> None:
        """Run one pass."""
        self._fix_shapes(feed)
        self._visit, self._board.listener, failure = visit, self._listen, None
        try:
            for index, (name, element) in enumerate(self._types.items()):
                if name in feed:
                    self._set_input(index, to_tensor(feed[name], element))
            self._bind(replaced)
            self.native.infer(share_outputs=True, decode_strings=False)
        except RuntimeError as error:
            failure = error
        finally:
            self._visit = self._board.listener = None
        if (raised := self._board.take_error()) is not None:
            raise raised
        if failure is None:
            return
        if "KeyboardInterrupt" in str(failure):  # Python acts on Ctrl-C as it enters a tap, before any `try` of ours.
            raise KeyboardInterrupt
        raise OvdebugError(f"Running {self.graph.path} on {self.device} failed: {native_reason(failure)}.") from failure

    def output(self, index: int) -> np.ndarray:
        """Return one of the model's outputs. It shares memory with the request until the next pass."""
        return to_numpy(self.native.get_output_tensor(index))

    def own(self, point: Point) -> np.ndarray:
        """Return a copy of what the model computed at a cut, before any replacement."""
        return self.output(self.cuts[point].own).copy()

    def _set_input(self, index: int, tensor: Any) -> None:
        """In bf16, the CPU plugin starts a state from where its input was before the reset, as in Whisper's decoder."""
        if (old := self._resident.get(index)) is not None and old.shape == tensor.shape:
            tensor.copy_to(old)
            tensor = old
        elif self._is_stateful and tensor.element_type.is_real():
            self._resident[index] = tensor
        self.native.set_input_tensor(index, tensor)

    def _bind(self, replaced: Mapping[Point, Replacement]) -> None:
        for point, cut in self.cuts.items():
            wanted = replaced.get(point)
            if point in self._bound and self._bound[point] is wanted:
                continue
            flag, values = wanted or (self._blank(cut.flag), self._blank(cut.value))
            if not self._bound.get(point) or not np.array_equal(flag, self._bound[point][0]):  # type: ignore[index]
                self.native.set_input_tensor(cut.flag, to_tensor(flag, "boolean"))
            self.native.set_input_tensor(cut.value, to_tensor(values, point.element))
            self._bound[point] = wanted

    def _blank(self, index: int) -> np.ndarray:
        shape = self._inputs[index].get_partial_shape()
        sizes = [dim.get_length() if dim.is_static else 1 for dim in shape] if shape.rank.is_static else []
        return np.zeros(sizes, np.uint8)

    def _listen(self, tap: int, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        point, values = self._taps[tap], arrays[0]
        rounded = round_through(values, self._emulate) if self._emulate and point.port in self._rounded else None
        seen = declared(values if rounded is None else rounded, point.element)
        changed = self._visit(point, seen) if self._visit and point.layers else None
        result = rounded if changed is None else changed
        return {} if result is None else {0: result}


def open_stateless(
    graph: Graph,
    points: Sequence[Point],
    device: str,
    properties: Properties,
    emulate: str | None = None,
    shifting: bool = False,
) -> TappedRequest:
    """Return a request with cuts, for a model that is no decoder. An embedding model has the LLM mode's defaults."""
    is_open = is_npu(device) and any(node.op.get_partial_shape().is_dynamic for node in graph.inputs.values())
    options = plugin_properties(device, properties, copy_of=graph.model if TEXT_EMBED in properties else None)
    request = TappedRequest(graph, points, device, portable=True, emulate=emulate, shifting=shifting)
    request.compile_when_fed(options, [*graph.inputs] * is_open)
    return request


def declared(values: np.ndarray, element: str) -> np.ndarray:
    """Undo the CPU plugin's narrowing of integers and booleans. Floats stay as it computes them."""
    if values.dtype is _F32 and element == "f32":
        return values
    wanted = element_type(element)
    return values if wanted.kind == "float" else values.astype(wanted.dtype, copy=False)


def check_emulation(emulate: str | None, device: str, release: Release | None = None) -> str | None:
    if emulate and not is_cpu(device):
        raise OvdebugError(f"Emulating {emulate} runs on the CPU, not on {device}. Leave one of the two out.")
    if emulate and not has_taps(device, release):
        raise OvdebugError(f"Emulating {emulate} needs in-line taps, which come with OpenVINO 2026.2. Leave it out.")
    return check_emulated(emulate) if emulate else None


def _mask_shape(point: Point) -> list[int]:
    return [-1 if axis == point.token_axis else 1 for axis in range(len(point.dims or ()))]
