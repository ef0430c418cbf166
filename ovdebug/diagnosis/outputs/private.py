"""`--private`: a diagnosis without prompts, replies, paths, or values that were computed from a prompt."""

from dataclasses import replace

from ovdebug.checks.coverage import Compared, Coverage, Missed
from ovdebug.diagnosis.findings import Finding, Quoted
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.runners.devices import FULL_PRECISION


def redacted(result: Diagnosis) -> Diagnosis:
    """Only what is listed here is kept, so that a new field cannot leak."""
    return Diagnosis(
        "a private model",
        "left out by --private",
        result.device,
        result.backend,
        findings=tuple(map(_without_words, result.findings)),
        coverage=tuple(map(_without_values, result.coverage)),
        first_divergent_step=result.first_divergent_step,
        properties={key: value for key, value in result.properties.items() if key in FULL_PRECISION},
        versions=result.versions,
        call=result.call,
        calls_checked=result.calls_checked,
        self_reference=result.self_reference,
        release=result.release,
        stages=tuple(replace(one, detail="") for one in result.stages),
    )


def _without_words(finding: Finding) -> Finding:
    """Any sentence of a finding may quote a token or a path."""
    facts = Quoted(finding.layer or finding.setting or "its details were left out", (), "Ask for it without --private.")
    proof = finding.proof and replace(finding.proof, undoing="undoing it", control="the like for something innocent")
    return replace(finding, facts=facts, also=(), proof=proof, line=None, fix=None)


def _without_values(entry: Coverage) -> Coverage:
    if not entry.values:
        return entry
    if entry.reason == Compared.WHOLE:
        return replace(entry, values={"against": "the reference"})
    text = f"The step {entry.step!r} was {'checked in part' if entry.checked else 'not checked'}."
    return replace(entry, reason=Missed.QUOTED if entry.is_gap else Compared.QUOTED, values={"text": text})
