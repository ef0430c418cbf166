"""Does a runtime setting, or the attention backend, cost the agreement? Change one at a time."""

from collections.abc import Iterator
from dataclasses import replace

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.inquiry import Inquiry
from ovdebug.diagnosis.layers.stage import CACHE, GROUP, PRECISION
from ovdebug.kinds.gap import TOLERABLE_LOSS, Gap
from ovdebug.runners.devices import HALF_CACHE_PRECISIONS, is_npu, unquantised

_BACKEND = "ATTENTION_BACKEND"
# Errors from two sources add as squares, so a second one as large as three quarters of the first adds this much.
_CLEARLY_MORE = 1.25


def ask(inquiry: Inquiry) -> Iterator[Finding]:
    if inquiry.stages[-1].survey.non_finite:
        return
    yield from _ask_of_precision(inquiry)
    gap, floor = inquiry.gap, inquiry.floor
    if _worse(inquiry, gap, floor):
        yield from _ask_of_quantising(inquiry)
    elif inquiry.found("layer", "state") and floor.distance > 2 * gap.distance and inquiry.run.backend == "PA":
        evidence = (f"Your pipeline, with paged attention: {gap}.", f"The same IR with SDPA: {floor}.")
        summary = "paged attention is less affected than SDPA"
        advice = "Keep to paged attention. The findings above were measured with SDPA."
        yield Finding(
            "state", summary, evidence, advice, confirmed=True, setting=_BACKEND, origin="export", rank=Rank.SYMPTOM
        )


def _worse(inquiry: Inquiry, gap: Gap, than: Gap) -> bool:
    """Whether one run is clearly further from the reference than another."""
    return gap.distance > max(_CLEARLY_MORE * than.distance + inquiry.agreement / 2, inquiry.agreement)


def _ask_of_precision(inquiry: Inquiry) -> Iterator[Finding]:
    gap = inquiry.gap
    costly = gap.distance > inquiry.agreement if gap.kl is None else gap.kl >= TOLERABLE_LOSS
    if inquiry.precision == "f32" or not (costly or gap.top1 not in (1, None)):
        return
    first = inquiry.stages[0]
    if first.origin == "export" and first.gap.distance >= gap.distance / 2:
        return  # The IR is as far off in f32.
    if (wide := inquiry.gap_in_f32()) is not None and wide.distance < gap.distance / 2:
        yield _finding(inquiry, PRECISION, inquiry.precision, "f32", wide, Rank.PRECISION if costly else Rank.MINOR)


def _ask_of_quantising(inquiry: Inquiry) -> Iterator[Finding]:
    subject, effective, gap, floor = inquiry.subject, inquiry.run.properties, inquiry.gap, inquiry.floor
    stage = inquiry.stages[0]
    quantised = stage.quantised or not stage.survey.readings
    exact = unquantised(subject.device, subject.properties)
    if inquiry.run.backend == "PA" and effective.get(PRECISION) == "bf16":
        # In bf16, paged attention cannot be built with an f32 cache.
        exact |= {key: "bf16" for key in (CACHE, *HALF_CACHE_PRECISIONS) if key in exact}
    # The group size applies to quantised weights only, and the cache to a model that has one.
    applies = {GROUP: quantised, CACHE: gap.kl is not None}
    exact = {
        key: value for key, value in exact.items() if effective.get(key, value) != value and applies.get(key, True)
    }
    usual = effective.get(CACHE, "u8") in ("u8", "i8", "f16", "bf16", "f32") and not {*exact} & {*subject.properties}
    harmless = gap.loss - floor.loss < TOLERABLE_LOSS and (
        gap.kl is None or not quantised or not inquiry.parted or stage.compressed
    )
    if usual and exact and harmless:
        measure = "the outputs' error" if gap.kl is None else "mean KL"
        inquiry.notes.append(
            f"With the default {' and '.join(exact)}, {measure} goes from {floor.loss:.2g} to {gap.loss:.2g}."
        )
        return
    trials = {}
    for key, value in exact.items():
        trials[key] = inquiry.gap_with(**{key: value})
        if not _worse(inquiry, trials[key], floor):
            break
    best = min(trials, key=lambda key: trials[key].distance, default=None)
    restored = best is not None and not _worse(inquiry, trials[best], floor)
    together = inquiry.gap_with(**exact) if len(trials) > 1 and not restored else None
    if best is None or not (restored or (together and not _worse(inquiry, together, floor))):
        yield _ask_of_backend(inquiry)
        return
    minor = stage.compressed and floor.loss > gap.loss / 2 and best not in subject.properties
    finding = _finding(inquiry, best, effective[best], exact[best], trials[best], Rank.MINOR if minor else Rank.SETTING)
    if together:
        every = ", ".join(f"{key}={value}" for key, value in exact.items())
        evidence = (*finding.evidence, f"With {every}: {together}.")
        finding = replace(finding, evidence=evidence, advice=f"Pass {every}.", fix={"properties": exact})
    yield finding


def _ask_of_backend(inquiry: Inquiry) -> Finding:
    gap, floor = inquiry.gap, inquiry.floor
    rank = Rank.SYMPTOM if inquiry.found("layer") else Rank.STATE
    if inquiry.run.backend == "PA" and _worse(inquiry, gap, other := inquiry.gap_with(**{_BACKEND: "SDPA"})):
        evidence = (f"With paged attention: {gap}.", f"With SDPA: {other}.")
        summary = "paged attention is further from the reference than SDPA"
        advice, fix = f'Pass {_BACKEND}="SDPA", and report it with `ovdebug env`.', {"properties": {_BACKEND: "SDPA"}}
        return Finding(
            "state", summary, evidence, advice, confirmed=True, setting=_BACKEND, origin="plugin", fix=fix, rank=rank
        )
    if is_npu(inquiry.subject.device) and gap.kl is not None:
        evidence = (f"In the NPU's LLM mode: {gap}.", f"In a static-shape copy without a cache: {floor}.")
        summary = "cached decoding on the NPU differs from a full recompute"
        advice = "The fault is in the LLM mode's cache, padding or partitioning. Report it with `ovdebug env`."
        return Finding("state", summary, evidence, advice, confirmed=True, origin="plugin", rank=rank)
    evidence = (f"As you run it: {gap}, which no setting explains.", f"With every layer an output: {floor}.")
    advice = "Extra outputs undo fusions and buffer reuse, so suspect those. Report it with `ovdebug env`."
    summary = "the error vanishes when the layers are looked at"
    return Finding("unknown", summary, evidence, advice, origin="plugin", rank=Rank.SYMPTOM)


def _finding(inquiry: Inquiry, setting: str, current: str, wanted: str, after: Gap, rank: Rank) -> Finding:
    return Finding(
        "runtime-setting",
        f"{setting}={current} costs accuracy",
        (f"With {setting}={current}: {inquiry.gap}.", f"With {setting}={wanted}: {after}."),
        f"Pass {setting}={wanted}, at some cost in speed or memory.",
        confirmed=True,
        setting=setting,
        origin="application" if setting in inquiry.subject.properties else "plugin",
        fix={"properties": {setting: wanted}},
        rank=rank,
    )
