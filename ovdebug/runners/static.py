"""Layers on the NPU, whose LLM mode shows neither extra outputs nor its cache.

A static-shape copy of the model, without a cache, reads the whole sequence again at each step. The sequence is padded
on the right, which causal attention never looks at, and the padding is removed from what is shown.
"""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovdebug.errors import BuildFailed, OvdebugError, OvdebugWarning
from ovdebug.graph.ir import Graph, dims_of
from ovdebug.graph.language import SHORTEST_COPY, TOKEN_AXES, fed_length, without_cache
from ovdebug.graph.layers import Point
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import Properties, effective_properties, plugin_properties
from ovdebug.runners.npu import copy_caveats
from ovdebug.runners.request import Replacement, TappedRequest, Visit
from ovdebug.tensors.convert import to_tensor

NOTE = "Layers come from a static-shape copy of the IR without a KV cache, not from the NPU's LLM mode or its blob."


class StaticDecoder(Decoder):
    """A `Decoder` that recomputes its sequence. What was replaced at earlier positions stays replaced."""

    def __init__(self, graph: Graph, points: Sequence[Point], device: str, properties: Properties) -> None:
        self._prepare(graph, device, properties)
        if unknown := sorted({*points} - {*of_tokens(graph, points)}, key=points.index):
            raise OvdebugError(
                f"{unknown[0].layers[0].name} has no token axis, so {device} cannot show it. Use the CPU."
            )
        self._request = TappedRequest(graph, points, device, portable=True, masked=True)
        self._model = without_cache(graph, ops.parameter([1], ov.Type.i32, name="ovdebug.last"))
        self._options = plugin_properties(device, properties, copy_of=graph.model)
        for note in copy_caveats(properties):
            warnings.warn(note, OvdebugWarning, stacklevel=3)
        self._size = 0
        self._rows: dict[str, np.ndarray] = {}
        self._replaced: dict[Point, Replacement] = {}
        self.properties = effective_properties(None, properties)
        self.can_truncate = self.truncates_exactly = True

    def forward(
        self,
        feed: Mapping[str, np.ndarray],
        visit: Visit | None = None,
        preset: Mapping[Point, np.ndarray] | None = None,
    ) -> np.ndarray:
        start, end = self.length, self.length + fed_length(feed)
        inputs = {name: feed[name] for name in self.graph.inputs}
        size = self._size if end <= self._size else self._size_for(end)
        for name in inputs.keys() & TOKEN_AXES.keys():
            new = np.moveaxis(feed[name], TOKEN_AXES[name], 0)
            self._rows[name] = rows = np.concatenate([self._rows.get(name, new)[: end - len(new)], new])
            padded = np.concatenate([rows, np.zeros((size - end, *rows.shape[1:]), rows.dtype)])
            inputs[name] = np.ascontiguousarray(np.moveaxis(padded, 0, TOKEN_AXES[name]))
        if size > self._size:
            self._grow(size, inputs)
        self._request.native.set_input_tensor(len(self._model.inputs) - 1, to_tensor([end - 1], "i32"))
        for point, values in (preset or {}).items():
            self._replace(point, start, values)
        self._request.infer(inputs, self._replaced)
        for point in self._request.points if visit else ():
            if visit and (changed := visit(point, self._own(point, start, end))) is not None:
                self._replace(point, start, changed)
                self._request.infer(inputs, self._replaced)
        self.length = end
        return self._request.output(self._logits).astype(np.float32)

    def truncate(self, length: int) -> None:
        self.length = length
        for point, (mask, values) in self._replaced.items():
            kept = mask.copy()
            kept.reshape(-1)[length:] = False
            self._replaced[point] = kept, values

    def cache(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        points = {layer.name: point for point in self._request.points for layer in point.layers}
        return {name: self._current(points[name]) for name in names}

    def _current(self, point: Point) -> np.ndarray:
        values = self._request.own(point)
        if point in self._replaced:
            values = np.where(*self._replaced[point], values)
        return values[_rows(point, 0, self.length)]

    def _own(self, point: Point, start: int, end: int) -> np.ndarray:
        return self._request.output(self._request.cuts[point].own)[_rows(point, start, end)].copy()

    def _replace(self, point: Point, start: int, values: np.ndarray) -> None:
        mask, full = self._replaced.get(point) or self._blank(point)
        rows = _rows(point, start, start + values.shape[point.token_axis or 0])
        mask = mask.copy()
        mask[rows], full[rows] = True, values
        self._replaced[point] = mask, full

    def _blank(self, point: Point) -> Replacement:
        shape = _shape(point.dims or (), point.token_axis, self._size)
        mask = [size if axis == point.token_axis else 1 for axis, size in enumerate(shape)]
        return np.zeros(mask, bool), np.zeros(shape, np.float32)

    def _size_for(self, needed: int) -> int:
        """Return the next power of two: a step costs as much as the whole padded length."""
        return max(min(max(SHORTEST_COPY, 1 << (needed - 1).bit_length()), self.capacity or needed), needed)

    def _grow(self, size: int, inputs: Mapping[str, np.ndarray]) -> None:
        old, self._size = self._size, size
        shapes = {index: [*values.shape] for index, values in enumerate(inputs.values())}
        for point, cut in self._request.cuts.items():
            for index in (cut.flag, cut.value):
                shapes[index] = _shape(dims_of(self._model.input(index)) or (), point.token_axis, self._size)
        model = self._model.clone()
        try:
            model.reshape({index: ov.PartialShape(shape) for index, shape in shapes.items()})
        except RuntimeError as error:
            raise BuildFailed(f"Cannot give {self.graph.path} fixed shapes", error, "Use the CPU") from error
        self._request.compile(self._options, model)
        for point, (mask, values) in self._replaced.items():
            self._replaced[point] = grown = self._blank(point)
            grown[0][_rows(point, 0, old)], grown[1][_rows(point, 0, old)] = mask, values


def of_tokens(graph: Graph, points: Sequence[Point]) -> list[Point]:
    """Return those that have a row for each token. The keys of Whisper's cross-attention have the sound's."""
    reached = {node for name, node in graph.inputs.items() if name != "encoder_hidden_states"}
    for node in graph.nodes:
        if any(port.node in reached for port in node.inputs):
            reached.add(node)
    return [point for point in points if point.token_axis is not None and point.port.node in reached]


def _shape(dims: Sequence[int | None], token_axis: int | None, tokens: int) -> list[int]:
    return [tokens if axis == token_axis else size or 1 for axis, size in enumerate(dims)]


def _rows(point: Point, start: int, end: int) -> tuple[slice, ...]:
    return (slice(None),) * (point.token_axis or 0) + (slice(start, end),)
