"""What a model's rounded weights cost on real text."""

from itertools import chain

from ovdebug.experiments.data import Call, Workload
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import FOLLOWING, follow_ids, logits_of
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.requests import GREEDY
from ovdebug.recipe.prompts import BUILT_IN
from ovdebug.references.reference import Reference

# The same for every seed, so that two runs can be compared.
QUESTIONS = tuple(Call("generate", {"inputs": one, "max_new_tokens": 32, **GREEDY}) for one in BUILT_IN[:8])


def cost_of_rounding(judge: TextJudge, reference: Reference) -> Gap | None:
    """Return the gap over the model's own replies, each of which the reference reads in one pass."""
    baseline, lab = judge.baseline, judge.baseline.lab
    asked = judge.make("Answering some questions", baseline.pipeline, Workload(QUESTIONS))
    replies = [(baseline.ids(one), one.answer.tokens) for one in asked if one.answer and one.answer.tokens]
    theirs = [
        logits_of(reference.record(lab, Workload.of("generate", inputs=ids, at_once=True), (), tokens), tokens)
        for ids, tokens in replies
    ]
    lab.stop_original()
    ours = [logits_of(follow_ids(lab, FOLLOWING, baseline.follower, ids, tokens), tokens) for ids, tokens in replies]
    return Gap.of_logits(chain(*ours), chain(*theirs)) if replies else None
