"""Each layer's own error, token by token, beside what its weights' rounding explains."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ovdebug.checks.rows import NARROW, row_errors
from ovdebug.diagnosis.findings import Op
from ovdebug.diagnosis.model.layers.rounding import RoundingNoise
from ovdebug.diagnosis.model.layers.segments import Segment
from ovdebug.graph.layers import Layer, Point
from ovdebug.runners.probe import Expected, ForwardPass, key, outermost

# Of a whole value, such as an image's feature map, only this many elements around the worst are kept to be shown.
_SHOWN = 4096


@dataclass(frozen=True, slots=True)
class Traits:
    """What judging needs to know of a segment, without holding the graph."""

    storage: str | None = None
    weight: str = ""
    has_weights: bool = False
    constants: str = "f32"
    reads_cache: bool = False
    is_rotary: bool = False
    quantised: int = 0
    clips: bool = False
    # Of an IR without modules: the ops between the values before and this one.
    ops: tuple[Op, ...] = ()
    # As in its segment, with points by their keys.
    sources: tuple[str, ...] = ()
    scaled_by: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    router: tuple[str, int] | None = None

    @property
    def is_rounded(self) -> bool:
        return self.storage is not None or self.constants != "f32"


@dataclass(slots=True, eq=False)
class Reading:
    """One name of one point, row by row: a row is a token, or else the whole value.

    `module` is to blame for its own error, and `key` replaces it.
    """

    name: str
    key: str
    module: str
    traits: Traits
    steps: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    own: list[float] = field(default_factory=list)
    # The part of the error that is the reference times a factor.
    gain: list[float] = field(default_factory=list)
    # What rounding the weights explains: of the error, of its largest channel, of the gain, and by output channel
    # as (error², variance).
    explained: list[float] = field(default_factory=list)
    largest_explained: list[float] = field(default_factory=list)
    gain_explained: list[float] = field(default_factory=list)
    channels: np.ndarray | None = None
    worst: tuple[int, np.ndarray, np.ndarray] | None = None
    # Of a narrow value: the squared norm of a typical row.
    typical: float = 0.0


class OwnError:
    """Observes a replay in which every point has the reference's values, except those that are `passed` on.

    Those get no reading. What their rounding explains is added to that of the next point.
    """

    def __init__(self, segments: dict[Point, Segment], passed: Collection[str]) -> None:
        self._segments, self._passed = segments, passed
        self._rounding = {
            point: RoundingNoise(segment.quantised[0])
            for point, segment in segments.items()
            if len(segment.quantised) == 1 and segment.quantised[0].reader.role == "data"
        }
        # Of each passed point in this pass: its values, and their variance by row.
        self._carried: dict[Point, tuple[np.ndarray, np.ndarray | None]] = {}
        self.readings: dict[Layer, Reading] = {}

    def __call__(self, one: ForwardPass, known: Expected, point: Point, values: np.ndarray) -> None:
        if (segment := self._segments.get(point)) is None or segment.spans_blocks:
            return
        # A matrix's rounding is predicted for each row that it multiplies.
        by_vector = point in self._rounding and self._rounding[point].is_matrix
        if key(point) in self._passed:
            self._carried[point] = values, self._variance(known, point, rows(values, point, one, by_vector))[0]
            return
        for index, (layer, expected) in enumerate(known.get(point, {}).items()):
            # A further name is judged against the one before. They differ when the IR lacks an op between them.
            if layer not in self.readings:
                module, traits = (layer.module, Traits()) if index else (segment.module, _traits(segment))
                self.readings[layer] = Reading(layer.name, key(point), module, traits)
            if expected.shape == values.shape:
                actual, reference = (rows(side, point, one, by_vector) for side in (values, expected))
                predicted = (None, 0.0) if index else self._variance(known, point, reference)
                _add(self.readings[layer], one, actual, reference, *predicted)
            values = expected

    def _variance(self, known: Expected, point: Point, expected: np.ndarray) -> tuple[np.ndarray | None, Any]:
        """Return each value's variance, and for each row the largest part that one error puts into all its values."""
        segment, rounding, variance = self._segments[point], self._rounding.get(point), None
        joint: np.ndarray | float = 0.0
        if rounding:
            source = segment.operand
            operand = outermost(known[source]) if source in known and source else None
            variance = rounding.variance(
                self._carried[source][0] if source in self._carried and source else operand, expected
            )
        for source in segment.sources:
            values, carried = self._carried.get(source, (expected, None))
            if carried is None or len(carried) != len(expected):
                continue
            values = values.reshape(carried.shape)
            if rounding and source == segment.operand and (passed_on := rounding.passed_on(carried)):
                inherited, joint = passed_on
            elif segment.is_product and values.shape == expected.shape:
                inherited = carried * np.square(np.where(values == 0, 0, expected / values))
            else:
                inherited = np.nan_to_num(carried.sum(axis=1) / np.vecdot(values, values))[:, None] * expected**2
            variance = inherited + (0 if variance is None else variance)
        return variance, joint


