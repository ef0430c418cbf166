"""What a model's rounded weights cost on real text."""

from ovdebug.experiments.data import Call, Workload
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline
from ovdebug.kinds.text.example import TextExample, record_replies
from ovdebug.kinds.text.requests import requests
from ovdebug.recipe.prompts import BUILT_IN
from ovdebug.references.reference import Reference

# The same for every seed, so that two runs can be compared.
_PROMPTS, _STEPS = BUILT_IN[:8], 32


def cost_of_rounding(baseline: Baseline, reference: Reference) -> Gap:
    """Return the gap over the reference's own replies, which the baseline is made to take."""
    workload = Workload(tuple(Call("generate", {"inputs": one, "max_new_tokens": _STEPS}) for one in _PROMPTS))
    traces = record_replies(baseline, reference, requests(baseline.pipeline, workload, baseline.own, []), ())
    baseline.lab.stop_source()
    examples = [TextExample.read(one, _STEPS, baseline.needs) for one in traces]
    ours = (row for one in examples for row in one.measure(baseline.lab, baseline.follower, FOLLOWING)[0])
    return Gap.of_logits(ours, (row for one in examples for row in one.logits))
