"""Which module is broken? One whose own error nothing explains, and without which the outputs are right."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from ovdebug.checks.precision import CLEARLY_MORE, PRECISION, SIGMAS, unit
from ovdebug.diagnosis.findings import REPORT_IT, Finding, Rank
from ovdebug.diagnosis.model.layers.blame import MOST_FINDINGS, Place, grouped, keys, missing_modules
from ovdebug.diagnosis.model.layers.experts import faulty_expert
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import Verdict, rms
from ovdebug.diagnosis.proof import Proof
from ovdebug.graph.ir import block
from ovdebug.graph.weight_check import other_checkpoint
from ovdebug.kinds.gap import Gap
from ovdebug.text import listing

_ADVICE = {
    "export": "Export again to rule out a damaged file. If the fault stays, write a reproducer with --reproducer DIR "
    "and report it to optimum-intel.",
    "plugin": "This is against the same IR on the CPU in f32. Write a reproducer with --reproducer DIR "
    "and report it to OpenVINO.",
}
_TABLE = "Export with --weight-format fp32, or with int8 weights, which leaves this table in f32."
_CAP = "config.json has attn_logit_softcapping, which the export's attention leaves out."
# For describing a fault, not for finding it: a share that is nearly all, and a run of tokens that may be chance.
_MOSTLY, _FEW_TOKENS = 0.9, 3
_CHECKPOINT = "The reference may be another checkpoint, such as the base of a fine-tuned model."


def ask(probed: ProbedLayers) -> Iterator[Finding]:
    if not probed.survey.readings:
        probed.unchecked.append("Layers were not judged: the reference has none under this model's names and shapes.")
    if not probed.survey.readings or probed.survey.non_finite:
        yield from () if probed.survey.non_finite else _ask_of_weights(probed)
        return
    if not probed.survey.complete:
        probed.unchecked.append(
            f"The reference has only some of the layers, {probed.survey.paired:.0%}, so a fault may be missed or named "
            "loosely."
        )
    if refusal := _ask_of_the_reference(probed):
        yield refusal
        return
    _note_the_window(probed)
    if probed.traded:
        how = "AWQ moved scales between these modules" if probed.survey.awq else "These modules trade a scale"
        probed.notes.append(f"{how}. Judged in pairs, the scales cancel: {listing(probed.traded, 3)}.")
    if probed.unpaired:
        probed.notes.append(
            f"The reference draws the edge of {listing(sorted(probed.unpaired), 3)} elsewhere, as another version of "
            "transformers may. The values after it were judged instead."
        )
    uncapped = _excuse_the_cap(probed)
    groups = grouped(probed, probed.suspects)
    # Rounding is no fault, so in a compressed model it is taken out of every experiment, where it would hide the rest.
    innocent = keys(probed.verdicts) - keys(probed.suspects)
    rounding = (keys(probed.rounded) | uncapped) & innocent
    for group in groups[:MOST_FINDINGS]:
        alone = probed.gap_undoing(keys(group) | rounding)
        mended = probed.gap_undoing(keys(probed.suspects) | rounding)
        control = probed.gap_undoing(innocent if probed.origin == "export" else _innocent_before(probed))
        name = group[0].reading.name
        if min(alone.distance, mended.distance) > 2 * max(probed.gap.distance, control.distance) + probed.agreement:
            probed.unchecked.append(f"{name} holds something else than in the reference, and was set aside.")
        elif _is_rounded_table(group) and len(groups) == 1 and control.worst <= probed.agreement * 2:
            probed.notes.append(f"The export rounds the constants of {name}, which costs little here: {control}.")
        else:
            yield _finding(probed, group, alone, mended, control, _healthy_level(probed, group, innocent))
    if others := [group[0].reading.module for group in groups[MOST_FINDINGS:]]:
        probed.notes.append(f"More modules have unexplained own error: {listing(others)}.")
    yield from _ask_of_tail(probed)


def _note_the_window(probed: ProbedLayers) -> None:
    if not probed.survey.spans:
        return
    (begin, end), off = probed.example.passes[0].middle, probed.outline_suspects
    blocks = listing([*dict.fromkeys(map(block, probed.survey.spans))], 2)
    line = f"the prompt's tokens {begin} to {end - 1:,}, only whole blocks were compared, not modules, in {blocks}."
    if f"For {line}" not in probed.unchecked:
        on_device = f"On {probed.probe.device} in {probed.settings.get(PRECISION, 'f32')}, for"
        probed.unchecked.append(f"{'For' if probed.origin == 'export' else on_device} {line}")
    if off := [name for name in off if name not in {block(one.reading.name) for one in probed.suspects}]:
        probed.unchecked.append(f"Some of those tokens are off in {listing(off)}, where no module was found for it.")


def _is_uncapped(probed: ProbedLayers, verdict: Verdict) -> bool:
    traits = verdict.reading.traits
    return probed.origin == "export" and probed.survey.drops_cap and traits.reads_cache and not traits.has_weights


def _excuse_the_cap(probed: ProbedLayers) -> set[str]:
    """Export drops the cap on attention's logits. Where that does not reach the outputs, return its points."""
    uncapped = keys(one for one in probed.verdicts if _is_uncapped(probed, one))
    if not uncapped & keys(probed.suspects):
        return uncapped
    if (cost := probed.gap_undoing(keys(probed.verdicts) - uncapped)).worst > probed.agreement:
        return set()
    probed.notes.append(f"{_CAP} That costs little here: {cost}.")
    probed.verdicts = [replace(one, excess=0.0) if one.reading.key in uncapped else one for one in probed.verdicts]
    return uncapped


