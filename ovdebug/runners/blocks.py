"""One block of a language model at a time, with the reference's weights in place of its rounded ones.

A whole model would not fit in memory that way. The reference's values at the block's edges stand for the rest of it.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import openvino as ov

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.graph.extraction import extract
from ovdebug.graph.ir import Graph, upstream
from ovdebug.graph.layers import Point
from ovdebug.graph.originals import Originals
from ovdebug.graph.weights import Weight, compressed_with, find_vectors, find_weights
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.probe import ForwardPass, Observer, expected_at, float_points, key, stand_in
from ovdebug.runners.request import TappedRequest
from ovdebug.traces.trace import Trace


class UnroundedBlocks:
    """`points` are those that the reference has for every token of these passes. The graph's own model is used up."""

    def __init__(self, graph: Graph, originals: Originals, reference: Trace, passes: Sequence[ForwardPass]) -> None:
        self._graph, self._originals, self._reference, self._passes = graph, originals, reference, passes
        middle = next(one for one in passes if one.in_outline)
        self.points = [*expected_at(reference, middle, [x for x in float_points(graph) if x.token_axis is not None])]
        self._cut = {point.port: key(point) for point in self.points}
        self._weights = [*find_weights(graph).values(), *find_vectors(graph).values()]
        self._has_awq = compressed_with(graph, "awq")

    def run(self, ends: Sequence[Point], observe: Observer) -> None:
        """Compute each of these points from the reference's values at the points before it."""
        with self._unrounded(ends):
            try:
                model, names = extract(self._graph, [point.port for point in ends], self._cut)
            except RuntimeError as error:
                raise OvdebugError(f"The block of {key(ends[0])} cannot run alone: {native_reason(error)}.") from error
            request = TappedRequest(Graph(model, self._graph.path), [], "CPU")
            request.compile(FULL_PRECISION)
        read = {key(point): point for point in self.points if key(point) in names}
        for one in self._passes:
            known = expected_at(self._reference, one, {*read.values(), *ends})
            given = one.inputs | {name: stand_in(point, known[point]) for name, point in read.items()}
            request.run({own: given[name] for own, name in zip(request.graph.inputs, names, strict=True)})
            for index, point in enumerate(ends):
                observe(one, known, point, request.output(index))

    @contextmanager
    def _unrounded(self, ends: Collection[Point]) -> Iterator[None]:
        """The rounded weights are put back, so that the graph does not gather those of every block in f32."""
        behind = (upstream(x.port.node, lambda port: port.node.role == "data" and port not in self._cut) for x in ends)
        nodes, replaced = {node for some in behind for node in some}, []
        for weight in self._weights:
            if weight.reader in nodes and (values := self._original(weight)) is not None:
                socket = weight.reader.op.input(weight.reader.inputs.index(weight.port))
                socket.replace_source_output(ov.op.Constant(np.array(values, np.float32, order="C")).output(0))
                replaced.append((socket, weight.port))
        yield
        for socket, port in replaced:
            socket.replace_source_output(port.output)

    def _original(self, weight: Weight) -> np.ndarray | None:
        """Return the values that a weight had before export and compression, if they are known."""
        if weight.port.element != "f32":
            return None
        is_factor = weight.reader.type == "Multiply"
        if (original := self._originals.of(weight)) is None:
            # AWQ adds factors that take back those it has put into a matrix.
            return np.ones(weight.type.shape) if is_factor and self._has_awq else None
        if original.values.shape != weight.type.shape:
            return None
        if is_factor and self._originals.adds_one_to_norms:
            stored, values = weight.dequantise(), original.values.astype(np.float32)
            return min(values, 1 + values, key=lambda one: float(np.abs(one - stored).sum()))
        return original.values
