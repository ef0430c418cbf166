"""Which layer went wrong on the other machine?

A sound IR here gets that machine's values at every layer. What a layer then computes here is what it should have
computed there, so the difference is that machine's own error, and adding it here must bring that machine's outputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from ovdebug.checks.causes import Origin
from ovdebug.checks.precision import SIGMAS
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.layers.blame import MOST_FINDINGS, Place, grouped, keys
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import Verdict, rms
from ovdebug.diagnosis.proof import test
from ovdebug.kinds.gap import Gap
from ovdebug.text import listing


@dataclass(frozen=True)
class OnThatMachine:
    """`same` says whether its IR is the one here, where hashes tell."""

    same: bool | None


@dataclass(frozen=True)
class NotFiniteThere(OnThatMachine):
    name: str


@dataclass(frozen=True)
class OffEverywhere(OnThatMachine):
    off: int
    weighted: int


@dataclass(frozen=True)
class OtherWeightType:
    weights: str


@dataclass(frozen=True)
class WrongThere(OnThatMachine):
    """`factor` is set where its output is the one here times that."""

    place: str
    name: str
    error: float
    factor: float | None
    gap: Gap
    after: Gap
    control: Gap


@dataclass(frozen=True)
class UnexplainedThere(OnThatMachine):
    """`tail` is the gap that is left behind the last layer, if that is too large."""

    gap: Gap
    tail: Gap | None
    has_layers: bool


def ask(probed: ProbedLayers, same: bool | None) -> Iterator[Finding]:
    """The probe's reference is the received trace."""
    weighted = [one for one in probed.verdicts if one.reading.traits.has_weights]
    if probed.survey.non_finite and not probed.gap.finite and not probed.suspects:
        return  # The IR here has NaN too, which its own diagnosis finds.
    if probed.coarser_reference:
        yield _rounded_otherwise(probed)
    elif spoilt := next((one for one in probed.suspects if _has_gone_bad(one)), None):
        module = spoilt.reading.module or spoilt.reading.name
        facts = NotFiniteThere(same, spoilt.reading.name)
        yield Finding("overflow", facts, layer=module, origin=_origin(same), rank=Rank.LAYER)
    elif (off := sum(one.suspect for one in weighted)) > max(len(weighted) / 2, 3):
        yield Finding("unknown", OffEverywhere(same, off, len(weighted)), rank=Rank.LAYER)
    elif groups := grouped(probed, probed.suspects):
        yield from (_finding(probed, group, same) for group in groups[:MOST_FINDINGS])
        if others := [group[0].reading.module for group in groups[MOST_FINDINGS:]]:
            probed.notes.append(f"More modules are off: {listing(others)}.")
    elif probed.gap.worst > probed.agreement:
        yield _rounded_otherwise(probed) if probed.compressed and not same else _unexplained(probed, same)


def _origin(same: bool | None) -> Origin | None:
    """Files that differ may be at fault, or differ in a way that does not matter."""
    return "plugin" if same else None


def _rounded_otherwise(probed: ProbedLayers) -> Finding:
    return Finding("unknown", OtherWeightType(probed.reference_settings["weights"]), rank=Rank.UNEXPLAINED)


def _has_gone_bad(verdict: Verdict) -> bool:
    assert verdict.reading.worst is not None
    _, ours, theirs = verdict.reading.worst
    return bool(np.isfinite(ours).all() and not np.isfinite(theirs).all())


def _finding(probed: ProbedLayers, group: list[Verdict], same: bool | None) -> Finding:
    place, innocent = Place.of(group), keys(probed.verdicts) - keys(probed.suspects)
    rounding = keys(probed.rounded) & innocent
    reading, over = place.verdict.reading, place.verdict.over
    own, gain = np.array(reading.own)[over], median(np.array(reading.gain)[over].tolist() or [0])
    is_scaled = own.size and abs(gain) > 0.9 * median(own.tolist()) and gain > -1
    alone, control = probed.gap_undoing(keys(group) | rounding), probed.gap_undoing(innocent)
    changes = ("adding its error here", alone), ("adding those of all healthy layers", control)
    return Finding(
        "layer",
        WrongThere(
            same, str(place), reading.name, rms(own), 1 / (1 + gain) if is_scaled else None, probed.gap, alone, control
        ),
        proof=test(lambda gap: gap.worst, probed.gap, *changes, probed.healthy_level),
        layer=place.module,
        origin=_origin(same),
        op=reading.traits.ops or None,
        rank=Rank.LAYER,
    )


def _unexplained(probed: ProbedLayers, same: bool | None) -> Finding:
    tail = None if (own := probed.survey.own_outputs) is None else probed.example.gap(own)
    tail = tail if tail and tail.worst > SIGMAS * probed.noise else None
    return Finding("unknown", UnexplainedThere(same, probed.gap, tail, bool(probed.verdicts)), rank=Rank.UNEXPLAINED)