def _ask_of_the_reference(probed: ProbedLayers) -> Finding | None:
    if coarser := probed.coarser_reference:
        evidence = (f"Its weights are {coarser}, so its own rounding would be blamed on the model.",)
        advice = "Give a reference that is at least as precise as the model."
        return Finding("unknown", "the reference is coarser than the model", evidence, advice, rank=Rank.LAYER)
    weighted = [verdict for verdict in probed.verdicts if verdict.reading.traits.has_weights]
    if (off := sum(verdict.suspect for verdict in weighted)) <= max(len(weighted) / 2, 3):
        return None
    said = other_checkpoint(probed.weights) or f"{off} of {len(weighted)} modules with weights are off"
    if probed.origin != "export":
        summary, advice = f"nearly every layer is off on {probed.probe.device}", REPORT_IT
        return Finding("unknown", summary, (f"{said}.",), advice, origin=probed.origin, rank=Rank.LAYER)
    advice = f"{_CHECKPOINT} Give the one that was exported."
    return Finding("unknown", "the weights differ nearly everywhere", (f"{said}.",), advice, rank=Rank.LAYER)


def _ask_of_weights(probed: ProbedLayers) -> Iterator[Finding]:
    """Where no layer pairs, the weights are all that there is to go by."""
    if said := other_checkpoint(probed.weights):
        yield Finding("unknown", "the weights differ nearly everywhere", (f"{said}.",), _CHECKPOINT, rank=Rank.LAYER)
    elif wrong := [one for one in probed.weights if one.status == "wrong"]:
        yield Finding(
            "layer",
            f"the weight of {wrong[0].module} is not the reference's",
            tuple(f"{one.name}: {one.detail}." for one in wrong[:MOST_FINDINGS]),
            "Export again to rule out a damaged file.",
            layer=wrong[0].module,
            origin=probed.origin,
            rank=Rank.LAYER,
        )


def _innocent_before(probed: ProbedLayers) -> set[str]:
    """The reference's values after a fault would hide it, so a device's control stops short of the first suspect."""
    order = [verdict.reading.key for verdict in probed.verdicts]
    return {*order[: order.index(probed.suspects[0].reading.key)]}


def _is_rounded_table(group: list[Verdict]) -> bool:
    return all(
        not (one.weight or one.reading.traits.has_weights) and one.reading.traits.constants != "f32" for one in group
    )


def _healthy_level(probed: ProbedLayers, group: list[Verdict], innocent: set[str]) -> float:
    """Of rounded weights, measure what an error does there that is clearly more than their rounding."""
    readings = [one.reading for one in group if one.reading.explained and probed.compressed]
    shares = {one.key: min(CLEARLY_MORE * rms(one.explained) / (rms(one.own) or 1), 1.0) for one in readings}
    if not shares:
        return probed.healthy_level
    return max(probed.healthy_level, probed.gap_undoing(innocent | keys(probed.suspects), shares).worst)


def _finding(
    probed: ProbedLayers, group: list[Verdict], alone: Gap, mended: Gap, control: Gap, healthy: float
) -> Finding:
    place, missing = Place.of(group), missing_modules(probed).get(block(group[0].reading.name))
    place = replace(place, module=missing) if missing else place
    modules, widespread, verdict = place.modules, place.widespread, place.verdict
    evidence = [f"The reference runs {missing}, but the IR has none of its ops."] if missing else []
    evidence += _describe(verdict, with_siblings=not widespread)
    expert, shown = (not widespread and faulty_expert(probed, verdict)) or (None, [])
    evidence += shown
    if (router := verdict.reading.traits.router) and expert is None and not any(one.weights for one in group):
        # No value between the router's scores and the sum of the experts pairs with the reference's.
        place = replace(place, module=place.module.removesuffix(".experts"))
        evidence.append(f"The fault lies after {router[0]}: in the choice of experts, their shares or the experts.")
    advice = _ADVICE[probed.origin]
    if widespread:
        numbers = listing([block(one).rpartition(".")[2] for one in modules], 8)
        evidence.append(f"The same place is off in {len(modules)} blocks ({numbers}), so look at what they share.")
        if verdict.weight and verdict.weight.status == "wrong" and "times" not in verdict.weight.detail:
            advice = f"{_CHECKPOINT} If not: {advice[0].lower()}{advice[1:]}"
    elif len(modules) > 1:
        evidence.append(f"Several of its parts are off: {listing(modules)}.")
    if _is_rounded_table(group) and verdict.reading.traits.is_rotary and probed.origin == "export":
        evidence.append(
            f"Its frequencies are stored as {verdict.reading.traits.constants}, and positions multiply that."
        )
        advice = _TABLE if not probed.quantised else "Export with --weight-format fp32, and compress that."
    if _is_uncapped(probed, verdict):
        evidence.append(_CAP)
    undoing = "taking its own error out" if probed.origin == "export" else "assigning the reference there"
    if probed.compressed:
        undoing += ", and the other weights' rounding"
    evidence.append(f"After {undoing}: {probed.gap} becomes {alone}.")
    if len(keys(group)) < len(keys(probed.suspects)):
        evidence.append(f"With every suspect treated so: {mended}.")
    others = f"the same for {'all sound layers' if probed.origin == 'export' else 'the layers before it'} instead"
    evidence.append(f"With {others}: {control}.")
    return Finding(
        "layer",
        f"{place} {'compute' if widespread else 'computes'} wrong values"
        + f" in expert {expert}" * (expert is not None),
        tuple(evidence),
        advice,
        expert=expert,
        proof=Proof.of_gaps(undoing, others, probed.gap, alone, control, healthy),
        layer=place.module,
        origin=probed.origin,
        op=verdict.reading.traits.ops or None,
        rank=Rank.LAYER,
    )


