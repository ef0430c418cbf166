"""The model with a cut at every layer: one compile, then any choice of layers replaced by the reference's values.

It uses built-in ops only, so it is the same on every device. The cache and the activations are not quantised, which
leaves a layer's error to its weights and its kernel.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdebug.diagnosis.baseline import Baseline
from ovdebug.diagnosis.subject import Subject
from ovdebug.graph.ir import Graph
from ovdebug.graph.layers import Layer, Point, find_layers, group
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import is_npu, unquantised
from ovdebug.runners.sizes import bytes_per_token
from ovdebug.runners.static import StaticDecoder

# A pass holds every layer of the tokens that it reads, twice. A prompt that would take more is read in pieces.
_PASS_BYTES = 1 << 30

Expected = dict[Point, dict[Layer, np.ndarray]]


@dataclass(frozen=True, slots=True, eq=False)
class Moment:
    """One pass: its step, the position of its first token, and the reference's values under each name."""

    step: int
    start: int
    expected: Expected


Observer = Callable[[Moment, Point, np.ndarray], None]


class Probe:
    """Runs the reference's tokens through the subject's IR. Points are known by `key`, which outlives a probe."""

    def __init__(self, subject: Subject) -> None:
        self.graph = Graph.read(subject.export.xml)
        layers = [layer for layer in find_layers(self.graph) if layer.kind == "layer" and layer.port.is_float]
        self.points = [point for point in group(layers) if point.token_axis is not None]
        properties = dict(subject.properties) | unquantised(subject.device)
        if is_npu(subject.device):
            self._decoder: Decoder = StaticDecoder(self.graph, self.points, subject.device, properties)
        else:
            options: dict[str, Any] = {"portable": True, "emulate": subject.emulate}
            self._decoder = Decoder(self.graph, self.points, subject.device, properties, **options)
        self.properties = self._decoder.properties
        self.piece = max(_PASS_BYTES // max(2 * bytes_per_token(point.port for point in self.points), 1), 16)

    def run(self, baseline: Baseline, assigned: Collection[str] = (), observe: Observer | None = None) -> np.ndarray:
        """Return the logits of each step, with the reference's values at the points of these keys."""
        points = self.points if observe else [point for point in self.points if key(point) in assigned]
        self._decoder.truncate(0)
        logits = []
        for step, ids in enumerate([baseline.prompt_ids, *([token] for token in baseline.tokens[:-1])]):
            whole = self.expected(baseline, step, points)
            for first in range(0, len(ids), self.piece):
                rows = slice(first, first + self.piece)
                moment = Moment(step, self._decoder.length, whole if len(ids) <= self.piece else _cut(whole, rows))
                last = self._pass(ids[rows], moment, assigned, observe)
            logits.append(last)
        return np.stack(logits)

    def recompute(self, baseline: Baseline, step: int) -> np.ndarray | None:
        """Return a step's logits with all its tokens read as one prompt; None when that is too long for one pass."""
        ids = [*baseline.prompt_ids, *baseline.tokens[:step]]
        self._decoder.truncate(0)
        return self._decoder.forward(self._decoder.feed(ids))[0, 0] if len(ids) <= self.piece else None

    def expected(self, baseline: Baseline, step: int, points: Collection[Point]) -> Expected:
        """Return the reference's values at the points where it has some of the right shape."""
        entries, tokens = baseline.trace.entries(step), 1 if step else len(baseline.prompt_ids)
        found: Expected = {}
        for point in points:
            shape = tuple(
                tokens if axis == point.token_axis else size or 1 for axis, size in enumerate(point.dims or ())
            )
            for layer in point.layers:
                if (entry := entries.get(layer.name)) is not None and entry.shape in (shape, (1, *shape)):
                    values = entry.open(None).view.array().astype(np.float32, copy=False)
                    found.setdefault(point, {})[layer] = values.reshape(shape)
        return found

    def _pass(self, ids: list[int], moment: Moment, assigned: Collection[str], observe: Observer | None) -> np.ndarray:
        preset = {point: outermost(values) for point, values in moment.expected.items() if key(point) in assigned}
        visit = (lambda point, values: observe(moment, point, values)) if observe else None
        return self._decoder.forward(self._decoder.feed(ids), visit, preset)[0, 0]


def key(point: Point) -> str:
    return point.layers[0].name


def outermost(values: Mapping[Layer, np.ndarray]) -> np.ndarray:
    """Of a point's names, the last is the one that its readers mean."""
    return next(reversed(list(values.values())))


def _cut(expected: Expected, rows: slice) -> Expected:
    return {
        point: {layer: array[(slice(None),) * (point.token_axis or 0) + (rows,)] for layer, array in values.items()}
        for point, values in expected.items()
    }
