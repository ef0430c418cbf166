"""An IR with a cut at every layer: one compile, then recorded inputs replayed with any choice of layers replaced.

It uses built-in ops only, so it is the same on every device, and it knows nothing of what the inputs mean.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdebug.checks.routing import choice, favouring
from ovdebug.graph.ir import Graph, block, upstream
from ovdebug.graph.layers import Layer, Point, find_layers, group
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import (
    FULL_PRECISION,
    Properties,
    in_use,
    is_npu,
    settings_in_force,
    under_emulation,
)
from ovdebug.runners.paged import PagedDecoder
from ovdebug.runners.request import Visit, open_stateless
from ovdebug.runners.static import StaticDecoder, of_tokens
from ovdebug.traces.trace import Trace, TraceEntry

Expected = dict[Point, dict[Layer, np.ndarray]]


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """One inference on recorded inputs. The last pass of a step gives that step's outputs.

    Where a model keeps state, a pass may be the `count` rows from `first` of the `total` that its step has, and the
    first of them is at `position` in the sequence. Otherwise `total` is None. A pass that is `whole` has all rows of
    its step, and may hold values whose rows are no tokens, such as the keys of cross-attention.

    Of the rows from `middle[0]` to `middle[1]`, the reference has only an outline.
    """

    step: int
    inputs: dict[str, np.ndarray]
    total: int | None = None
    first: int = 0
    count: int = 0
    position: int = 0
    whole: bool = False
    middle: tuple[int, int] = (0, 0)

    @property
    def in_outline(self) -> bool:
        return self.middle[0] <= self.first < self.middle[1]

    @property
    def ends_step(self) -> bool:
        return self.total is None or self.first + self.count == self.total


Observer = Callable[[ForwardPass, Expected, Point, np.ndarray], None]


class Probe:
    """Points are known by `key`, which outlives a probe. `stepwise` is for a model that keeps a cache.

    `cuts` leaves all other layers uncut. Without any, a decoder can run on an NPU `as_genai` runs it, in the LLM mode.

    On the CPU in f32, where a small correction is not rounded away, it can also add to a layer's values.
    """

    def __init__(
        self,
        graph: Graph,
        device: str,
        properties: Properties,
        emulate: str | None,
        stepwise: bool,
        cuts: Collection[str] | None = None,
        as_genai: bool = False,
    ) -> None:
        self.graph, properties = graph, under_emulation(properties, emulate)
        self.points = [point for point in float_points(graph) if point.token_axis is not None or not stepwise]
        self.points = [point for point in self.points if cuts is None or key(point) in cuts]
        # A piece of a prompt would get the table of a shorter prompt, so it takes the reference's.
        self._by_length = _tables_by_length(self.points) if stepwise else []
        self._model: Decoder | _WholeModel
        shifting = device == "CPU" and properties == FULL_PRECISION and not emulate
        if not stepwise:
            self._model = _WholeModel(graph, self.points, device, properties, emulate, shifting)
        elif is_npu(device) and not as_genai:
            self.points = of_tokens(graph, self.points)
            self._model = StaticDecoder(graph, self.points, device, properties)
        elif properties.get("ATTENTION_BACKEND") == "PA":
            self._model = PagedDecoder(graph, self.points, device, properties, portable=True, emulate=emulate)
        else:
            self._model = Decoder(
                graph, self.points, device, properties, portable=True, emulate=emulate, shifting=shifting
            )
        self.properties = self._model.properties

    @property
    def compiled(self) -> Any:
        return self._model.request.compiled

    def run(
        self,
        passes: Sequence[ForwardPass],
        reference: Trace | None = None,
        assigned: Collection[str] = (),
        observe: Observer | None = None,
        shifts: Callable[[int], Mapping[str, np.ndarray]] = lambda _: {},
        after: Callable[[int], None] = lambda _: None,
    ) -> list[np.ndarray]:
        """Return the outputs of each step in turn, with the reference's values at the points of these keys.

        `shifts` and `after` get the number of each pass: for what to add to the points, and when it is done.
        """
        points = self.points if observe else [x for x in self.points if key(x) in assigned or x in self._by_length]
        outputs: dict[int, list[np.ndarray]] = {}
        self._model.truncate(0)
        for number, one in enumerate(passes):
            added = shifts(number)
            self._model.shift({point: added[key(point)] for point in self.points if key(point) in added})
            expected = expected_at(reference, one, points) if reference else {}
            preset = {point: stand_in(point, values) for point, values in expected.items() if key(point) in assigned}
            if not one.ends_step:
                preset |= {point: outermost(expected.pop(point)) for point in self._by_length if point in expected}
            visit = (lambda *seen, one=one, expected=expected: observe(one, expected, *seen)) if observe else None
            result = self._model.forward(one.inputs, visit, preset)
            outputs[one.step] = result if isinstance(result, list) else [result[0, 0]]
            after(number)
        return [values for step in outputs.values() for values in step]


class _WholeModel:
    """Any IR, behind the methods of a `Decoder` that the probe needs."""

    def __init__(
        self,
        graph: Graph,
        points: list[Point],
        device: str,
        properties: Properties,
        emulate: str | None,
        shifting: bool,
    ) -> None:
        self._outputs = len(graph.outputs)
        self.request = open_stateless(graph, points, device, properties, emulate, shifting)
        self.properties = in_use(settings_in_force(graph.model, self.request.compiled, device, properties), graph)

    def shift(self, shifts: Mapping[Point, np.ndarray]) -> None:
        self.request.shifts = shifts

    def truncate(self, length: int) -> None:
        self.request.reset()

    def forward(
        self, feed: Mapping[str, np.ndarray], visit: Visit | None, preset: Mapping[Point, np.ndarray]
    ) -> list[np.ndarray]:
        self.request.run(feed, visit, preset)
        return [self.request.output(index).copy() for index in range(self._outputs)]


def float_points(graph: Graph) -> list[Point]:
    points = group(layer for layer in find_layers(graph) if layer.kind == "layer" and layer.port.is_float)
    return [point for point in points if not all(layer.shared for layer in point.layers)]


def _tables_by_length(points: list[Point]) -> list[Point]:
    """Return the rotary tables that change with the last position of a pass, as those of Phi-3 do."""
    tables = [point for point in points if not block(key(point)) and point.port.node.module]

    def is_by_length(point: Point) -> bool:
        own = upstream(point.port.node, lambda port: port.node.role == "data" and not block(port.node.module or ""))
        return {"ReduceMax"} < {node.type for node in own} & {"ReduceMax", "Sin", "Cos"}

    return [*filter(is_by_length, tables)]


def key(point: Point) -> str:
    return point.layers[0].name


def outermost(values: Mapping[Layer, np.ndarray]) -> np.ndarray:
    """Of a point's names, the last is the one that its readers mean."""
    return next(reversed(list(values.values())))


