"""Where does the first NaN or Inf arise, and what would overflow in f16?"""

from collections.abc import Iterator

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.survey import NonFinite
from ovdebug.runners.devices import runs_python_ops

F16_MAX = 65504.0
_ADVICE = (
    "Run with INFERENCE_PRECISION_HINT=f32, or set ACTIVATIONS_SCALE_FACTOR on a GPU, "
    "or rescale this module's weights so that its output fits."
)


def ask(case: Case) -> Iterator[Finding]:
    if first := case.survey.non_finite:
        yield _located(case, first)


def ask_of_headroom(case: Case) -> Iterator[Finding]:
    """Predict an overflow from a run that had none."""
    peaks = f32_peaks(case)
    if not peaks or case.found("overflow", "layer"):
        return
    if not (over := [name for name, peak in peaks.items() if peak > F16_MAX]):
        name = max(peaks, key=peaks.__getitem__)
        if peaks[name] > F16_MAX / 4:
            case.notes.append(
                f"f16 headroom is only {F16_MAX / peaks[name]:.1f} times: {name} reaches {peaks[name]:,.0f}."
            )
        return
    evidence = [f"In f32, {over[0]} reaches {peaks[over[0]]:,.0f}; f16 ends at {F16_MAX:,.0f}."]
    confirmed = False
    if runs_python_ops(case.subject.device) and not case.subject.emulate:
        emulated = case.gap_with(emulate="f16")
        confirmed = not emulated.finite or emulated.distance > 10 * max(case.gap.distance, case.agreement)
        evidence.append(f"With f16 emulated (--emulate f16): {emulated}.")
    module = case.survey.modules[over[0]]
    summary = f"{module} will overflow in f16, as on a GPU or an NPU"
    yield Finding("overflow", summary, tuple(evidence), _ADVICE, confirmed=confirmed, layer=module, rank=Rank.RISK)


def f32_peaks(case: Case) -> dict[str, float]:
    """Return each point's largest magnitude, from whichever side ran in f32."""
    in_f32 = case.probe_settings.get("INFERENCE_PRECISION_HINT") == "f32"
    return case.survey.peaks if in_f32 else case.survey.reference_peaks


def _located(case: Case, first: NonFinite) -> Finding:
    counts = " and ".join(f"{count} {kind}" for count, kind in ((first.inf, "Inf"), (first.nan, "NaN")) if count)
    evidence = [f"At step {first.step}, {first.name} has {counts} of {first.size} values. All before it are finite."]
    precision = case.probe_settings.get("INFERENCE_PRECISION_HINT", "f32")
    peak = case.survey.reference_peaks.get(first.name)
    if peak is not None and peak < float("inf"):
        evidence.append(
            f"The reference reaches {peak:,.0f} there"
            + (f"; f16 ends at {F16_MAX:,.0f}." if precision == "f16" else ".")
        )
        after = case.gap_assigning({first.name})
        evidence.append(f"With the reference's values there: {after}.")
    confirmed = peak is not None and peak < float("inf") and after.finite
    if precision != "f32" and (wide := case.gap_in_f32) is not None:
        evidence.append(f"In f32: {wide}.")
        confirmed = confirmed or wide.finite
    advice = (
        _ADVICE if precision != "f32" else "This is in f32: look for NaN, Inf or huge values in this module's weights."
    )
    setting = "INFERENCE_PRECISION_HINT" if precision != "f32" else None
    summary = f"{first.module or first.name} is the first module whose output is not finite"
    return Finding(
        "overflow",
        summary,
        tuple(evidence),
        advice,
        confirmed=confirmed,
        layer=first.module or first.name,
        setting=setting,
    )
