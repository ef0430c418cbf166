"""Does decoding from the cache give what reading the whole sequence again gives?"""

from collections.abc import Iterator

import numpy as np

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.gap import Gap
from ovdebug.runners.devices import is_npu


def ask(case: Case) -> Iterator[Finding]:
    if not case.probe_gap.finite or is_npu(case.subject.device):
        return
    step = int(case.probe_gap.distances[1:].argmax()) + 1 if len(case.baseline.tokens) > 1 else 0
    if not step or (whole := case.probe.recompute(case.baseline, step)) is None:
        case.notes.append(
            "Cached decoding was not compared with a recompute: the reply is too short or the prompt too long."
        )
        return
    cached, expected = case.survey.logits[step], case.baseline.logits[step]
    if Gap.between(cached[None], whole[None]).distance <= case.agreement:
        return
    suspects = [verdict for verdict in case.verdicts if verdict.suspect]
    in_decode = [v.reading for v in suspects if not v.over[np.array(v.reading.steps) == 0].any()]
    readers = [reading.module for reading in in_decode if reading.traits.reads_cache]
    if suspects and not readers:
        return  # A module that never touches the cache is wrong for one token or for many, and is named as a layer.
    with_cache, without = (Gap.between(logits[None], expected[None]) for logits in (cached, whole))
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
        confirmed=without.distance < with_cache.distance,
        layer=readers[0] if readers else None,
        rank=Rank.STATE,
    )
