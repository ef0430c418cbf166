"""What narrow types cost: overflows, rounded weights and runtime settings."""

from dataclasses import replace

from ovdebug.checks.precision import F16_MAX, PRECISION, SCALE, bits
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.compression import RoundedAlike, RoundingUndone, WeightRounding
from ovdebug.diagnosis.model.overflow import FirstNonFinite, OverflowRisk
from ovdebug.diagnosis.model.settings import CostlySetting
from ovdebug.diagnosis.tolerating import Allowed
from ovdebug.kinds.gap import TOLERABLE_LOSS
from ovdebug.report.findings.ties import on_the_same_input
from ovdebug.report.findings.words import Words, amend, describe
from ovdebug.runners.prompts import settings_text
from ovdebug.text import counted

F16_RANGE = f"f16 ends at {F16_MAX:,.0f}"
_RESCALE = "rescale this module's weights so that its output fits."
_USUAL = {
    8: "For comparison, SmolLM2-135M has a mean KL of about 0.003 with 8 bits.",
    4: "For comparison, SmolLM2-135M has a mean KL of 0.1 to 0.4 with 4 bits in groups of 64, and 0.3 to 1.5 with 4 "
    "bits per channel.",
}
_IN_F32 = (
    "It happens in f32 too: look for NaN, Inf or huge values in its weights, and for a mask that hides a whole row."
)


@describe.register
def _non_finite(facts: FirstNonFinite, finding: Finding) -> Words:
    first = facts.value
    counts = " and ".join(f"{count} {kind}" for count, kind in ((first.inf, "Inf"), (first.nan, "NaN")) if count)
    evidence = [f"At step {first.step}, {first.name} has {counts} of {first.size} values. All before it are finite."]
    if facts.assigned:
        limit = f"; {F16_RANGE}" if facts.precision == "f16" else ""
        evidence.append(f"The reference reaches {facts.peak:,.0f} there{limit}.")
        evidence.append(f"With the reference's values there: {facts.assigned}.")
    ways = [f"run with {PRECISION}=f32"] if facts.in_f32 else []
    if facts.can_scale:
        ways.append(f"{'raise' if facts.has_scale else 'set'} {SCALE} on a GPU")
    advice = ", or ".join([*ways, _RESCALE]) if finding.setting else _IN_F32
    summary = f"{first.module or first.name} is the first module whose output is not finite"
    return _finite_in_f32(facts, Words(summary, tuple(evidence), advice[0].upper() + advice[1:]), finding)


@amend.register
def _finite_in_f32(facts: FirstNonFinite, words: Words, finding: Finding) -> Words:
    return words.adding(f"In f32: {facts.in_f32}.") if facts.in_f32 else words


@describe.register
def _risk(facts: OverflowRisk, finding: Finding) -> Words:
    evidence = [f"In f32, {facts.name} reaches {facts.peak:,.0f}; {F16_RANGE}."]
    if facts.emulated:
        narrow, wide = facts.emulated
        evidence.append(f"With f16 emulated (--emulate f16): {narrow}. With bf16, which has the range of f32: {wide}.")
    advice = f"There, run with {PRECISION}=f32, or set {SCALE} on a GPU, or {_RESCALE}"
    return Words(f"{finding.layer} will overflow in f16, as on a GPU or an NPU", tuple(evidence), advice)


@describe.register
def _rounding(facts: WeightRounding, finding: Finding) -> Words:
    weights = " and ".join(f"{count} {kind}" for kind, count in facts.types)
    evidence = [
        on_the_same_input(facts.gap),
        f"The {weights} weight tensors each add a relative error of {min(facts.errors):.2g} to {max(facts.errors):.2g}"
        + (f", typically {facts.ratio:.2f} times what their format predicts." if facts.ratio else "."),
    ]
    if facts.compared:
        evidence.append(f"{facts.compared} of them were compared with the reference's: all are rounded correctly.")
    if flips := facts.flips:
        evidence.append(
            f"Their rounding changes the experts in {counted(len(flips), 'choice')} of a router. The first, at "
            f"position {flips[0].position} in {flips[0].name}, has a margin of {flips[0].margin:.2g}."
        )
    blame = "No single layer is at fault."
    if facts.is_opaque:
        blame = "Not every weight's rounding can be predicted, so a fault may hide among them."
    if facts.gap.kl is not None and (usual := _USUAL.get(min(bits(kind) for kind, _ in facts.types))):
        evidence.append(usual)
    return Words("the weights' rounding explains the difference", tuple(evidence), f"{blame} {_wider(facts)}")


@amend.register
def _allowed(facts: Allowed, words: Words, finding: Finding) -> Words:
    limit = f"--max-kl {facts.limit:g}" if facts.is_kl else f"the error of {facts.limit:g} that rounding may have"
    if not finding.is_tolerated:
        return words.adding(f"Your model's difference from the reference is more than {limit}.")
    advice = f"Nothing, if the quality is good enough. {words.advice}"
    return replace(words.adding(f"Your model's difference from the reference is within {limit}."), advice=advice)


def _wider(facts: WeightRounding) -> str:
    """Go by what the weights cost alone, in f32, and name only a wider format than the one in use."""
    if facts.cost.loss <= TOLERABLE_LOSS:
        return "This much is usual for these weights; a wider format removes it."
    narrowest = min(bits(kind) for kind, _ in facts.types)
    wider = "int8" if narrowest < 8 else "fp16" if narrowest < 16 else "fp32"
    recipe = ", or let `ovdebug recipe` find the weights that are worth more bits"
    return f"To lose less, export with {wider} weights{recipe if narrowest < 8 and facts.cost.kl is not None else ''}."


@amend.register
def _undone(facts: RoundingUndone, words: Words, finding: Finding) -> Words:
    extent = f" for tokens {facts.steps[0]} to {facts.steps[-1]}" if facts.steps else ""
    words = words.adding(
        f"Undoing the weights' rounding{extent} gives {facts.after}. As a control, correcting everything else gives "
        f"{facts.control}."
    )
    by_blocks = "In the middle of the prompt, that removed each block's whole error, whatever its cause."
    return words.adding(by_blocks) if facts.by_blocks else words


@amend.register
def _rounded_alike(facts: RoundedAlike, words: Words, finding: Finding) -> Words:
    return words.adding(f"Given the same rounded weights, the original model agrees with yours: {facts.gap}.")


@describe.register
def _setting(facts: CostlySetting, finding: Finding) -> Words:
    current, wanted = (f"{finding.setting}={value}" for value in (facts.current, facts.wanted))
    evidence = [f"With {current}: {facts.gap}.", f"With {wanted}: {facts.changed}."]
    advice = f"Pass {wanted}, at some cost in speed or memory."
    if facts.switched:
        evidence.append(f"GenAI then also changes to {facts.switched}. With that change alone: {facts.control}.")
    if facts.together:
        every, gap = facts.together
        evidence.append(f"With {settings_text(every)}: {gap}.")
        advice = f"Pass {settings_text(every)}."
    if facts.same_weights:
        evidence.append("These figures are against the same weights in f32.")
    return Words(f"{current} costs accuracy", tuple(evidence), advice)


@amend.register
def _right_in_f32(facts: CostlySetting, words: Words, finding: Finding) -> Words:
    return words.adding(f"With {PRECISION}={facts.wanted}: {facts.changed}.")
