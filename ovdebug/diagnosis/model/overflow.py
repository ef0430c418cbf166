"""Where does the first NaN or Inf arise, and what would overflow in f16?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

from ovdebug.checks.precision import F16_MAX, GROUP, PRECISION, SCALE, noise, output_limit
from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.survey import NonFinite
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.kinds.gap import Gap
from ovdebug.runners.devices import has_taps, is_npu


@dataclass(frozen=True)
class FirstNonFinite:
    """`assigned` is the gap with the reference's values there, which reach `peak`. `can_scale` is for a GPU in f16."""

    value: NonFinite
    precision: str
    peak: float | None
    assigned: Gap | None
    in_f32: Gap | None
    can_scale: bool
    has_scale: bool


@dataclass(frozen=True)
class OverflowRisk:
    """A value that is too large for f16, and the gaps with f16 and with bf16 `emulated`."""

    name: str
    peak: float
    emulated: tuple[Gap, Gap] | None


def ask(check: ModelCheck, probed: ProbedLayers) -> Iterator[Finding]:
    if not (first := probed.survey.non_finite):
        return
    precision, peak = probed.settings.get(PRECISION, "f32"), probed.survey.reference_peaks.get(first.name)
    proof, after = None, None
    # Against itself, a model that is not finite in f32 either does not show whose fault that is.
    origin: Origin | None = None if probed.origin == "plugin" else probed.origin
    if peak is not None and peak < inf:
        names = list(probed.survey.modules)
        after, origin = probed.gap_assigning({first.name}), probed.origin
        control = "using them in every layer before it", probed.gap_assigning(names[: names.index(first.name)])
        # The user's own run must have the symptom: the probe's cuts can make a NaN too.
        original = check.gap if check.gap.finite else probed.gap
        proof = test(lambda gap: not gap.finite, original, ("using the reference's values there", after), control)
    wide = None if precision == "f32" else check.in_f32()
    is_cured = wide is not None and wide.gap.finite
    if wide and is_cured and not (proof and proof.holds):
        proof = test(
            lambda gap: not gap.finite, check.gap, (wide.said, wide.gap), (f"{AGAIN} in 16 bits", wide.control)
        )
    value = replace(first, step=check.example.first_step + first.step)
    scale = check.precision == "f16" and not is_npu(check.subject.device), SCALE in check.subject.properties
    yield Finding(
        "overflow",
        FirstNonFinite(value, precision, peak, after, wide.gap if wide else None, *scale),
        proof=proof,
        layer=first.module or first.name,
        setting=None if precision == "f32" or (wide and not is_cured) else PRECISION,
        origin=origin,
        fix={"properties": {PRECISION: "f32"}} if is_cured else None,
    )


def ask_of_headroom(check: ModelCheck) -> Iterator[Finding]:
    """Predict an overflow from a run that had none."""
    peaks, subject = f32_peaks(check.probes[0]) if check.probes else {}, check.subject
    if check.sound and isinstance(check, TextCheck) and check.example.peak:
        peaks = dict([check.example.peak])
    if check.found("overflow", "layer") or not peaks:
        return
    over = [name for name, peak in peaks.items() if peak > F16_MAX]
    if over and check.precision == "f16" and not check.is_probed:
        check.notes.append(f"{over[0]} reaches {peaks[over[0]]:,.0f}, beyond f16, but {subject.device} handles it.")
        return
    if not over:
        name = max(peaks, key=peaks.__getitem__)
        if peaks[name] > F16_MAX / 4:
            check.notes.append(
                f"f16 headroom is only {F16_MAX / peaks[name]:.1f} times: {name} reaches {peaks[name]:,.0f}. "
                "That is no fault here, but another input could overflow on a GPU or an NPU."
            )
        return
    proof, emulated = None, None
    if has_taps(subject.device, subject.release) and not subject.emulate:
        narrow = check.changing(emulate="f16").gap
        # bf16 has fewer digits than f16, and the range of f32.
        healthy = 2 * check.gap.worst + max(output_limit(noise(["bf16"])), check.allowance)
        if narrow.worst <= healthy and narrow.kl is None:
            return  # Among single ops, such a value is usually a mask.
        wide, control = check.changing(emulate="bf16").gap, check.changing(emulate="f16", **{GROUP: "0"}).gap
        change, emulated = ("emulating bf16 instead", wide), (narrow, wide)
        proof = test(lambda gap: gap.worst, narrow, change, ("f16 with unquantised activations", control), healthy)
    facts, module = OverflowRisk(over[0], peaks[over[0]], emulated), check.probes[0].survey.modules[over[0]]
    yield Finding("overflow", facts, proof=proof, layer=module, origin="plugin", rank=Rank.RISK)


def f32_peaks(probed: ProbedLayers) -> dict[str, float]:
    """Return each point's largest magnitude, from whichever side ran in f32."""
    return probed.survey.peaks if probed.settings.get(PRECISION) == "f32" else probed.survey.reference_peaks