def _add(
    reading: Reading, one: ForwardPass, actual: np.ndarray, expected: np.ndarray, variance: Any, joint: Any = 0.0
) -> None:
    # A prediction has each channel's variance, so there the huge ones need no setting aside.
    own = row_errors(actual, expected) if variance is None else relative(*difference(actual, expected))
    error, expected = difference(actual, expected)
    size = np.vecdot(expected, expected)
    if one.total is not None and expected.shape[1] < NARROW:
        reading.typical = max(reading.typical, float(size.mean()))
        size = np.maximum(size, reading.typical)
        own = relative(error, np.sqrt(size)[:, None])
    at = int(own.argmax())
    if reading.worst is None or own[at] > reading.own[reading.worst[0]]:
        shown = slice(None)
        if one.total is None:
            start = int(np.nan_to_num(np.abs(error[at]), nan=np.inf).argmax()) // _SHOWN * _SHOWN
            shown = slice(start, start + _SHOWN)
        reading.worst = len(reading.own) + at, actual[at, shown].copy(), expected[at, shown].copy()
    reading.steps += [one.step] * len(own)
    reading.positions += range(one.position, one.position + len(own))
    reading.own += own.tolist()
    reading.gain += (np.vecdot(error, expected) / size).tolist()
    if variance is not None:
        reading.explained += np.sqrt(variance.sum(axis=1) / size).tolist()
        reading.largest_explained += np.sqrt(np.maximum(variance.max(axis=1), joint) / size).tolist()
        reading.gain_explained += (np.sqrt(np.vecdot(variance * expected, expected) + joint * size) / size).tolist()
        channels = np.stack([(error * error).sum(axis=0), variance.sum(axis=0)])
        reading.channels = channels if reading.channels is None else reading.channels + channels


def _traits(segment: Segment) -> Traits:
    coarsest = min((weight.type for weight in segment.quantised), key=lambda t: t.nbytes / t.size, default=None)
    storage, weight = (coarsest.storage, f"{coarsest.storage}, {coarsest.quantisation}") if coarsest else (None, "")
    return Traits(
        storage,
        weight,
        segment.has_weights,
        segment.constants,
        segment.reads_cache,
        segment.is_rotary,
        len(segment.quantised),
        segment.clips,
        segment.ops,
        tuple(map(key, segment.sources)),
        tuple(map(key, segment.scaled_by)),
        segment.weights,
        segment.router,
    )


def rows(values: np.ndarray, point: Point, one: ForwardPass, by_vector: bool = False) -> np.ndarray:
    values = values.astype(np.float32, copy=False)
    if one.total is None:
        return values.reshape(-1, values.shape[-1] if by_vector else values.size)
    axis = point.token_axis or 0
    return values.swapaxes(0, axis).reshape(values.shape[axis], -1)


def difference(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the error and the reference, both zero where the two hold NaN or the same infinity, as masks do."""
    if np.isfinite(expected).all():
        return actual - expected, expected
    same = (np.isinf(expected) & (actual == expected)) | (np.isnan(expected) & np.isnan(actual))
    return np.where(same, 0, actual - expected), np.where(same, 0, expected)


def relative(error: np.ndarray, expected: np.ndarray) -> np.ndarray:
    squares = np.vecdot(error, error)
    ratio = np.sqrt(squares / np.vecdot(expected, expected))
    return np.where(squares == 0, 0.0, np.where(np.isnan(ratio), np.inf, ratio))
