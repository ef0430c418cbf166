"""Own errors of a long prompt's early tokens, for which the reference has only an outline of the model."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ovdebug.diagnosis.layers.readings import OwnError, Reading
from ovdebug.diagnosis.layers.segments import Segment, find_segments
from ovdebug.diagnosis.layers.suspects import judge
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.layers import Point
from ovdebug.runners.probe import Expected, ForwardPass, key

# So many of the last early tokens stand for the window, which they adjoin and whose modules were judged.
_ADJOINING = 32
# Single tokens, such as the first, have ten times the usual error in a healthy model. The median of a run has not.
_RUN = 9
# In SmolLM2 with int8 and int4 weights, the worst run has under twice the error of the adjoining tokens.
_FAR_MORE = 3


class Meter:
    """Observes a replay. A point's early tokens count apart where more ops lead to it than in the window.

    `paired` says of each point whether the reference has it for those tokens.
    """

    def __init__(self, graph: Graph, paired: Mapping[Point, bool], passed: Collection[str]) -> None:
        early = [point for point, is_early in paired.items() if is_early]
        narrow, wide = find_segments(graph, paired), find_segments(graph, early) if early else {}
        self._wide = {point: one for point, one in wide.items() if {*one.sources} != {*narrow[point].sources}}
        self._fine, self._coarse = OwnError(narrow, passed), OwnError(self._wide, passed)
        points = sorted(paired, key=lambda point: (point.port.node.index, point.port.number))
        self._layers = [layer for point in points for layer in point.layers]
        self.spans = {key(point): _spanned(point, narrow, wide) for point in self._wide}

    def __call__(self, one: ForwardPass, known: Expected, point: Point, values: np.ndarray) -> None:
        (self._coarse if one.is_early and point in self._wide else self._fine)(one, known, point, values)

    @property
    def readings(self) -> list[Reading]:
        """In the order of execution, although the early tokens have shown some before the others."""
        found = self._fine.readings
        return [found[layer] for layer in self._layers if layer in found]

    @property
    def outline(self) -> list[Reading]:
        return list(self._coarse.readings.values())


def off_in_outline(
    outline: Sequence[Reading], settings: Sequence[Mapping[str, str]], same_weights: bool, is_compressed: bool
) -> list[str]:
    """Return the blocks with more error than their types explain.

    The rounding of several weights together has no tight limit, so there the tokens are held against each other.
    """
    if is_compressed:
        off = [reading for reading in outline if reading.own and _stands_out(np.array(reading.own))]
    else:
        off = [verdict.reading for verdict in judge(outline, settings, same_weights) if verdict.suspect]
    return [*filter(None, dict.fromkeys(block(reading.name) for reading in off))]


def early_shares(spans: Mapping[str, set[str]], erring: set[str], shares: Mapping[str, float]) -> dict[str, float]:
    """Say which own errors an experiment takes out of the early tokens, given the `shares` that the window keeps.

    An error that spans several points goes only if that of each `erring` one among them does.
    """
    early = {name: share for name, share in shares.items() if name not in spans}
    for name, spanned in spans.items():
        if (sources := spanned & erring or {name}) <= shares.keys():
            early[name] = max(shares[source] for source in sources)
    return early


def _spanned(point: Point, segments: Mapping[Point, Segment], outline: Collection[Point]) -> set[str]:
    found, pending = {point}, [point]
    while pending:
        sources = {source for source in segments[pending.pop()].sources if source not in outline} - found
        found |= sources
        pending += sources
    return {*map(key, found)}


def _stands_out(own: np.ndarray) -> bool:
    runs = np.lib.stride_tricks.sliding_window_view(own, min(_RUN, len(own)))
    return not np.isfinite(own).all() or np.median(runs, axis=1).max() > _FAR_MORE * np.median(own[-_ADJOINING:])
