"""When no fault was found: is the difference a near tie, or unexplained?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ovdebug.checks.logits import logit_error, tie_limit
from ovdebug.checks.precision import AGREEMENT, CACHE, PRECISION
from ovdebug.diagnosis.findings import TIE_ADVICE, Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck, TextCheck
from ovdebug.diagnosis.proof import Proof
from ovdebug.kinds.gap import TOLERABLE_LOSS
from ovdebug.kinds.limits import is_coarse
from ovdebug.tokens.logits import best_token


def ask(check: ModelCheck) -> Iterator[Finding]:
    causes = ("layer", "overflow", "state", "runtime-setting", "weight-compression", "unknown")
    numeric = any(one.cause in causes and one.rank not in (Rank.RISK, Rank.MINOR) for one in check.findings)
    gap, measured = check.gap, f"{check.example.same_input}: {check.gap}."
    is_off = min(gap.worst, check.floor.worst) > check.agreement or gap.worst > check.allowance
    if not numeric and (is_off or (gap.kl or 0) >= TOLERABLE_LOSS):
        probed = check.probes[0] if check.probes else None
        evidence = [measured, *([f"At its worst, {gap.at_its_worst}."] if gap.kl is not None and gap.finite else [])]
        if probed:
            evidence.append(
                "No layer's own error stands out." if probed.verdicts else "The reference has no layers to compare."
            )
        advice = "Try other inputs, and report it with `ovdebug env`."
        if probed and not probed.survey.complete:
            advice = "Give the source as the reference, or a trace with every layer (`ovdebug run --record DIR`)."
        summary = f"the {'outputs' if gap.kl is None else 'logits'} differ, and no experiment says why"
        yield Finding("unknown", summary, tuple(evidence), advice, rank=Rank.UNEXPLAINED)
    elif isinstance(check, TextCheck) and not any(finding.rank < Rank.RISK for finding in check.findings):
        if check.answer.error:
            advice, raised = "Check the generation settings and the properties.", (f"{check.answer.error}.",)
            yield Finding("unknown", "GenAI's generate failed", raised, advice, rank=Rank.INPUT)
        elif (step := check.divergence) is not None and (tie := _tie(check, step)):
            yield tie
        elif step is not None and not numeric:
            advice = "Check how the reference was generated: it may have sampled, or been given other tokens."
            summary = f"the replies part at step {step}, although the logits agree"
            yield Finding(
                "unknown", summary, (measured, "The flipped token was no near tie."), advice, rank=Rank.UNEXPLAINED
            )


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
    said = f"In the reference, {label(theirs)} leads {label(ours)} by {lead:.2g}"
    tie = Finding("near-tie", f"step {step} is a toss-up between two tokens", (said,), TIE_ADVICE, rank=Rank.TIE)
    ask = _gone_in_f32 if best_token(check.outputs_in_f32[step]) == theirs else _within_the_noise
    return ask(check, step, lead, tie)


def _gone_in_f32(check: TextCheck, step: int, lead: float, tie: Finding) -> Finding | None:
    """The same IR in f32 takes the reference's token, so the device's rounding has turned it, if that is healthy."""
    theirs, in_f32 = check.example.tokens[step], check.outputs_in_f32[step]
    limit = tie_limit(check.example.logits[step], check.allowance)
    if lead > limit or logit_error(check.outputs[step], in_f32).size > check.allowance:
        return None
    setting: str | None = None
    if is_coarse(check.run.properties.get(CACHE)):
        setting = CACHE
    elif check.precision != "f32":
        setting = PRECISION
    before = check.tokens[step] != theirs
    after = best_token(in_f32) != theirs
    control = best_token(check.repeated[step]) != theirs
    return replace(
        tie,
        evidence=(
            f"{tie.evidence[0]}; rounding in this run explains up to {limit:.1g}.",
            "The same IR in f32 does not flip.",
        ),
        proof=Proof.of_signs("running it in f32, with nothing quantised", "running it again", before, after, control),
        setting=setting,
        origin="plugin",
    )


def _within_the_noise(check: TextCheck, step: int, lead: float, tie: Finding) -> Finding | None:
    example, probed = check.example, check.export_probe
    level = probed.healthy_level if probed else AGREEMENT
    limits = np.array([tie_limit(row, level) for row in example.logits])
    if lead > limits[step]:
        return None
    steps = zip(example.logits, check.outputs_in_f32, example.tokens, strict=True)
    leads = np.array([row[token] - row[best_token(own)] for row, own, token in steps])
    flips, close = leads > 0, leads <= limits
    signs = bool(flips.any()), bool((flips & ~close).any()), bool((flips & close).any())
    return replace(
        tie,
        evidence=(f"{tie.evidence[0]}; two healthy runs in f32 differ by up to {limits[step]:.1g}.",),
        proof=Proof.of_signs("leaving out the steps whose lead is within the noise", "leaving out the others", *signs),
        origin="compression" if check.is_compressed else None,
    )
