"""Does decoding from the cache give what reading the whole sequence again gives?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ovdebug.checks.precision import LEAST_NOISE
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.proof import Proof
from ovdebug.graph.language import language_inputs
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.example import TextExample
from ovdebug.runners.devices import is_npu
from ovdebug.runners.probe import ForwardPass

# So many tokens stand for the short pass that a prefix cache leaves of a prompt.
_FEW = 8


def ask_beside(probed: ProbedLayers, layers: list[Finding]) -> list[Finding]:
    """Add to the findings on layers. A module that is wrong only where it reads the cache is this same fault."""
    if (state := next(_ask(probed), None)) is None:
        return layers
    if (same := next((one for one in layers if one.layer and one.layer == state.layer), None)) and not state.confirmed:
        state = replace(state, evidence=(*state.evidence, *same.evidence), proof=same.proof)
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
    step = int(probed.gap.distances[1:].argmax()) + 1 if len(example.tokens) > 1 else 0
    ids = [*example.prompt_ids, *example.tokens[:step]]
    in_pieces = example.in_pieces
    if not (step or example.stopped):
        probed.unchecked.append("Cached decoding was not compared with a recompute: the reply is too short.")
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
        probed.unchecked.append("Cached decoding differs from a recompute on the device, as a router's tie makes it.")
        return
    # The control reads all but the last token again, so only that one comes from the cache.
    halves = [ForwardPass(0, language_inputs(part, at)) for part, at in ((ids[:-1], 0), (ids[-1:], len(ids) - 1))]
    control = Gap.of_logits(replay(halves), [example.logits[step]])
    # The prompt pass has no cache to read, and all the rounding of the weights.
    healthy = probed.agreement + (2 * float(probed.gap.distances[0]) if probed.compressed else 0)
    proof = Proof.of_gaps("recomputing it", "recomputing all but the last token", with_cache, without, control, healthy)
    evidence = [
        f"At step {step}, KL to the reference is {with_cache.kl:.2g} from the cache and {without.kl:.2g} recomputed."
    ]
    if readers:
        evidence.append(f"{readers[0]} is right on the prompt and wrong when it reads the cache.")
    yield Finding(
        "state",
        "decoding from the KV cache differs from a full recompute",
        tuple(evidence),
        "Look at how the cache, the mask and the positions are carried between steps. "
        "`run --tap 'kv.**'` shows the cache.",
        proof=proof,
        layer=readers[0] if readers else None,
        origin=probed.origin if probed.gap.worst > probed.agreement else "export",
        rank=Rank.STATE,
    )


def _ask_of_one_pass(probed: ProbedLayers, example: TextExample) -> Finding | None:
    """The layers were measured on pieces of the prompt. Tell the probed which way of reading it is the worse."""
    measured, expected = probed.survey.outputs[:1], example.logits[:1]
    at_once = probed.replay_uncut([ForwardPass(0, example.inputs_at(0))])
    if Gap.of_logits(at_once, measured).worst <= probed.agreement:
        return None
    whole, split = (Gap.of_logits(logits, expected) for logits in (at_once, measured))
    if probed.suspects and whole.worst < split.worst:
        probed.errs_in_pieces = True
        probed.notes.append(f"Step 0 is further off with the prompt in those pieces: {split}. Read at once: {whole}.")
        return None
    pieces = [one for one in example.passes if not one.step]
    # The control: without cuts, the pieces must give what they gave with them.
    if Gap.of_logits(probed.replay_uncut(pieces), measured).worst > probed.agreement:
        return None
    probed.errs_at_once, longest = True, max(one.count for one in pieces)
    return Finding(
        "unknown",
        "the model gives other logits when it reads the prompt at once than in pieces",
        (
            f"On {probed.probe.device}, at step 0. At once: {whole}. In pieces of up to {longest} tokens: {split}.",
            "The layers were measured on those pieces, so they do not show which module errs in one pass.",
        ),
        "Find the shortest prompt that shows it with --sweep. To see every module of the whole prompt, record the "
        "model with `ovdebug run --record`, and the reference too, and compare the two.",
        origin=probed.origin,
        rank=Rank.LAYER,
    )
