"""Which row each row of a batch goes on from, by the tokens that the script has picked. `beam_idx` should agree."""

from collections.abc import Sequence

import numpy as np

from ovdebug.cases.passes import Pass, Top

# Samples can look like a beam search for a step or two.
_LEAST_STEPS, _ENOUGH_STEPS = 3, 8


def of_a_batch(tokens: list[int], given: list[int], tops: Sequence[Top | None], prompts: list[int]) -> list[int]:
    """`prompts` tells the earlier rows' prompts apart. A batch that keeps its size loses none of them."""
    if len(tokens) != len(prompts):
        return given
    best = [top.ids[0] if top else -1 for top in tops]
    are_apart = len({*prompts}) == len(prompts) == len({*best})
    if are_apart and sorted(tokens) == sorted(best):
        return [*map(best.index, tokens)]
    return [*range(len(tokens))] if {prompts[row] for row in given} != {*prompts} else given


def of_a_beam_search(passes: Sequence[Pass]) -> dict[int, list[int]]:
    """Search beams over the script's own logits. Where that gives its tokens, return the parents by pass."""
    first, found = passes[0], dict[int, list[int]]()
    if not first.tops or (first.feed.ids != first.feed.ids[0]).any():
        return {}
    scores, tops = np.zeros(1), first.tops[:1]
    for number, one in enumerate(passes[1:], 1):
        count, width = one.feed.ids.shape
        if count < 2 or width != 1 or not tops or one.feed.beams is None or one.feed.beams.shape != (count,):
            break
        every = [
            (score + logit - top.total, row, token)
            for row, (score, top) in enumerate(zip(scores, tops, strict=True))
            for token, logit in zip(top.ids, top.logits, strict=True)
        ]
        left, taken = sorted(every, reverse=True)[:count], []
        for token, given in zip(one.feed.ids[:, 0].tolist(), one.feed.beams.tolist(), strict=True):
            fitting = [pair for pair in left if pair[2] == token]
            if pair := next((pair for pair in fitting if pair[1] == given), next(iter(fitting), None)):
                left.remove(pair)
                taken.append(pair)
        if left:
            break
        found[number], scores, tops = [row for _, row, _ in taken], np.array([score for score, _, _ in taken]), one.tops
    is_one = len(found) >= max(min(len(passes) - 1, _ENOUGH_STEPS), _LEAST_STEPS)
    # At first every row has the same prompt, so any of them will do.
    return {number: rows for number, rows in found.items() if number > 1} if is_one else {}
