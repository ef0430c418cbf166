"""Several prompts or calls as one diagnosis."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ovdebug.diagnosis.findings import Diagnosis, Finding, Rank, Trial
from ovdebug.traces.coverage import PARTIAL


def merged(results: Sequence[Diagnosis]) -> Diagnosis:
    """Show the prompt with the most important finding, the earliest of equals, and add what only the others found."""
    if len(results) == 1:
        return results[0]
    ordered = sorted(results, key=_importance)
    findings: dict[tuple[str | None, ...], Finding] = {}
    for result in ordered:
        for finding in result.findings:
            is_known = result is ordered[0] or result.call is not None or not result.prompt
            source = () if is_known else (f"Found with the prompt {result.prompt[:60]!r}.",)
            findings.setdefault(identity(finding), replace(finding, evidence=(*finding.evidence, *source)))
    trials = [
        Trial(
            prompt=one.prompt,
            prompt_tokens=len(one.actual.prompt_ids) if one.actual else 0,
            first_divergent_step=one.first_divergent_step,
            mean_kl=one.mean_kl,
            top1_agreement=one.top1_agreement,
            verdict=one.findings[0].cause if one.findings else "healthy",
            call=one.call,
        )
        for one in results
        if one.prompt
    ]
    ranked = sorted(findings.values(), key=lambda finding: finding.rank)
    return replace(
        ordered[0],
        findings=tuple(ranked),
        trials=tuple(trials),
        notes=_gathered(ordered, lambda one: one.notes),
        unchecked=_gathered(ordered, lambda one: one.unchecked),
        gaps=_gathered(ordered, lambda one: one.gaps),
        self_reference=any(one.self_reference for one in results),
    )


def identity(finding: Finding) -> tuple[str | None, ...]:
    """Return what two findings of the same fault have in common."""
    return finding.cause, finding.layer, finding.setting, finding.model


def concluded(result: Diagnosis, unchecked: Sequence[str], partial: bool) -> Diagnosis:
    """Add what else was not checked. Unless `partial` accepts them, gaps are a finding where there is no other."""
    if result.gaps and not partial and all(one.rank >= Rank.TIE for one in result.findings):
        advice = f"Give a whole reference, such as the model's source. {PARTIAL}"
        finding = Finding("unknown", "not all was compared", result.gaps, advice, rank=Rank.UNEXPLAINED)
        result = replace(result, findings=(finding, *result.findings))
    every = tuple(dict.fromkeys([*result.unchecked, *unchecked]))
    return replace(result, unchecked=every, notes=tuple(dict.fromkeys([*result.notes, *every])))


def _gathered(results: Sequence[Diagnosis], lines: Callable[[Diagnosis], Sequence[str]]) -> tuple[str, ...]:
    """Return the first result's lines, and those of the others that say more than the same with other figures."""
    found: dict[str, str] = {}
    for result in results:
        source = f"In call {result.call}" if result.call is not None else f"With the prompt {result.prompt[:40]!r}"
        for line in lines(result):
            is_known = result is results[0] or not result.prompt
            found.setdefault(re.sub(r" [\d.,e+-]*\d\b", "", line), line if is_known else f"{source}: {line}")
    return tuple(found.values())


def _importance(result: Diagnosis) -> tuple[int, int, bool]:
    rank = result.findings[0].rank if result.findings else len(Rank) + 1
    return rank, result.call or 0, result.first_divergent_step is None
