"""Modules and weights that are wrong."""

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.faulty_modules import (
    CoarserReference,
    FaultyModule,
    ModuleError,
    WrongTail,
    WrongWeights,
)
from ovdebug.graph.ir import block
from ovdebug.graph.weight_check import WeightVerdict, other_checkpoint
from ovdebug.report.findings.words import REPORT_IT, Words, describe
from ovdebug.text import listing

_EXPORT_AGAIN = "Export again to rule out a damaged file."
_CHECKPOINT = "The reference may be another checkpoint, such as the base of a fine-tuned model."
_ONLY_IN = {
    "prompt": "Only the prompt pass is wrong.",
    "decoding": "The prompt pass is right, and every decode step is wrong.",
}


@describe.register
def _module(facts: FaultyModule, finding: Finding) -> Words:
    place = f"{finding.layer} computes"
    if facts.widespread:
        place = f"{finding.layer} and the same module of {len(facts.modules) - 1} more blocks compute"
    expert = "" if finding.expert is None else f" in expert {finding.expert}"
    evidence = [f"The reference runs {facts.missing}, but the IR has none of its ops."] if facts.missing else []
    evidence += [*_error(facts.error, facts.weight), *_details(facts, finding), *_experiment(facts, finding)]
    return Words(f"{place} wrong values{expert}", tuple(evidence), _advice(facts, finding))


def _error(error: ModuleError, weight: WeightVerdict | None) -> list[str]:
    direct = [f"Its weight differs: {weight.detail}."] if weight else []
    if error.explains is None:
        return [*direct, f"This input does not show that: the module adds an error of only {error.size:.2g}."]
    what, size = error.explains
    if what == "unrounded":
        still = (
            f"{error.name or 'its output'} is still off by {error.size:.2g} (relative L2), first at position {size:,}"
        )
        return [f"With the reference's weights in place of the rounded ones, {still}.", *direct]
    reason = {
        "weights": f"the rounding of its weights ({error.weight_type}) explains {size:.2g}",
        "siblings": f"in the other layers, it is off by {size:.1g}",
        "precision": f"rounding could explain at most {size:.1g}",
    }[what]
    name = error.name or "its output"
    lines = [f"Fed the reference's inputs, {name} is off by {error.size:.2g} (relative L2); {reason}.", *direct]
    if error.factor is not None and not weight:
        lines.append(f"The output is the reference's times {error.factor:.4g}.")
    if error.channel is not None:
        lines.append(f"The error is largest in output channel {error.channel}.")
    if error.only_in:
        lines.append(_ONLY_IN[error.only_in])
    elif error.right_until is not None:
        lines.append(f"It is right up to position {error.right_until}.")
    return lines


def _details(facts: FaultyModule, finding: Finding) -> list[str]:
    lines = []
    if facts.routed:
        wrong, others = facts.routed
        lines.append(f"All {wrong} wrong tokens went to expert {finding.expert}. The {others} that did not are right.")
    if facts.after_router:
        lines.append(f"The fault is after {facts.after_router}: in the choice of experts, their shares or the experts.")
    if facts.widespread:
        numbers = listing([block(one).rpartition(".")[2] for one in facts.modules], 8)
        lines.append(f"The same place is off in {len(facts.modules)} blocks ({numbers}), so look at what they share.")
    elif len(facts.modules) > 1:
        lines.append(f"Several of its parts are off: {listing(facts.modules)}.")
    if facts.table:
        lines.append(f"Its frequencies are stored as {facts.table}, and that rounding grows with the position.")
    if facts.is_uncapped:
        lines.append("config.json has attn_logit_softcapping, which the export's attention leaves out.")
    return lines


def _experiment(facts: FaultyModule, finding: Finding) -> list[str]:
    is_export = finding.origin == "export"
    change = "Removing this module's error" if is_export else "Using the reference's values there"
    if facts.is_compressed:
        change += ", with the other weights' rounding undone,"
    lines = [f"Against the reference, the model has {facts.gap}.", f"{change} gives {facts.alone}."]
    if facts.every:
        lines.append(f"With every suspect module corrected: {facts.every}.")
    others = "all healthy layers" if is_export else "the layers before it"
    return [*lines, f"As a control, doing that to {others} instead gives {facts.control}."]


def _advice(facts: FaultyModule, finding: Finding) -> str:
    if facts.table and facts.is_quantised:
        return "Export with --weight-format fp32, and compress that."
    if facts.table:
        return "Export with --weight-format fp32, or with int8 weights, which leaves this table in f32."
    reproducer = "again with --reproducer DIR, and report it to"
    advice = f"The same IR is right on the CPU in f32. Run this {reproducer} OpenVINO."
    if finding.origin == "export":
        advice = f"{_EXPORT_AGAIN} If the fault stays, run this {reproducer} optimum-intel."
    if facts.widespread and facts.weight and facts.weight.status == "wrong" and "times" not in facts.weight.detail:
        return f"{_CHECKPOINT} If not: {advice[0].lower()}{advice[1:]}"
    return advice


@describe.register
def _coarser(facts: CoarserReference, finding: Finding) -> Words:
    return Words(
        "the reference is less precise than the model",
        (f"Its weights are {facts.weight_type}, so its own rounding would be blamed on the model.",),
        "Give a reference that is at least as precise as the model.",
    )


@describe.register
def _weights(facts: WrongWeights, finding: Finding) -> Words:
    if finding.layer:
        evidence = tuple(f"{one.name}: {one.detail}." for one in facts.weights)
        return Words(f"the weight of {finding.layer} is not the reference's", evidence, _EXPORT_AGAIN)
    count = other_checkpoint(facts.weights) or f"{facts.off} of {facts.total} modules with weights are off"
    if finding.origin:
        return Words(f"nearly every layer is off on {facts.device}", (f"{count}.",), REPORT_IT)
    advice = f"{_CHECKPOINT} Give the one that was exported."
    return Words("the weights differ nearly everywhere", (f"{count}.",), advice)


@describe.register
def _tail(facts: WrongTail, finding: Finding) -> Words:
    return Words(
        f"the ops between {finding.layer} and the {'output' if facts.gap.kl is None else 'logits'} are wrong",
        (f"With the reference's values at {facts.last} and at every layer before it: {facts.gap}.",),
        _EXPORT_AGAIN if finding.origin == "export" else "Report it to OpenVINO.",
    )
