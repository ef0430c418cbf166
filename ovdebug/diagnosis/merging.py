"""Several prompts or calls as one diagnosis."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.result import Diagnosis, Trial


@dataclass(frozen=True)
class OfOtherPrompt:
    prompt: str


def merged(results: Sequence[Diagnosis]) -> Diagnosis:
    """Show the prompt with the most important finding, the earliest of equals, and add what only the others found."""
    if len(results) == 1:
        return results[0]
    ordered = sorted(results, key=_importance)
    findings: dict[tuple[str | None, ...], Finding] = {}
    for is_expected, result in product((False, True), ordered):
        for finding in (one for one in result.findings if one.expected == is_expected):
            is_known = result is ordered[0] or result.call is not None or not result.prompt
            findings.setdefault(finding.identity, finding if is_known else finding.adding(OfOtherPrompt(result.prompt)))
    trials = [
        Trial(
            prompt=one.prompt,
            prompt_tokens=len(one.actual.prompt_ids) if one.actual else 0,
            first_divergent_step=one.first_divergent_step,
            mean_kl=one.mean_kl,
            top1_agreement=one.top1_agreement,
            verdict=one.findings[0].cause
            if one.findings
            else "incomplete"
            if any(entry.is_gap for entry in one.coverage)
            else "healthy",
            call=one.call,
        )
        for one in results
        if one.prompt
    ]
    ranked = sorted(findings.values(), key=lambda finding: (finding.expected, finding.rank))
    # A finding on a call brings no reply. The comparison of that call has it.
    whole = (one for one in ordered if one.call == ordered[0].call and (one.prompt or one.stages))
    return replace(
        ordered[0] if ordered[0].call is None else next(whole, ordered[0]),
        findings=tuple(ranked),
        trials=ordered[0].trials or tuple(trials) * (len(trials) > 1),
        remarks=_gathered(ordered),
        self_reference=any(one.self_reference for one in results),
    )


def _gathered(results: Sequence[Diagnosis]) -> tuple[str, ...]:
    """Return the first result's remarks, and those of the others that say more than the same with other figures."""
    found: dict[str, str] = {}
    for result in results:
        source = f"In call {result.call}" if result.call is not None else f"With the prompt {result.prompt[:40]!r}"
        for line in result.remarks:
            is_known = result is results[0] or not result.prompt
            found.setdefault(re.sub(r" [\d.,e+-]*\d\b", "", line), line if is_known else f"{source}: {line}")
    return tuple(found.values())


def _importance(result: Diagnosis) -> tuple[bool, int, bool, int, bool]:
    is_bare = not (result.prompt or result.stages)
    # A call's near tie says less than the comparison of a model.
    shown = [one for one in result.findings if not (is_bare and one.expected)]
    return (
        all(one.expected for one in shown),
        shown[0].rank if shown else len(Rank) + 1,
        is_bare,
        result.call or 0,
        result.first_divergent_step is None,
    )
