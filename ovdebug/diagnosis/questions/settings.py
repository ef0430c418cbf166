"""Does a runtime setting, or the attention backend, cost the agreement? Change one at a time."""

from collections.abc import Iterator

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.gap import Gap
from ovdebug.errors import OvdebugError
from ovdebug.runtime.devices import FULL_PRECISION, is_npu, unquantised

_PRECISION = "INFERENCE_PRECISION_HINT"
# A plugin's default for a compressed model, or a device's for any, is worth a finding only beyond this much KL.
_TOLERABLE_KL = 0.02


def ask(case: Case) -> Iterator[Finding]:
    if case.survey.non_finite:
        return
    yield from _ask_of_precision(case)
    gap, floor = case.gap, case.probe_gap
    if _worse(case, floor, gap):
        if case.subject.tappable and case.subject.backend == "PA":
            evidence = (f"Your pipeline, with paged attention: {gap}.", f"The same IR with SDPA: {floor}.")
            advice = "Keep to paged attention. The other findings are about the SDPA path."
            yield Finding(
                "state",
                "SDPA is wrong where paged attention is right",
                evidence,
                advice,
                True,
                None,
                "ATTENTION_BACKEND",
                2.4,
            )
    elif _worse(case, gap, floor):
        yield from _ask_of_pipeline(case)


def _worse(case: Case, gap: Gap, than: Gap) -> bool:
    """Whether one run is clearly further from the reference than another. Errors from two sources add as squares."""
    return gap.distance > 1.25 * than.distance + case.agreement / 2 and gap.distance > case.agreement


def _ask_of_precision(case: Case) -> Iterator[Finding]:
    current, gap = case.probe_settings.get(_PRECISION, "f32"), case.gap
    if current == "f32" or (gap.kl < _TOLERABLE_KL and gap.top1 == 1):
        return
    if (wide := case.gap_in_f32) is not None and wide.distance < gap.distance / 2:
        rank = 1.8 if gap.kl >= _TOLERABLE_KL else 6.5
        yield _finding(_PRECISION, current, "f32", gap, wide, True, rank)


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
    if best is not None and (restored or (together and not _worse(case, together, floor))):
        rank = 5.5 if case.compressed and floor.kl > gap.kl / 2 and best not in subject.properties else 3
        finding = _finding(best, subject.effective[best], exact[best], gap, trials[best], True, rank)
        if together:
            both = ", ".join(f"{key}={value}" for key, value in exact.items())
            evidence = (*finding.evidence, f"With {both}: {together}.")
            finding = Finding(finding.cause, finding.summary, evidence, f"Pass {both}.", True, None, best, rank)
        yield finding
    else:
        yield _ask_of_backend(case)


def _ask_of_backend(case: Case) -> Finding:
    subject, gap, floor = case.subject, case.gap, case.probe_gap
    evidence: tuple[str, ...]
    if subject.tappable and subject.backend == "PA":
        try:
            other = case.gap_with(ATTENTION_BACKEND="SDPA")
        except OvdebugError:
            other = gap
        if _worse(case, gap, other):
            evidence = (f"With paged attention: {gap}.", f"With SDPA: {other}.")
            advice = 'Pass ATTENTION_BACKEND="SDPA", and report it with `ovdebug env`.'
            return Finding(
                "state",
                "paged attention is wrong where SDPA is right",
                evidence,
                advice,
                True,
                None,
                "ATTENTION_BACKEND",
                1.9,
            )
    if is_npu(subject.device):
        evidence = (
            f"In the NPU's LLM mode: {gap}.",
            f"A static-shape copy without a cache, on the same device: {floor}.",
        )
        advice = "The fault is in the LLM mode's cache, padding or partitioning. Report it with `ovdebug env`."
        return Finding(
            "state", "cached decoding on the NPU differs from a full recompute", evidence, advice, True, rank=1.9
        )
    evidence = (
        f"As you run it: {gap}.",
        f"With every layer an output of the model: {floor}.",
        "No setting explains it.",
    )
    advice = "Extra outputs undo fusions and buffer reuse, so suspect those. Report it with `ovdebug env`."
    return Finding("unknown", "the error vanishes when the layers are looked at", evidence, advice, rank=2.6)


def _finding(setting: str, current: str, wanted: str, before: Gap, after: Gap, confirmed: bool, rank: float) -> Finding:
    assert setting in FULL_PRECISION
    evidence = (f"With {setting}={current}: {before}.", f"With {setting}={wanted} and nothing else changed: {after}.")
    advice = f"Pass {setting}={wanted} to the pipeline, at some cost in speed or memory."
    return Finding(
        "runtime-setting", f"{setting}={current} costs accuracy", evidence, advice, confirmed, None, setting, rank
    )
