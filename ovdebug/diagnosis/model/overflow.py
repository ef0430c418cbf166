"""Where does the first NaN or Inf arise, and what would overflow in f16?"""

from collections.abc import Iterator
from math import inf

from ovdebug.checks.precision import F16_MAX, GROUP, PRECISION, SCALE, noise, output_limit
from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.proof import Proof
from ovdebug.runners.devices import has_taps, is_npu

_RESCALE = "rescale this module's weights so that its output fits."
_IN_F32 = "It happens in f32: look for NaN, Inf or huge values in its weights, and for a mask that hides a whole row."


def ask(check: ModelCheck, probed: ProbedLayers) -> Iterator[Finding]:
    if not (first := probed.survey.non_finite):
        return
    counts = " and ".join(f"{count} {kind}" for count, kind in ((first.inf, "Inf"), (first.nan, "NaN")) if count)
    evidence = [f"At step {first.step}, {first.name} has {counts} of {first.size} values. All before it are finite."]
    precision, peak = probed.settings.get(PRECISION, "f32"), probed.survey.reference_peaks.get(first.name)
    proof, fix = None, None
    # Against itself, a model that is not finite in f32 either does not show whose fault that is.
    origin: Origin | None = None if probed.origin == "plugin" else probed.origin
    if peak is not None and peak < inf:
        names = list(probed.survey.modules)
        after, origin = probed.gap_assigning({first.name}), probed.origin
        control = probed.gap_assigning(names[: names.index(first.name)])
        limit = f"; f16 ends at {F16_MAX:,.0f}" if precision == "f16" else ""
        evidence += [f"The reference reaches {peak:,.0f} there{limit}.", f"With the reference's values there: {after}."]
        # The user's own run must have the symptom: the probe's cuts can make a NaN too.
        signs = not (check.gap.finite or probed.gap.finite), not after.finite, not control.finite
        proof = Proof.of_signs("assigning the reference there", "assigning it to every layer before", *signs)
    wide = None if precision == "f32" else check.in_f32()
    if wide is not None:
        evidence.append(f"In f32: {wide.gap}.")
        fix = {"properties": {PRECISION: "f32"}} if wide.gap.finite else None
        if not (proof and proof.holds) and wide.gap.finite:
            signs = not check.gap.finite, not wide.gap.finite, not wide.control.finite
            proof = Proof.of_signs(wide.said, "running it again in 16 bits", *signs)
    in_f32_too = precision == "f32" or (wide is not None and not wide.gap.finite)
    yield Finding(
        "overflow",
        f"{first.module or first.name} is the first module whose output is not finite",
        tuple(evidence),
        _IN_F32 if in_f32_too else _advice(check, offer_f32=wide is not None),
        proof=proof,
        layer=first.module or first.name,
        setting=None if in_f32_too else PRECISION,
        origin=origin,
        fix=fix,
    )


def ask_of_headroom(check: ModelCheck) -> Iterator[Finding]:
    """Predict an overflow from a run that had none."""
    if not check.probes or check.found("overflow", "layer") or not (peaks := f32_peaks(check.probes[0])):
        return
    probed, subject = check.probes[0], check.subject
    over = [name for name, peak in peaks.items() if peak > F16_MAX]
    if over and check.precision == "f16" and not check.is_probed:
        check.notes.append(f"{over[0]} reaches {peaks[over[0]]:,.0f}, beyond f16, but {subject.device} copes with it.")
        return
    if not over:
        name = max(peaks, key=peaks.__getitem__)
        if peaks[name] > F16_MAX / 4:
            check.notes.append(
                f"f16 headroom is only {F16_MAX / peaks[name]:.1f} times: {name} reaches {peaks[name]:,.0f}."
            )
        return
    evidence = [f"In f32, {over[0]} reaches {peaks[over[0]]:,.0f}; f16 ends at {F16_MAX:,.0f}."]
    proof = None
    if has_taps(subject.device, subject.release) and not subject.emulate:
        narrow = check.changing(emulate="f16").gap
        # bf16 has fewer digits than f16, and the range of f32.
        healthy = 2 * check.gap.worst + max(output_limit(noise(["bf16"])), check.allowance)
        if narrow.worst <= healthy and narrow.kl is None:
            return  # Among single ops, such a value is usually a mask.
        wide, control = check.changing(emulate="bf16").gap, check.changing(emulate="f16", **{GROUP: "0"}).gap
        evidence.append(f"With f16 emulated (--emulate f16): {narrow}. With bf16, which has the range: {wide}.")
        proof = Proof.of_gaps(
            "emulating bf16 instead", "f16 with unquantised activations", narrow, wide, control, healthy
        )
    module = probed.survey.modules[over[0]]
    summary = f"{module} will overflow in f16, as on a GPU or an NPU"
    yield Finding(
        "overflow",
        summary,
        tuple(evidence),
        f"There, run with {PRECISION}=f32, or set {SCALE} on a GPU, or {_RESCALE}",
        proof=proof,
        layer=module,
        origin="plugin",
        rank=Rank.RISK,
    )


def _advice(check: ModelCheck, offer_f32: bool) -> str:
    ways = [f"run with {PRECISION}=f32"] if offer_f32 else []
    if check.precision == "f16" and not is_npu(check.subject.device):
        ways.append(f"{'raise' if SCALE in check.subject.properties else 'set'} {SCALE} on a GPU")
    text = ", or ".join([*ways, _RESCALE])
    return text[0].upper() + text[1:]


def f32_peaks(probed: ProbedLayers) -> dict[str, float]:
    """Return each point's largest magnitude, from whichever side ran in f32."""
    return probed.survey.peaks if probed.settings.get(PRECISION) == "f32" else probed.survey.reference_peaks
