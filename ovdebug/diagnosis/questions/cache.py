"""Does decoding from the cache give what reading the whole sequence again gives?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ovdebug.checks.precision import LEAST_NOISE
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.layers.stage import Stage
from ovdebug.diagnosis.proof import Proof
from ovdebug.graph.language import language_inputs
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.example import TextExample
from ovdebug.runners.devices import is_npu
from ovdebug.runners.probe import ForwardPass


def ask_beside(stage: Stage, layers: list[Finding]) -> list[Finding]:
    """Add to the findings on layers. A module that is wrong only where it reads the cache is this same fault."""
    if (state := next(_ask(stage), None)) is None:
        return layers
    if (same := next((one for one in layers if one.layer and one.layer == state.layer), None)) and not state.confirmed:
        state = replace(state, evidence=(*state.evidence, *same.evidence), proof=same.proof)
    return [*(one for one in layers if one is not same), state]


def _ask(stage: Stage) -> Iterator[Finding]:
    example = stage.example
    if not isinstance(example, TextExample) or not stage.gap.finite or is_npu(stage.probe.device):
        return
    step = int(stage.gap.distances[1:].argmax()) + 1 if len(example.tokens) > 1 else 0
    ids = [*example.prompt_ids, *example.tokens[:step]]
    if not step and len(example.tokens) == 1 and example.stopped:
        return
    # Of a long prompt, every step's attention was judged. A pass over all of it is for where that leaves a doubt.
    is_sound = (
        stage.origin == "export" and not stage.suspects and (stage.compressed or stage.gap.worst <= stage.agreement)
    )
    if not step or len(ids) > example.needs.piece or (example.window and is_sound):
        stage.unchecked.append(
            "Cached decoding was not compared with a recompute: the reply is too short or the prompt too long."
        )
        return
    whole, cached = stage.replay([ForwardPass(0, language_inputs(ids, 0))]), stage.survey.outputs[step : step + 1]
    if Gap.of_logits(cached, whole).worst <= stage.agreement:
        return
    # Only the first pass has no cache to read.
    uncached = [(v.reading, v.over[np.array(v.reading.positions) < example.passes[0].count]) for v in stage.suspects]
    in_decode = [reading for reading, over in uncached if over.size and not over.any()]
    readers = [reading.module for reading in in_decode if reading.traits.reads_cache]
    if stage.suspects and not readers:
        return  # A module that never touches the cache is wrong for one token or for many, and is named as a layer.
    if stage.survey.routers and not readers and stage.noise > LEAST_NOISE:
        stage.unchecked.append("Cached decoding differs from a recompute on the device, as a router's tie makes it.")
        return
    with_cache, without = (Gap.of_logits(logits, [example.logits[step]]) for logits in (cached, whole))
    # The control reads all but the last token again, so only that one comes from the cache.
    halves = [ForwardPass(0, language_inputs(part, at)) for part, at in ((ids[:-1], 0), (ids[-1:], len(ids) - 1))]
    control = Gap.of_logits(stage.replay(halves), [example.logits[step]])
    # The prompt pass has no cache to read, and all the rounding of the weights.
    healthy = stage.agreement + (2 * float(stage.gap.distances[0]) if stage.compressed else 0)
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
        origin=stage.origin if stage.gap.worst > stage.agreement else "export",
        rank=Rank.STATE,
    )
