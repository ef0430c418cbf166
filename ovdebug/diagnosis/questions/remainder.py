"""When no fault was found: is the difference a near tie, or unexplained?"""

from collections.abc import Iterator

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding, Rank

# Two logits each carry the noise, and the largest of many draws is a few times the typical one.
_WITHIN_NOISE = 5


def ask(case: Case) -> Iterator[Finding]:
    explained = any(finding.rank < Rank.RISK for finding in case.findings)
    numeric = case.found("layer", "overflow", "state", "runtime-setting", "weight-compression", "unknown")
    if not numeric and min(case.gap.distance, case.probe_gap.distance) > case.agreement:
        judged = (
            "No layer's own error stands out." if case.survey.readings else "The reference has no layers to compare."
        )
        advice = "Record the reference with every layer (`ovdebug run --record DIR`), or try other prompts and --sweep."
        evidence = (f"With the reference's tokens forced: {case.gap}.", judged)
        yield Finding(
            "unknown", "the logits differ, and no experiment says why", evidence, advice, rank=Rank.UNEXPLAINED
        )
    elif case.answer.error and not explained:
        advice = "Check the generation settings and the properties."
        yield Finding("unknown", "GenAI's generate failed", (f"{case.answer.error}.",), advice, rank=Rank.INPUT)
    elif (step := case.divergence) is not None and not explained:
        if tie := _near_tie(case, step):
            yield tie
        elif not numeric:
            evidence = (f"With the reference's tokens forced: {case.gap}.", "The flipped token was no near tie.")
            advice = "Check how the reference was generated: it may have sampled, or been given other tokens."
            yield Finding(
                "unknown",
                f"the replies part at step {step}, although the logits agree",
                evidence,
                advice,
                rank=Rank.UNEXPLAINED,
            )


def _near_tie(case: Case, step: int) -> Finding | None:
    if step >= min(len(case.answer.tokens), len(case.baseline.tokens)):
        return None
    ours, theirs = case.answer.tokens[step], case.baseline.tokens[step]
    margin = float(case.baseline.logits[step, theirs] - case.baseline.logits[step, ours])
    if not 0 <= margin <= _WITHIN_NOISE * case.gap.noise:
        return None
    label = case.vocabulary.label
    evidence = f"In the reference, {label(theirs)} leads {label(ours)} by {margin:.2g}; "
    evidence += f"the measured noise is {case.gap.noise:.2g} a logit."
    advice = "The flip itself is not a bug. Compare logits with forced tokens, not texts."
    return Finding(
        "near-tie", f"step {step} is a toss-up between two tokens", (evidence,), advice, confirmed=True, rank=Rank.TIE
    )
