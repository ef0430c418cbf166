"""Ops that a plugin computes wrongly."""

from collections import Counter
from dataclasses import replace

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.faulty_ops import FaultyOps, OpsAlone
from ovdebug.diagnosis.model.kernels.faults import FaultKind
from ovdebug.diagnosis.model.kernels.regions import CutEffect
from ovdebug.graph.edits import short_name
from ovdebug.report.findings.precision import F16_RANGE
from ovdebug.report.findings.words import Words, amend, describe
from ovdebug.text import counted, joined, listing

# More than these are too many to read in a sentence.
_NAMED_TYPES = 4
_MOST_KERNELS = 6
_NOT_ALONE = (
    "Taken out of the model, with plain attention, these ops are right. So they were not narrowed down further."
)


@describe.register
def _ops(facts: FaultyOps, finding: Finding) -> Words:
    gap = f"Your model on {facts.device} in {facts.precision}, against the CPU in f32: {facts.gap}."
    types = [op.type for op in finding.op or ()]
    return Words(_summary(facts, types), (gap, *_search(facts)), _advice(facts))


@amend.register
def _in_paged_attention(facts: FaultyOps, words: Words, finding: Finding) -> Words:
    return replace(words.adding(*_search(facts)), summary=f"{words.summary}, from {finding.layer} on")


def _summary(facts: FaultyOps, types: list[str]) -> str:
    if facts.alone is None:
        return f"{facts.module or 'the model'} gives wrong values on {facts.device}"
    counts = Counter(types)
    subject = joined([kind if count == 1 else f"{count} {kind} ops" for kind, count in counts.items()])
    if len(counts) > _NAMED_TYPES:
        subject = f"{len(types)} ops from {types[0]} to {types[-1]}"
    if facts.module:
        subject += f" in {facts.module}"
    s, together = ("s", "") if len(types) == 1 else ("", "together ")
    what = {
        FaultKind.OVERFLOW: f"overflow{s} f16",
        FaultKind.UNSTEADY: f"give{s} values that change from run to run",
        FaultKind.NOT_FINITE: f"give{s} NaN or Inf from values that are in range",
        FaultKind.WRONG: f"{together}give{s} wrong values",
    }
    return f"{subject} {what[facts.alone.kind]} on {facts.device}"


def _search(facts: FaultyOps) -> list[str]:
    lines = [_cuts(facts.cuts)] if facts.cuts else []
    lines += _alone(facts.alone) if facts.alone else [_NOT_ALONE]
    if facts.in_f32:
        lines.append(
            f"On that device in f32, the whole model is {'right' if facts.in_f32[1] else 'wrong'}: {facts.in_f32[0]}."
        )
    lines += _kernels(facts)
    if cure := facts.cure:
        lines.append(f"With {cure.edit}: {cure.gap}. As a control, {cure.proof.control} without that: {cure.control}.")
    return lines


def _cuts(cuts: CutEffect) -> str:
    added, names = f"With a debug output after each of {counted(cuts.count, 'block')}", listing(cuts.names, 3)
    if cuts.by_modules:
        added = f"With {counted(cuts.count, 'debug output')} between modules"
    return {
        "gone": f"{added}, the fault is gone. That needs the one after {names}.",
        "changed": f"{added}: {cuts.gap}. Adding them caused this error. The unchanged model does not have it.",
        "behind all": f"{added}, the fault stays, also with the CPU's values at all of them.",
        "found": f"{added}, the fault stays. With the CPU's values after {names}: {cuts.gap}.",
    }[cuts.fault]


def _alone(alone: OpsAlone) -> list[str]:
    lines = [f"With only {listing([*map(short_name, alone.ops)], 8)} on the device, fed correct inputs: {alone.gap}."]
    if len(alone.ops) > 1:
        lines[0] += " The fault needs each of these ops."
    if alone.further:
        lines.append(f"These are also wrong alone: {listing([*map(short_name, alone.further)])}.")
    if alone.over:
        lines.append(f"In f32, {short_name(alone.over)} reaches {alone.peak:,.0f}; {F16_RANGE}.")
    elif not alone.gap.finite:
        lines.append(f"These values do not overflow: they reach {alone.peak:.3g}.")
    if alone.varies:
        lines.append("A second run gives other values, which suggests uninitialised memory or a race.")
    if alone.is_right_in_f32 is not None:
        lines.append(f"Alone on the same device in f32, they are {'right' if alone.is_right_in_f32 else 'wrong too'}.")
    return lines


def _kernels(facts: FaultyOps) -> list[str]:
    parts = []
    for kernel in facts.kernels:
        name = f"fused into {kernel.name}" if len(kernel.ops) > 1 else kernel.name
        parts.append(f"{joined([*map(short_name, kernel.ops)])}: {name if kernel.name else 'only a view'}")
    if parts and facts.alone and facts.absorbed:
        parts.append(f"none of their own: {listing([*map(short_name, facts.absorbed)], 8)}")
    if len(parts) > _MOST_KERNELS:
        parts = [*parts[:_MOST_KERNELS], "and more"]
    return [f"Kernels: {'; '.join(parts)}."] if parts else []


def _advice(facts: FaultyOps) -> str:
    ways = " or ".join(dict.fromkeys(f"{key}={value}" for key, value in facts.workarounds))
    lines = [f"Pass {ways}."] if ways else []
    if facts.cure:
        lines.append(f"{'Or: ' if ways else ''}Use the copy that --fix writes, which has {facts.cure.edit}.")
    if not (facts.alone and facts.alone.kind == FaultKind.OVERFLOW):
        lines.append("To report it to OpenVINO, add --reproducer DIR.")
    return " ".join(lines) or "Rescale the weights so that this value fits."