def stand_in(point: Point, values: Mapping[Layer, np.ndarray]) -> np.ndarray:
    """A router must choose the reference's experts, even where the device rounds two of its scores to one."""
    last = outermost(values)
    return favouring(last, choice(last, point.routing.chosen)) if point.routing else last


def expected_at(reference: Trace, one: ForwardPass, points: Collection[Point]) -> Expected:
    """Return the reference's values at the points where it has some of the right shape."""
    entries, is_piece = reference.entries(one.step), one.total is not None and not one.whole
    found: Expected = {}
    for point in points:
        wanted = point.dims
        for layer in point.layers:
            if (entry := entries.get(layer.name) or entries.get(layer.wrapped or "")) is None:
                continue
            if is_piece:
                values = _rows_of(entry, point, one)
            elif (shape := _fitted(entry.shape, wanted)) is not None:
                values, wanted = entry.open(None).view.array().reshape(shape), shape
            else:
                values = None
            if values is not None:
                found.setdefault(point, {})[layer] = values.astype(np.float32, copy=False)
    return found


def _rows_of(entry: TraceEntry, point: Point, one: ForwardPass) -> np.ndarray | None:
    """Return a pass's rows of a value that is stored for its whole step, or without the middle of that."""
    axis, (begin, end) = point.token_axis or 0, one.middle
    # How many rows may be left out, and how many of those come before this pass. A head may have only the last rows.
    layouts = {0: 0}
    if one.first < begin:
        layouts[end - begin] = 0
    elif one.first >= end:
        layouts |= {end - begin: end - begin, end: end}
    for missing, start in layouts.items():
        stored = (one.total or 0) - missing
        wanted = tuple(stored if index == axis else size or 1 for index, size in enumerate(point.dims or ()))
        if (shape := _fitted(entry.shape, wanted)) is not None:
            rows = slice(one.first - start, one.first - start + one.count)
            return entry.open(None).view.array().reshape(shape)[(slice(None),) * axis + (rows,)]
    return None


def _fitted(shape: tuple[int, ...] | None, wanted: tuple[int | None, ...] | None) -> tuple[int, ...] | None:
    """Return the shape in which stored values stand for a point, if they can. Export may fold a batch of one away."""
    if shape is None or wanted is None:
        return shape
    if len(shape) == len(wanted) + 1 and shape[0] == 1:
        shape = shape[1:]
    return (
        shape if len(shape) == len(wanted) and all(w in (None, s) for w, s in zip(wanted, shape, strict=True)) else None
    )
