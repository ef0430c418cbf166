"""Does a runtime setting, or the attention backend, cost the agreement? Change one at a time."""

from collections.abc import Iterator
from dataclasses import replace

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.gap import Gap
from ovdebug.runners.devices import is_npu, unquantised

_BACKEND = "ATTENTION_BACKEND"
_PRECISION = "INFERENCE_PRECISION_HINT"
# A plugin's default for a compressed model, or a device's for any, is worth a finding only beyond this much KL.
_TOLERABLE_KL = 0.02


def ask(case: Case) -> Iterator[Finding]:
    if case.survey.non_finite:
        return
    yield from _ask_of_precision(case)
    gap, floor = case.gap, case.probe_gap
    if _worse(case, gap, floor):
        yield from _ask_of_pipeline(case)
    elif case.found("layer", "state") and floor.distance > 2 * gap.distance and _is_paged(case):
        evidence = (f"Your pipeline, with paged attention: {gap}.", f"The same IR with SDPA: {floor}.")
        summary = "paged attention is less affected than SDPA"
        advice = "Keep to paged attention. The findings above were measured with SDPA."
        yield Finding("state", summary, evidence, advice, confirmed=True, setting=_BACKEND, rank=Rank.SYMPTOM)


def _is_paged(case: Case) -> bool:
    return case.subject.tappable and case.subject.backend == "PA"


def _worse(case: Case, gap: Gap, than: Gap) -> bool:
    """Whether one run is clearly further from the reference than another. Errors from two sources add as squares."""
    return gap.distance > 1.25 * than.distance + case.agreement / 2 and gap.distance > case.agreement


def _ask_of_precision(case: Case) -> Iterator[Finding]:
    current, gap = case.probe_settings.get(_PRECISION, "f32"), case.gap
    if current == "f32" or (gap.kl < _TOLERABLE_KL and gap.top1 == 1):
        return
    if (wide := case.gap_in_f32) is not None and wide.distance < gap.distance / 2:
        rank = Rank.PRECISION if gap.kl >= _TOLERABLE_KL else Rank.MINOR
        yield _finding(_PRECISION, current, "f32", gap, wide, rank)


def _ask_of_pipeline(case: Case) -> Iterator[Finding]:
    subject, gap, floor = case.subject, case.gap, case.probe_gap
    quantised = any(reading.traits.storage for reading in case.survey.readings) or not case.survey.readings
    exact = {
        key: value for key, value in unquantised(subject.device).items() if subject.effective.get(key, value) != value
    }
    if not quantised:
        exact.pop("DYNAMIC_QUANTIZATION_GROUP_SIZE", None)  # It applies to quantised weights only.
    usual = subject.effective.get("KV_CACHE_PRECISION", "u8") in ("u8", "i8", "f16", "bf16", "f32")
    expected = quantised and usual and not {*exact} & {*subject.properties} and gap.kl - floor.kl < _TOLERABLE_KL
    if expected and exact and (case.divergence is None or case.compressed):
        case.notes.append(f"The default {' and '.join(exact)} raise mean KL from {floor.kl:.2g} to {gap.kl:.2g}.")
        return
    trials = {}
    for key, value in exact.items():
        trials[key] = case.gap_with(**{key: value})
        if not _worse(case, trials[key], floor):
            break
    best = min(trials, key=lambda key: trials[key].distance, default=None)
    restored = best is not None and not _worse(case, trials[best], floor)
    together = case.gap_with(**exact) if len(trials) > 1 and not restored else None
    if best is None or not (restored or (together and not _worse(case, together, floor))):
        yield _ask_of_backend(case)
        return
    minor = case.compressed and floor.kl > gap.kl / 2 and best not in subject.properties
    finding = _finding(
        best, subject.effective[best], exact[best], gap, trials[best], Rank.MINOR if minor else Rank.SETTING
    )
    if together:
        both = ", ".join(f"{key}={value}" for key, value in exact.items())
        finding = replace(finding, evidence=(*finding.evidence, f"With {both}: {together}."), advice=f"Pass {both}.")
    yield finding


def _ask_of_backend(case: Case) -> Finding:
    gap, floor = case.gap, case.probe_gap
    rank = Rank.SYMPTOM if case.found("layer") else Rank.STATE
    if _is_paged(case) and _worse(case, gap, other := case.gap_with(**{_BACKEND: "SDPA"})):
        evidence = (f"With paged attention: {gap}.", f"With SDPA: {other}.")
        summary = "paged attention is further from the reference than SDPA"
        advice = f'Pass {_BACKEND}="SDPA", and report it with `ovdebug env`.'
        return Finding("state", summary, evidence, advice, confirmed=True, setting=_BACKEND, rank=rank)
    if is_npu(case.subject.device):
        evidence = (f"In the NPU's LLM mode: {gap}.", f"In a static-shape copy without a cache: {floor}.")
        summary = "cached decoding on the NPU differs from a full recompute"
        advice = "The fault is in the LLM mode's cache, padding or partitioning. Report it with `ovdebug env`."
        return Finding("state", summary, evidence, advice, confirmed=True, rank=rank)
    evidence = (f"As you run it: {gap}, which no setting explains.", f"With every layer an output: {floor}.")
    advice = "Extra outputs undo fusions and buffer reuse, so suspect those. Report it with `ovdebug env`."
    return Finding("unknown", "the error vanishes when the layers are looked at", evidence, advice, rank=Rank.SYMPTOM)


def _finding(setting: str, current: str, wanted: str, before: Gap, after: Gap, rank: Rank) -> Finding:
    evidence = (f"With {setting}={current}: {before}.", f"With {setting}={wanted} and nothing else changed: {after}.")
    summary = f"{setting}={current} costs accuracy"
    advice = f"Pass {setting}={wanted} to the pipeline, at some cost in speed or memory."
    return Finding("runtime-setting", summary, evidence, advice, confirmed=True, setting=setting, rank=rank)
