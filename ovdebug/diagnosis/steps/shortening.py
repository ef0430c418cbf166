"""The logits of a long prompt are wrong. If those of its start are too, the layers are quicker to look at there."""

from dataclasses import dataclass, replace

from ovdebug.diagnosis.model import length, soundness
from ovdebug.diagnosis.model.examining import Reproduce, examine_model
from ovdebug.diagnosis.model.soundness import Oracle
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.result import Diagnosis

# The first start that is tried, how many times longer each next one is, and the tokens that are decoded after it.
_FIRST, _GROWTH, _STEPS = 64, 4, 4


@dataclass(frozen=True)
class InTheStart:
    """A finding was made on the first so many `tokens` of a prompt that has `total`."""

    tokens: int
    total: int


def ask(check: TextCheck, oracle: Oracle, blank: Diagnosis, reproduce: Reproduce | None) -> Diagnosis | None:
    """Return the result of the shortest start that is wrong, if that has a confirmed cause."""
    if (brief := _shortest_wrong(check, oracle)) is None:
        return None
    result = examine_model(brief.with_layers(), blank, reproduce)
    if not any(one.is_decisive and one.confirmed for one in result.findings):
        return None
    facts = InTheStart(len(brief.fed_ids), len(check.example.prompt_ids))
    found = [one.adding(facts) for one in length.ask(brief, result.findings, None) if not one.expected]
    findings = tuple(sorted([*check.findings, *found], key=lambda one: one.rank))
    result = replace(result, findings=findings, coverage=(*result.coverage, *check.coverage))
    return replace(result, mean_kl=check.gap.kl, top1_agreement=check.gap.top1, distance=check.gap.distance)


def _shortest_wrong(check: TextCheck, oracle: Oracle) -> TextCheck | None:
    example, count = check.example, _FIRST
    ids, is_known = example.prompt_ids, oracle.reference or oracle.has_wrong_weights
    while is_known and example.needs.window(len(ids)) and 2 * count <= len(ids):
        start = example.read_anew(check.lab, ids[:count], ids[count : count + _STEPS])
        if soundness.ask(brief := check.of_example(start, check.subject), oracle) is None:
            return brief
        count *= _GROWTH
    return None
