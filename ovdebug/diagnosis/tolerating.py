"""Rounding that is as large as its format predicts is expected, until it costs more than the user allows."""

from dataclasses import dataclass, replace

from ovdebug.checks.coverage import MODEL, Coverage, Missed
from ovdebug.checks.precision import GROUP
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.result import Diagnosis

# docs/export.md has the measurements that both rest on.
MAX_KL = 0.3
# For outputs that are no logits: a relative L2 error, at which two vectors have a cosine of 0.99.
MAX_ERROR = 0.14


@dataclass(frozen=True)
class Allowed:
    """`limit` is on the mean KL, or where there is none on the outputs' error."""

    limit: float
    is_kl: bool


def tolerating(result: Diagnosis, max_kl: float | None) -> Diagnosis:
    findings = [_judged(one, MAX_KL if max_kl is None else max_kl) for one in result.findings]
    is_unproven = any(one.is_tolerated and one.cause == "weight-compression" and not one.confirmed for one in findings)
    gaps = [Coverage.of(MODEL, Missed.ROUNDING_UNPROVEN)] * is_unproven
    findings.sort(key=lambda one: one.expected)
    return replace(result, findings=tuple(findings), coverage=(*result.coverage, *gaps))


def _is_slight(finding: Finding) -> bool:
    return finding.rank == Rank.MINOR or (finding.setting == GROUP and finding.facts.gap.kl is None)


def _judged(finding: Finding, max_kl: float) -> Finding:
    """A default's rounding counts with the weights' where it costs less than those do, or has no KL to go by."""
    is_default = finding.cause == "runtime-setting" and finding.origin == "plugin" and _is_slight(finding)
    if not (finding.cause == "weight-compression" or (is_default and finding.confirmed)):
        return finding
    gap = finding.facts.gap
    allowed = Allowed(MAX_ERROR, False) if gap.kl is None else Allowed(max_kl, True)
    also = (*(one for one in finding.also if not isinstance(one, Allowed)), allowed)
    return replace(finding, also=also, is_tolerated=gap.loss <= allowed.limit)