def _describe(verdict: Verdict, with_siblings: bool) -> list[str]:
    reading, over = verdict.reading, verdict.over
    direct = [f"Its weight against the reference's: {verdict.weight.detail}."] if verdict.weight else []
    if verdict.excess <= 1:
        return [*direct, f"On this input, its own error of {rms(reading.own):.2g} does not show that."]
    own, gain = np.array(reading.own), np.array(reading.gain)
    what = reading.name if reading.name != reading.module else "its output"
    explains = (
        f"its weights ({reading.traits.weight}) explain {rms(reading.explained):.2g}" if reading.explained else ""
    )
    siblings = f"other blocks have {verdict.siblings:.1g}" if verdict.siblings is not None and with_siblings else ""
    reason = explains or siblings or f"its precision explains under {verdict.limits.max():.1g}"
    lines = [f"On the reference's inputs, {what} is off by {rms(own[over]):.2g} (relative L2); {reason}.", *direct]
    factor = median(gain[over].tolist())
    if verdict.test == "gain" or abs(factor) > _MOSTLY * median(own[over].tolist()):
        if not direct:
            lines.append(f"The output is the reference's times {1 + factor:.4g}.")
    elif verdict.test == "channel" and reading.channels is not None:
        lines.append(f"The error is largest in output channel {int(reading.channels[0].argmax())}.")
    if not _tells_tokens_apart(verdict):
        return lines
    if passes := _wrong_passes(verdict):
        lines.append(passes)
    elif (first := int(over.argmax())) > _FEW_TOKENS:
        lines.append(f"It is right up to position {reading.positions[first] - 1}.")
    return lines


def _tells_tokens_apart(verdict: Verdict) -> bool:
    """Near the rounding error, single tokens pass or fail by chance."""
    is_clear = verdict.excess >= 2 if verdict.reading.explained else verdict.excess > 1
    return is_clear and verdict.test != "channel" and any(verdict.reading.steps)


def _wrong_passes(verdict: Verdict) -> str | None:
    """Say so if a module is wrong only in the prompt's pass, or only in decoding."""
    is_decoded = np.array(verdict.reading.steps) > 0
    prompt, decoding = verdict.over[~is_decoded], verdict.over[is_decoded]
    if prompt.mean() < 1 - _MOSTLY and decoding.all() and not verdict.reading.traits.is_rotary:
        return "The prompt pass is right, and every decode step is wrong."
    return "Only the prompt pass is wrong." if prompt.any() and not decoding.any() else None


def _ask_of_tail(probed: ProbedLayers) -> Iterator[Finding]:
    """With the last layer replaced too, only the ops between it and the output can be wrong."""
    survey = probed.survey
    last = next(reversed(survey.modules))
    if probed.gap.kl is None and len(survey.outputs) > 1:
        return  # Another output may come from layers that the reference lacks.
    if survey.own_outputs is None or not survey.readings or survey.readings[-1].key != last:
        return
    gap = probed.example.gap(survey.own_outputs)
    rounding = unit(survey.tail_storage) * (probed.origin == "export")
    if rounding:
        probed.unchecked.append(
            f"The last {survey.tail_storage} weight has no module, so it was only held to its type."
        )
    if gap.worst > SIGMAS * max(probed.noise, rounding):
        module = survey.modules[last]
        evidence = (f"With the reference's values at {last} and at every layer before it: {gap}.",)
        yield Finding(
            "layer",
            f"the ops between {module} and the {'output' if gap.kl is None else 'logits'} are wrong",
            evidence,
            "Export again to rule out a damaged file." if probed.origin == "export" else "Report it to OpenVINO.",
            layer=module,
            origin=probed.origin,
            rank=Rank.LAYER,
        )
