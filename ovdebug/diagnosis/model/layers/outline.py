"""Own errors in a long prompt's middle, for which the reference has only an outline of the model.

Layers are recorded only where the weights or the logits are wrong, and those of an 8B Llama take 13 MB a token. Of a
long prompt, the first 64 tokens are therefore tried, then 256, and so on up to half of it. The shortest start that is
wrong too has its layers measured, and a confirmed cause there ends the diagnosis.

Otherwise, of a prompt of over 128 tokens whose layers would take over 64 MB, the reference records less:

What is recorded of which tokens:
- The prompt's first 16, which hold a model's huge values; its last 32; the reply: Every module, as for a short prompt.
- The middle of the prompt: Each block's output and routing, all before the first block, and the last norm. With rounded
  weights, what the keys and values are made of, too.

The reference's head runs for the prompt's last 32 tokens only. Every weight is still compared with its original model,
and every module is watched for NaN and for its range at every token.

Where a module or a block is off, the reference runs again and records every module of up to three such blocks, for all
tokens. The verdict says which blocks were compared only in outline.

Without compression, a token in the middle is off if its block's error is more than the types explain. A first block may
have far more error than the later ones, whose outputs are mostly the residual that they were given. So a block is
opened only if one of its tokens also has three times its usual error.

An IR without module paths has no blocks, and is recorded whole.

The layers are measured on pieces of the prompt. One more pass reads it at once, without cuts. If that gives other
logits, the verdict is `unknown`, and says so.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ovdebug.checks.precision import SIGMAS
from ovdebug.diagnosis.model.layers.readings import OwnError, Reading
from ovdebug.diagnosis.model.layers.segments import Segment, find_segments
from ovdebug.diagnosis.model.layers.suspects import Verdict
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.layers import Point
from ovdebug.runners.probe import Expected, ForwardPass, key

# So many tokens at either end of the middle stand for their neighbours, whose modules were judged.
_ADJOINING = 32
# Single tokens have ten times the usual error in a healthy model. The median of a run has not.
_RUN = 9
# In SmolLM2 with int8 and int4 weights, the worst run has under twice the usual error. In bf16, so has the worst token
# of a deep model's first block.
_FAR_MORE = 3


class Meter:
    """Observes a replay. A point's tokens in the middle count apart where more ops lead to it than at the ends.

    `paired` says of each point whether the reference has it for the middle.
    """

    def __init__(self, graph: Graph, paired: Mapping[Point, bool], passed: Collection[str]) -> None:
        outlined = [point for point, is_outlined in paired.items() if is_outlined]
        narrow, wide = find_segments(graph, paired), find_segments(graph, outlined) if outlined else {}
        self._wide = {point: one for point, one in wide.items() if {*one.sources} != {*narrow[point].sources}}
        self._fine, self._coarse = OwnError(narrow, passed), OwnError(self._wide, passed)
        points = sorted(paired, key=lambda point: (point.port.node.index, point.port.number))
        self._layers = [layer for point in points for layer in point.layers]
        self.spans = {key(point): _spanned(point, narrow, wide) for point in self._wide}

    def __call__(self, one: ForwardPass, known: Expected, point: Point, values: np.ndarray) -> None:
        (self._coarse if one.in_outline and point in self._wide else self._fine)(one, known, point, values)

    @property
    def readings(self) -> list[Reading]:
        """In the order of execution, although some show only in the last tokens."""
        found = self._fine.readings
        return [found[layer] for layer in self._layers if layer in found]

    @property
    def outline(self) -> list[Reading]:
        return list(self._coarse.readings.values())


def beyond_rounding(
    outline: Sequence[Reading], readings: Sequence[Reading], spans: Mapping[str, set[str]]
) -> list[str]:
    """Return the blocks of a compressed model that are worth a closer look.

    This is for what running a block with the reference's weights cannot show: a weight that has no partner, or a kernel
    for compressed weights. The rounding of several weights together has no tight limit. So tokens are held against each
    other, and against the usual errors of the modules that they pass through, which add as squares.
    """
    together, off = _errors_of_modules(readings, spans), []
    for reading in (one for one in outline if one.own and one.name == one.key):
        own, modules = np.array(reading.own), together[reading.key]
        worst_run = np.median(np.lib.stride_tricks.sliding_window_view(own, min(_RUN, len(own))), axis=1).max()
        # Keys and values may be near zero for a token, which makes any error large beside them.
        token_limit = SIGMAS * modules if block(reading.name) == reading.name else np.inf
        if not np.isfinite(own).all() or worst_run > _FAR_MORE * _baseline(own, modules) or own.max() > token_limit:
            off.append(block(reading.name))
    return [*filter(None, dict.fromkeys(off))]


def beyond_arithmetic(
    verdicts: Sequence[Verdict], readings: Sequence[Reading], spans: Mapping[str, set[str]]
) -> list[str]:
    """Return the blocks that are worth a closer look where no weight is rounded, given the verdicts on the outline.

    A first block's output is all its own work, while a later one's is mostly the residual that it was given. So it may
    have far more error than its siblings. It is sound if no token has far more than its own modules make usual.
    """
    together = _errors_of_modules(readings, spans)
    suspects = [(one.reading, np.array(one.reading.own)) for one in verdicts if one.suspect]
    off = [one.name for one, own in suspects if not own.max() <= _FAR_MORE * _baseline(own, together[one.key])]
    return [*filter(None, dict.fromkeys(map(block, off)))]


def outline_shares(spans: Mapping[str, set[str]], erring: set[str], shares: Mapping[str, float]) -> dict[str, float]:
    """Say which own errors an experiment takes out of the middle, given the `shares` that the ends keep.

    An error that spans several points goes only if that of each `erring` one among them does.
    """
    kept = {name: share for name, share in shares.items() if name not in spans}
    for name, spanned in spans.items():
        if (sources := spanned & erring or {name}) <= shares.keys():
            kept[name] = max(shares[source] for source in sources)
    return kept


def _errors_of_modules(readings: Sequence[Reading], spans: Mapping[str, set[str]]) -> dict[str, float]:
    """Return, for each point of the outline, the usual errors of the modules that it spans, added as squares."""
    usual = {one.key: float(np.median(one.own)) for one in reversed(readings) if one.own}
    return {name: float(np.linalg.norm([usual.get(one, 0.0) for one in spanned])) for name, spanned in spans.items()}


def _baseline(own: np.ndarray, modules: float) -> float:
    return float(min(np.median(own[:_ADJOINING]), np.median(own[-_ADJOINING:]), modules))


def _spanned(point: Point, segments: Mapping[Point, Segment], outline: Collection[Point]) -> set[str]:
    found, pending = {point}, [point]
    while pending:
        sources = {source for source in segments[pending.pop()].sources if source not in outline} - found
        found |= sources
        pending += sources
    return {*map(key, found)}
