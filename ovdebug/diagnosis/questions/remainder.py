"""When no fault was found: is the difference a near tie, or unexplained?"""

from collections.abc import Iterator

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.inquiry import Inquiry, TextInquiry

# Two logits each carry the noise, and the largest of many draws is a few times the typical one.
_WITHIN_NOISE = 5


def ask(inquiry: Inquiry) -> Iterator[Finding]:
    numeric = inquiry.found("layer", "overflow", "state", "runtime-setting", "weight-compression", "unknown")
    measured = f"{inquiry.example.same_input}: {inquiry.gap}."
    if not numeric and min(inquiry.gap.distance, inquiry.floor.distance) > inquiry.agreement:
        paired = inquiry.stages[0].survey.readings
        evidence = (
            measured,
            "No layer's own error stands out." if paired else "The reference has no layers to compare.",
        )
        advice = "Record the reference with every layer (`ovdebug run --record DIR`), or try other inputs"
        advice += "." if inquiry.gap.kl is None else " and --sweep."
        summary = f"the {'outputs' if inquiry.gap.kl is None else 'logits'} differ, and no experiment says why"
        yield Finding("unknown", summary, evidence, advice, rank=Rank.UNEXPLAINED)
    elif isinstance(inquiry, TextInquiry) and not any(finding.rank < Rank.RISK for finding in inquiry.findings):
        if inquiry.answer.error:
            advice, raised = "Check the generation settings and the properties.", (f"{inquiry.answer.error}.",)
            yield Finding("unknown", "GenAI's generate failed", raised, advice, rank=Rank.INPUT)
        elif (step := inquiry.divergence) is not None and (tie := _near_tie(inquiry, step)):
            yield tie
        elif step is not None and not numeric:
            advice = "Check how the reference was generated: it may have sampled, or been given other tokens."
            summary = f"the replies part at step {step}, although the logits agree"
            yield Finding(
                "unknown", summary, (measured, "The flipped token was no near tie."), advice, rank=Rank.UNEXPLAINED
            )


def _near_tie(inquiry: TextInquiry, step: int) -> Finding | None:
    example, noise, label = inquiry.example, inquiry.gap.noise, inquiry.plainest.vocabulary.label
    if step >= min(len(inquiry.tokens), len(example.tokens)):
        return None
    ours, theirs = inquiry.tokens[step], example.tokens[step]
    margin = float(example.logits[step][theirs] - example.logits[step][ours])
    if not 0 <= margin <= _WITHIN_NOISE * noise:
        return None
    evidence = f"In the reference, {label(theirs)} leads {label(ours)} by {margin:.2g}; "
    evidence += f"the measured noise is {noise:.2g} a logit."
    return Finding(
        "near-tie",
        f"step {step} is a toss-up between two tokens",
        (evidence,),
        "The flip itself is not a bug. Compare logits with forced tokens, not texts.",
        confirmed=True,
        origin="compression" if inquiry.stages[0].compressed else "plugin",
        rank=Rank.TIE,
    )
