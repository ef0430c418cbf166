"""When no fault was found: is the difference a near tie, or unexplained?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.coverage import Missed
from ovdebug.checks.logits import logit_error, tie_limit
from ovdebug.checks.precision import AGREEMENT, CACHE, PRECISION
from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.kinds.gap import TOLERABLE_LOSS, Gap
from ovdebug.kinds.limits import is_coarse
from ovdebug.tokens.logits import best_token


@dataclass(frozen=True)
class UnexplainedGap:
    """`has_layers` is None where no layer was measured. `is_complete` says that the reference has them all."""

    gap: Gap
    first_step: int
    has_layers: bool | None
    is_complete: bool


@dataclass(frozen=True)
class GenerateError:
    error: str


@dataclass(frozen=True)
class PartedReplies:
    step: int
    gap: Gap


@dataclass(frozen=True)
class NearTie:
    """The reference's token, `theirs`, has a `lead` over `ours`, within the `limit` of rounding."""

    step: int
    ours: str
    theirs: str
    lead: float
    limit: float


def ask(check: ModelCheck) -> Iterator[Finding]:
    if any(one.reason == Missed.ROUTER_TIE_ON_NPU for one in check.coverage):
        return
    causes = ("layer", "overflow", "state", "runtime-setting", "weight-compression", "unknown")
    numeric = any(one.cause in causes and one.rank not in (Rank.RISK, Rank.MINOR) for one in check.findings)
    gap, first_step = check.gap, check.example.first_step
    is_off = min(gap.worst, check.floor.worst) > check.agreement or gap.worst > check.allowance
    if not numeric and (is_off or (gap.kl or 0) >= TOLERABLE_LOSS):
        probed = check.probes[0] if check.probes else None
        has_layers, is_complete = (bool(probed.verdicts), probed.survey.complete) if probed else (None, True)
        yield Finding("unknown", UnexplainedGap(gap, first_step, has_layers, is_complete), rank=Rank.UNEXPLAINED)
    elif isinstance(check, TextCheck) and not any(finding.rank < Rank.RISK for finding in check.findings):
        check = check.on_its_own_reply()
        if check.answer.error:
            yield Finding("unknown", GenerateError(check.answer.error), rank=Rank.INPUT)
        elif (step := check.divergence) is not None and (tie := _tie(check, step)):
            yield tie
        elif step is not None and not numeric:
            yield Finding("unknown", PartedReplies(first_step + step, gap), rank=Rank.UNEXPLAINED)


def _tie(check: TextCheck, step: int) -> Finding | None:
    """A router's tie comes first where the token is the reference's without it."""
    router, wanted = check.router_tie, check.example.tokens[step : step + 1]
    if router and wanted and best_token(check.outputs[step]) == wanted[0]:
        return router
    return _near_tie(check, step) or router


def _near_tie(check: TextCheck, step: int) -> Finding | None:
    """A lead is measured against what healthy runs do, never against the error of the model in question."""
    example, label = check.example, check.baseline.vocabulary.label
    if step >= min(len(check.tokens), len(example.tokens)):
        return None
    ours, theirs = check.tokens[step], example.tokens[step]
    if (lead := float(example.logits[step][theirs] - example.logits[step][ours])) < 0:
        return None
    tie = NearTie(example.first_step + step, label(ours), label(theirs), lead, limit=0)
    ask = _gone_in_f32 if best_token(check.outputs_in_f32[step]) == theirs else _within_the_noise
    return ask(check, step, tie)


def _gone_in_f32(check: TextCheck, step: int, tie: NearTie) -> Finding | None:
    """The same IR in f32 takes the reference's token, so the device's rounding has turned it, if that is healthy."""
    theirs, in_f32 = check.example.tokens[step], check.outputs_in_f32[step]
    limit = tie_limit(check.example.logits[step], check.allowance)
    if tie.lead > limit or logit_error(check.outputs[step], in_f32).size > check.allowance:
        return None
    setting: str | None = None
    if is_coarse(check.run.properties.get(CACHE)):
        setting = CACHE
    elif check.precision != "f32":
        setting = PRECISION
    change, control = (
        ("running it in f32, with nothing quantised", best_token(in_f32)),
        best_token(check.repeated[step]),
    )
    proof = test(lambda token: token != theirs, check.tokens[step], change, (AGAIN, control))
    return Finding("near-tie", replace(tie, limit=limit), proof=proof, setting=setting, origin="plugin", rank=Rank.TIE)


def _within_the_noise(check: TextCheck, step: int, tie: NearTie) -> Finding | None:
    example, probed = check.example, check.export_probe
    level = probed.healthy_level if probed else AGREEMENT
    limits = np.array([tie_limit(row, level) for row in example.logits])
    if tie.lead > limits[step]:
        return None
    steps = zip(example.logits, check.outputs_in_f32, example.tokens, strict=False)
    leads = np.array([row[token] - row[best_token(own)] for row, own, token in steps])
    flips, close = leads > 0, leads <= limits
    change, control = (
        ("leaving out the tokens whose lead is within rounding", ~close),
        ("leaving out the others", close),
    )
    proof = test(lambda kept: bool((flips & kept).any()), np.ones_like(close), change, control)
    origin: Origin | None = "compression" if check.is_compressed else None
    return Finding("near-tie", replace(tie, limit=float(limits[step])), proof=proof, origin=origin, rank=Rank.TIE)
