"""The reply that a diagnosis shows is the one that the user got."""

from dataclasses import replace

from ovdebug.diagnosis.result import Diagnosis, Reply
from ovdebug.text import first_difference


def with_own_reply(result: Diagnosis, own: Reply) -> Diagnosis:
    """Put the user's reply in the place of another run's, and drop the ties of that run."""
    if result.actual is None or result.expected is None:
        return result
    if own.text and not own.tokens:
        findings = tuple(one for one in result.findings if one.cause != "near-tie")
        return replace(result, findings=findings, actual=own, expected=None, first_divergent_step=None)
    shorter = min(len(own.tokens), len(result.actual.tokens))
    is_same = own.tokens[:shorter] == result.actual.tokens[:shorter]
    if is_same and not own.chosen_by and len(own.tokens) >= len(result.actual.tokens):
        return result
    step = None if own.chosen_by else first_difference(own.tokens, result.expected.tokens)
    step = None if step == min(len(own.tokens), len(result.expected.tokens)) else step
    is_met = is_same and step is not None
    findings = tuple(one for one in result.findings if is_met or one.cause != "near-tie")
    # Where the export's own settings choose otherwise than the reference's, the two replies are the evidence.
    if own.chosen_by and is_same and any(one.cause == "generation-config" and one.confirmed for one in findings):
        return replace(result, findings=findings)
    expected = None if own.chosen_by else result.expected
    return replace(result, findings=findings, actual=own, expected=expected, first_divergent_step=step)
