"""Does decoding from the cache give what reading the whole sequence again gives?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ovdebug.checks.coverage import MODEL, Compared, Coverage
from ovdebug.checks.precision import LEAST_NOISE
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.proof import test
from ovdebug.graph.language import language_inputs
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.example import TextExample
from ovdebug.runners.devices import is_npu
from ovdebug.runners.probe import ForwardPass

# So many tokens stand for the short pass that a prefix cache leaves of a prompt.
_FEW = 8


@dataclass(frozen=True)
class CachedDecoding:
    step: int
    cached: Gap
    recomputed: Gap


@dataclass(frozen=True)
class WrongAtOnce:
    """The gaps with the prompt read `whole`, and `split` into pieces of up to `longest` tokens."""

    device: str
    step: int
    whole: Gap
    split: Gap
    longest: int


def ask_beside(probed: ProbedLayers, layers: list[Finding]) -> list[Finding]:
    """Add to the findings on layers. A module that is wrong only where it reads the cache is this same fault."""
    if (state := next(_ask(probed), None)) is None:
        return layers
    if (same := next((one for one in layers if one.layer and one.layer == state.layer), None)) and not state.confirmed:
        state = replace(state.adding(same), proof=same.proof)
    return [*(one for one in layers if one is not same), state]


def depends_on_split(probed: ProbedLayers) -> bool:
    """Whether the prompt gives other logits when its end is read apart: a few tokens, and then the last alone."""
    assert isinstance(probed.example, TextExample)
    if probed.errs_at_once or probed.errs_in_pieces:
        return True
    ids = probed.example.prompt_ids
    edges = sorted({0, len(ids) - min(_FEW, len(ids) // 2), len(ids) - 1, len(ids)})
    parts = [ForwardPass(0, language_inputs(ids[first:stop], first)) for first, stop in pairwise(edges)]
    whole = probed.replay_uncut([ForwardPass(0, language_inputs(ids, 0))])
    return not Gap.of_logits(probed.replay_uncut(parts), whole).worst <= probed.agreement


def _ask(probed: ProbedLayers) -> Iterator[Finding]:
    example = probed.example
    if not isinstance(example, TextExample) or not probed.gap.finite or is_npu(probed.probe.device):
        return
    step = len(example.tokens) - 1
    if step and probed.gap.worst > probed.agreement:
        step = int(probed.gap.distances[1:].argmax()) + 1
    ids = [*example.prompt_ids, *example.tokens[:step]]
    in_pieces = example.in_pieces
    if not (step or example.stopped):
        probed.coverage.append(Coverage.of(MODEL, Compared.NO_DECODING))
    if not (step or in_pieces):
        return
    replay = probed.replay_uncut if in_pieces or len(ids) > example.needs.piece else probed.replay
    whole, cached = replay([ForwardPass(0, language_inputs(ids, 0))]), probed.survey.outputs[step : step + 1]
    if Gap.of_logits(cached, whole).worst <= probed.agreement:
        return
    with_cache, without = (Gap.of_logits(logits, [example.logits[step]]) for logits in (cached, whole))
    if in_pieces and (finding := _ask_of_one_pass(probed, example)):
        yield finding
        return
    if replay == probed.replay_uncut and without.worst >= with_cache.worst:
        return  # The cache is not to blame. What goes wrong only without cuts is found among the kernels.
    # Only the first pass has no cache to read.
    uncached = [(v.reading, v.over[np.array(v.reading.positions) < example.passes[0].count]) for v in probed.suspects]
    in_decode = [reading for reading, over in uncached if over.size and not over.any()]
    readers = [reading.module for reading in in_decode if reading.traits.reads_cache]
    if probed.suspects and not readers:
        return  # A module that never touches the cache is wrong for one token or for many, and is named as a layer.
    if probed.survey.routers and not readers and probed.noise > LEAST_NOISE:
        probed.coverage.append(Coverage.of(MODEL, Compared.ROUTER_TIE_IN_CACHE))
        return
    # The control reads all but the last token again, so only that one comes from the cache.
    halves = [ForwardPass(0, language_inputs(part, at)) for part, at in ((ids[:-1], 0), (ids[-1:], len(ids) - 1))]
    control = "recomputing all but the last token", Gap.of_logits(replay(halves), [example.logits[step]])
    # The prompt pass has no cache to read, and all the rounding of the weights.
    healthy = probed.agreement + (2 * float(probed.gap.distances[0]) if probed.compressed else 0)
    proof = test(lambda gap: gap.worst, with_cache, ("recomputing it", without), control, healthy)
    facts = CachedDecoding(example.first_step + step, with_cache, without)
    origin = probed.origin if probed.gap.worst > probed.agreement else "export"
    yield Finding("state", facts, proof=proof, layer=readers[0] if readers else None, origin=origin, rank=Rank.STATE)


def _ask_of_one_pass(probed: ProbedLayers, example: TextExample) -> Finding | None:
    """The layers were measured on pieces of the prompt. Tell the probed which way of reading it is the worse."""
    measured, expected = probed.survey.outputs[:1], example.logits[:1]
    at_once = probed.replay_uncut([ForwardPass(0, example.inputs_at(0))])
    if Gap.of_logits(at_once, measured).worst <= probed.agreement:
        return None
    whole, split = (Gap.of_logits(logits, expected) for logits in (at_once, measured))
    if probed.suspects and whole.worst < split.worst:
        probed.errs_in_pieces = True
        off = f"Token {example.first_step} is further off with the prompt in those pieces"
        probed.notes.append(f"{off}: {split}. Read at once: {whole}.")
        return None
    pieces = [one for one in example.passes if not one.step]
    # The control: without cuts, the pieces must give what they gave with them.
    if Gap.of_logits(probed.replay_uncut(pieces), measured).worst > probed.agreement:
        return None
    probed.errs_at_once = True
    facts = WrongAtOnce(probed.probe.device, example.first_step, whole, split, max(one.count for one in pieces))
    return Finding("unknown", facts, origin=probed.origin, rank=Rank.LAYER)
