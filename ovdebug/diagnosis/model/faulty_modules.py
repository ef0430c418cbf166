"""Which module is broken? One whose own error nothing explains, and without which the outputs are right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

import numpy as np

from ovdebug.checks.coverage import MODEL, Compared, Coverage, Missed
from ovdebug.checks.precision import CLEARLY_MORE, PRECISION, SIGMAS, unit
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.layers.blame import MOST_FINDINGS, Place, grouped, keys, missing_modules
from ovdebug.diagnosis.model.layers.experts import faulty_expert
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import Verdict, rms
from ovdebug.diagnosis.proof import test
from ovdebug.graph.ir import block
from ovdebug.graph.weight_check import WeightVerdict, other_checkpoint
from ovdebug.kinds.gap import Gap
from ovdebug.text import listing

# For describing a fault, not for finding it: a share that is nearly all, and a run of tokens that may be chance.
_MOSTLY, _FEW_TOKENS = 0.9, 3


@dataclass(frozen=True)
class ModuleError:
    """The `size` of a value's own error, what `explains` how much of it, and what is known of its shape.

    `name` is None for the module's output, and `explains` for an error that this input does not show.
    """

    name: str | None
    size: float
    explains: tuple[Literal["weights", "siblings", "precision", "unrounded"], float] | None = None
    weight_type: str = ""
    factor: float | None = None
    channel: int | None = None
    only_in: Literal["prompt", "decoding"] | None = None
    right_until: int | None = None


@dataclass(frozen=True)
class FaultyModule:
    """The gap is `alone` with this fault corrected, and `every` with all suspects, where there are more.

    `missing` is a module that the IR lacks, and `table` the type of a rotary table that the export has rounded.
    `routed` counts the wrong tokens, which all went to one expert, and those that went elsewhere.
    """

    modules: list[str]
    widespread: bool
    error: ModuleError
    weight: WeightVerdict | None
    missing: str | None
    routed: tuple[int, int] | None
    after_router: str | None
    table: str | None
    is_uncapped: bool
    is_quantised: bool
    is_compressed: bool
    gap: Gap
    alone: Gap
    every: Gap | None
    control: Gap


@dataclass(frozen=True)
class CoarserReference:
    weight_type: str


@dataclass(frozen=True)
class WrongWeights:
    """`off` of `total` modules with weights are suspects."""

    device: str
    weights: list[WeightVerdict]
    off: int = 0
    total: int = 0


@dataclass(frozen=True)
class WrongTail:
    """The `gap` with the reference's values up to the `last` layer."""

    last: str
    gap: Gap


def ask(probed: ProbedLayers) -> Iterator[Finding]:
    if not probed.survey.readings:
        probed.coverage.append(Coverage.of(MODEL, Missed.NO_LAYERS))
    if not probed.survey.readings or probed.survey.non_finite:
        yield from () if probed.survey.non_finite else _ask_of_weights(probed)
        return
    if not probed.survey.complete:
        probed.coverage.append(Coverage.of(MODEL, Compared.SOME_LAYERS, share=probed.survey.paired))
    if refusal := _ask_of_the_reference(probed):
        yield refusal
        return
    _note_the_window(probed)
    if probed.traded:
        how = (
            "AWQ moved scales between these modules" if probed.survey.awq else "A scale was moved between these modules"
        )
        probed.notes.append(f"{how}. Judged in pairs, the scales cancel: {listing(probed.traded, 3)}.")
    if probed.unpaired:
        probed.notes.append(
            f"In the reference, {listing(sorted(probed.unpaired), 3)} ends at another op, as it may in another version "
            "of transformers. The values after it were judged instead."
        )
    uncapped = _excuse_the_cap(probed)
    groups = grouped(probed, probed.suspects)
    # Rounding is no fault, so in a compressed model it is taken out of every experiment, where it would hide the rest.
    innocent = keys(probed.verdicts) - keys(probed.suspects)
    rounding = (keys(probed.rounded) | uncapped) & innocent
    for group in groups[:MOST_FINDINGS]:
        alone = probed.gap_undoing(keys(group) | rounding)
        every = probed.gap_undoing(keys(probed.suspects) | rounding)
        control = probed.gap_undoing(innocent if probed.origin == "export" else _innocent_before(probed))
        name = group[0].reading.name
        if min(alone.distance, every.distance) > 2 * max(probed.gap.distance, control.distance) + probed.agreement:
            probed.coverage.append(Coverage.of(MODEL, Compared.VALUE_SET_ASIDE, name=name))
        elif _is_rounded_table(group) and len(groups) == 1 and control.worst <= probed.agreement * 2:
            probed.notes.append(f"The export rounds the constants of {name}, which costs little here: {control}.")
        else:
            yield _finding(probed, group, alone, every, control, _healthy_level(probed, group, innocent))
    if others := [group[0].reading.module for group in groups[MOST_FINDINGS:]]:
        probed.notes.append(f"More modules add an error that rounding does not explain: {listing(others)}.")
    yield from _ask_of_tail(probed)


def _note_the_window(probed: ProbedLayers) -> None:
    if not probed.survey.spans:
        return
    (begin, end), off = probed.example.passes[0].middle, probed.outline_suspects
    blocks = listing([*dict.fromkeys(map(block, probed.survey.spans))], 2)
    entry = Coverage.of(MODEL, Compared.BLOCKS_ONLY, where="For", first=begin, last=end - 1, blocks=blocks)
    if entry not in probed.coverage:
        where = f"On {probed.probe.device} in {probed.settings.get(PRECISION, 'f32')}, for"
        probed.coverage.append(
            entry if probed.origin == "export" else replace(entry, values={**entry.values, "where": where})
        )
    if off := [name for name in off if name not in {block(one.reading.name) for one in probed.suspects}]:
        probed.coverage.append(Coverage.of(MODEL, Missed.BLOCK_OFF, blocks=listing(off)))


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
    probed.notes.append(f"The export leaves out config.json's attn_logit_softcapping. That costs little here: {cost}.")
    probed.verdicts = [replace(one, excess=0.0) if one.reading.key in uncapped else one for one in probed.verdicts]
    return uncapped


