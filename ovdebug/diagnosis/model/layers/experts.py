"""Which expert of a mixture is at fault?"""

from math import comb

import numpy as np

from ovdebug.checks.routing import choice
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import Verdict

# How often so many wrong tokens may share an expert by chance.
_CHANCE = 1e-3


def faulty_expert(probed: ProbedLayers, verdict: Verdict) -> tuple[int, tuple[int, int] | None] | None:
    """Return the one whose weight is wrong, or else the one that every wrong token went to.

    The latter comes with the number of wrong tokens, and that of the tokens that went elsewhere.
    """
    if verdict.weight and verdict.weight.experts:
        named = {expert for one in verdict.weights for expert in one.experts}
        return (named.pop(), None) if len(named) == 1 else None
    reading, over = verdict.reading, verdict.over
    if reading.traits.router is None or verdict.excess <= 1:
        return None
    (name, count), reference = reading.traits.router, probed.example.reference
    scores = [reference[step, name] for step in dict.fromkeys(reading.steps) if (step, name) in reference]
    routed = np.concatenate([choice(one.reshape(-1, one.shape[-1]), count) for one in scores]) if scores else None
    if routed is None or len(routed) != len(over):
        return None
    shared = np.flatnonzero(routed[over].all(axis=0))
    wrong, taken = int(over.sum()), routed.sum(axis=0).tolist()
    chances = {int(one): len(taken) * (comb(taken[one], wrong) / comb(len(over), wrong)) for one in shared}
    if len(telling := [expert for expert, chance in chances.items() if chance <= _CHANCE]) != 1:
        return None
    return telling[0], (wrong, len(over) - taken[telling[0]])
