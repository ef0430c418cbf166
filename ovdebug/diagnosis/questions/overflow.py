"""Where does the first NaN or Inf arise, and what would overflow in f16?"""

from collections.abc import Iterator
from math import inf

from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.inquiry import Inquiry
from ovdebug.diagnosis.layers.stage import PRECISION, Stage
from ovdebug.runners.devices import runs_python_ops

F16_MAX = 65504.0
_ADVICE = (
    "Run with INFERENCE_PRECISION_HINT=f32, or set ACTIVATIONS_SCALE_FACTOR on a GPU, "
    "or rescale this module's weights so that its output fits."
)
_IN_F32 = (
    "This is in f32: look for NaN, Inf or huge values in this module's weights, and for a mask that hides a whole row."
)


def ask(inquiry: Inquiry, stage: Stage) -> Iterator[Finding]:
    if not (first := stage.survey.non_finite):
        return
    counts = " and ".join(f"{count} {kind}" for count, kind in ((first.inf, "Inf"), (first.nan, "NaN")) if count)
    evidence = [f"At step {first.step}, {first.name} has {counts} of {first.size} values. All before it are finite."]
    precision, peak = stage.settings.get(PRECISION, "f32"), stage.survey.reference_peaks.get(first.name)
    confirmed, fix = False, None
    # Against itself, a model that is not finite in f32 either does not show whose fault that is.
    origin: Origin | None = None if stage.origin == "plugin" else stage.origin
    if peak is not None and peak < inf:
        after, origin = stage.gap_assigning({first.name}), stage.origin
        limit = f"; f16 ends at {F16_MAX:,.0f}" if precision == "f16" else ""
        evidence += [f"The reference reaches {peak:,.0f} there{limit}.", f"With the reference's values there: {after}."]
        confirmed = after.finite
    if precision != "f32" and (wide := inquiry.gap_in_f32()) is not None:
        evidence.append(f"In f32: {wide}.")
        confirmed, fix = confirmed or wide.finite, {"properties": {PRECISION: "f32"}} if wide.finite else None
    yield Finding(
        "overflow",
        f"{first.module or first.name} is the first module whose output is not finite",
        tuple(evidence),
        _IN_F32 if precision == "f32" else _ADVICE,
        confirmed=confirmed,
        layer=first.module or first.name,
        setting=None if precision == "f32" else PRECISION,
        origin=origin,
        fix=fix,
    )


def ask_of_headroom(inquiry: Inquiry) -> Iterator[Finding]:
    """Predict an overflow from a run that had none."""
    stage, subject = inquiry.stages[0], inquiry.subject
    peaks = f32_peaks(stage)
    if not peaks or inquiry.found("overflow", "layer"):
        return
    if not (over := [name for name, peak in peaks.items() if peak > F16_MAX]):
        name = max(peaks, key=peaks.__getitem__)
        if peaks[name] > F16_MAX / 4:
            inquiry.notes.append(
                f"f16 headroom is only {F16_MAX / peaks[name]:.1f} times: {name} reaches {peaks[name]:,.0f}."
            )
        return
    evidence = [f"In f32, {over[0]} reaches {peaks[over[0]]:,.0f}; f16 ends at {F16_MAX:,.0f}."]
    confirmed = False
    if runs_python_ops(subject.device) and not subject.emulate:
        emulated = inquiry.gap_with(emulate="f16")
        confirmed = not emulated.finite or emulated.distance > 10 * max(inquiry.gap.distance, inquiry.agreement)
        if not confirmed and emulated.kl is None:
            return  # Among single ops, such a value is usually a mask.
        evidence.append(f"With f16 emulated (--emulate f16): {emulated}.")
    module = stage.survey.modules[over[0]]
    summary = f"{module} will overflow in f16, as on a GPU or an NPU"
    yield Finding(
        "overflow",
        summary,
        tuple(evidence),
        _ADVICE,
        confirmed=confirmed,
        layer=module,
        origin="plugin",
        rank=Rank.RISK,
    )


def f32_peaks(stage: Stage) -> dict[str, float]:
    """Return each point's largest magnitude, from whichever side ran in f32."""
    return stage.survey.peaks if stage.settings.get(PRECISION) == "f32" else stage.survey.reference_peaks