def _ask_of_the_reference(probed: ProbedLayers) -> Finding | None:
    if coarser := probed.coarser_reference:
        return Finding("unknown", CoarserReference(coarser), rank=Rank.LAYER)
    weighted = [verdict for verdict in probed.verdicts if verdict.reading.traits.has_weights]
    if (off := sum(verdict.suspect for verdict in weighted)) <= max(len(weighted) / 2, 3):
        return None
    facts = WrongWeights(probed.probe.device, probed.weights, off, len(weighted))
    return Finding("unknown", facts, origin=None if probed.origin == "export" else probed.origin, rank=Rank.LAYER)


def _ask_of_weights(probed: ProbedLayers) -> Iterator[Finding]:
    """Where no layer pairs, the weights are all that there is to go by."""
    if other_checkpoint(probed.weights):
        yield Finding("unknown", WrongWeights(probed.probe.device, probed.weights), rank=Rank.LAYER)
    elif wrong := [one for one in probed.weights if one.status == "wrong"][:MOST_FINDINGS]:
        facts = WrongWeights(probed.probe.device, wrong)
        yield Finding("layer", facts, layer=wrong[0].module, origin=probed.origin, rank=Rank.LAYER)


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
    probed: ProbedLayers, group: list[Verdict], alone: Gap, every: Gap, control: Gap, healthy: float
) -> Finding:
    place, missing = Place.of(group), missing_modules(probed).get(block(group[0].reading.name))
    verdict, traits, is_export = place.verdict, place.verdict.reading.traits, probed.origin == "export"
    expert, routed = (not place.widespread and faulty_expert(probed, verdict)) or (None, None)
    # No value between the router's scores and the sum of the experts pairs with the reference's.
    router = traits.router if expert is None and not any(one.weights for one in group) else None
    facts = FaultyModule(
        modules=place.modules,
        widespread=place.widespread,
        error=_error(verdict, with_siblings=not place.widespread),
        weight=verdict.weight,
        missing=missing,
        routed=routed,
        after_router=router[0] if router else None,
        table=traits.constants if _is_rounded_table(group) and traits.is_rotary and is_export else None,
        is_uncapped=_is_uncapped(probed, verdict),
        is_quantised=probed.quantised,
        is_compressed=probed.compressed,
        gap=probed.gap,
        alone=alone,
        every=every if len(keys(group)) < len(keys(probed.suspects)) else None,
        control=control,
    )
    others = f"correcting {'all healthy layers' if is_export else 'the layers before it'} instead"
    return Finding(
        "layer",
        facts,
        expert=expert,
        proof=test(lambda gap: gap.worst, probed.gap, ("correcting this module", alone), (others, control), healthy),
        layer=(missing or place.module).removesuffix(".experts" if router else ""),
        origin=probed.origin,
        op=traits.ops or None,
        rank=Rank.LAYER,
    )


def _error(verdict: Verdict, with_siblings: bool) -> ModuleError:
    reading, over = verdict.reading, verdict.over
    name = reading.name if reading.name != reading.module else None
    if verdict.excess <= 1:
        return ModuleError(name, rms(reading.own))
    own, gain = np.array(reading.own)[over], median(np.array(reading.gain)[over].tolist())
    error = ModuleError(name, rms(own), ("precision", float(verdict.limits.max())), reading.traits.weight)
    if verdict.unrounded:
        return replace(error, size=verdict.unrounded, explains=("unrounded", reading.positions[int(over.argmax())]))
    if reading.explained:
        error = replace(error, explains=("weights", rms(reading.explained)))
    elif verdict.siblings is not None and with_siblings:
        error = replace(error, explains=("siblings", verdict.siblings))
    if verdict.test == "gain" or abs(gain) > _MOSTLY * median(own.tolist()):
        error = replace(error, factor=1 + gain)
    elif verdict.test == "channel" and reading.channels is not None:
        error = replace(error, channel=int(reading.channels[0].argmax()))
    if not _tells_tokens_apart(verdict):
        return error
    until = reading.positions[first] - 1 if (first := int(over.argmax())) > _FEW_TOKENS else None
    return replace(error, only_in=_wrong_passes(verdict), right_until=until)


def _tells_tokens_apart(verdict: Verdict) -> bool:
    """Near the rounding error, single tokens pass or fail by chance."""
    is_clear = verdict.excess >= 2 if verdict.reading.explained else verdict.excess > 1
    return is_clear and verdict.test != "channel" and any(verdict.reading.steps)


def _wrong_passes(verdict: Verdict) -> Literal["prompt", "decoding"] | None:
    is_decoded = np.array(verdict.reading.steps) > 0
    prompt, decoding = verdict.over[~is_decoded], verdict.over[is_decoded]
    if prompt.mean() < 1 - _MOSTLY and decoding.all() and not verdict.reading.traits.is_rotary:
        return "decoding"
    return "prompt" if prompt.any() and not decoding.any() else None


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
        probed.coverage.append(Coverage.of(MODEL, Compared.UNNAMED_HEAD, storage=survey.tail_storage))
    if gap.worst > SIGMAS * max(probed.noise, rounding):
        yield Finding("layer", WrongTail(last, gap), layer=survey.modules[last], origin=probed.origin, rank=Rank.LAYER)
