"""Which layer went wrong on the other machine?

A sound IR here gets that machine's values at every layer. What a layer then computes here is what it should have
computed there, so the difference is that machine's own error, and adding it here must bring that machine's outputs.
"""

from collections.abc import Iterator
from statistics import median

import numpy as np

from ovdebug.checks.precision import SIGMAS
from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.layers.blame import MOST_FINDINGS, Place, grouped, keys
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import Verdict, rms
from ovdebug.diagnosis.proof import Proof
from ovdebug.text import listing

_ADVICE = {
    True: "The files are the same, so look at that machine's device, driver and release. Report it to OpenVINO.",
    False: "Its files differ from these, which may be why. Put the same on both machines, and see if the fault stays.",
    None: "Compare the model's files on both machines. If they are the same, report it to OpenVINO.",
}


def ask(probed: ProbedLayers, same: bool | None) -> Iterator[Finding]:
    """The probed's reference is the received trace. `same` says whether its IR is this one, where hashes tell."""
    advice, weighted = _ADVICE[same], [one for one in probed.verdicts if one.reading.traits.has_weights]
    if probed.survey.non_finite and not probed.gap.finite and not probed.suspects:
        return  # The IR here has NaN too, which its own diagnosis finds.
    if probed.coarser_reference:
        yield _rounded_otherwise(probed)
    elif spoilt := next((one for one in probed.suspects if _has_gone_bad(one)), None):
        module = spoilt.reading.module or spoilt.reading.name
        evidence = (
            f"{spoilt.reading.name} is its first value with NaN or Inf. From the same inputs, it is finite here.",
        )
        summary = f"{module} gave NaN or Inf on that machine"
        yield Finding("overflow", summary, evidence, advice, layer=module, origin=_origin(same), rank=Rank.LAYER)
    elif (off := sum(one.suspect for one in weighted)) > max(len(weighted) / 2, 3):
        evidence = (f"{off} of {len(weighted)} modules with weights are off.",)
        advice = advice if same else "It may be another checkpoint or export. Give its copy with --model."
        yield Finding("unknown", "nearly every layer differs on that machine", evidence, advice, rank=Rank.LAYER)
    elif groups := grouped(probed, probed.suspects):
        yield from (_finding(probed, group, same) for group in groups[:MOST_FINDINGS])
        if others := [group[0].reading.module for group in groups[MOST_FINDINGS:]]:
            probed.notes.append(f"More modules have unexplained own error: {listing(others)}.")
    elif probed.gap.worst > probed.agreement:
        yield _rounded_otherwise(probed) if probed.compressed and not same else _unexplained(probed, same)


def _origin(same: bool | None) -> Origin | None:
    """Files that differ may be at fault, or differ in a way that does not matter."""
    return "plugin" if same else None


def _rounded_otherwise(probed: ProbedLayers) -> Finding:
    evidence = (f"Its weights are {probed.reference_settings['weights']}, and their values are not known here.",)
    summary, advice = "that model is compressed otherwise than the one here", "Give a copy of that export with --model."
    return Finding("unknown", summary, evidence, advice, rank=Rank.UNEXPLAINED)


def _has_gone_bad(verdict: Verdict) -> bool:
    assert verdict.reading.worst is not None
    _, ours, theirs = verdict.reading.worst
    return bool(np.isfinite(ours).all() and not np.isfinite(theirs).all())


def _finding(probed: ProbedLayers, group: list[Verdict], same: bool | None) -> Finding:
    place, innocent = Place.of(group), keys(probed.verdicts) - keys(probed.suspects)
    rounding = keys(probed.rounded) & innocent
    reading, over = place.verdict.reading, place.verdict.over
    own, gain = np.array(reading.own)[over], median(np.array(reading.gain)[over].tolist() or [0])
    evidence = [f"From the same inputs, {reading.name} is {rms(own):.2g} (relative L2) off what it is here."]
    if own.size and abs(gain) > 0.9 * median(own.tolist()) and gain > -1:
        evidence.append(f"Its output there is the one here times {1 / (1 + gain):.4g}.")
    alone, control = probed.gap_undoing(keys(group) | rounding), probed.gap_undoing(innocent)
    evidence += [
        f"That machine's run against a sound one here: {probed.gap}.",
        f"With its error in this module added here: {alone}. With those of all sound layers instead: {control}.",
    ]
    undoing, others = "adding its error here", "adding those of all sound layers"
    return Finding(
        "layer",
        f"{place} computed wrong values on that machine",
        tuple(evidence),
        _ADVICE[same],
        proof=Proof.of_gaps(undoing, others, probed.gap, alone, control, probed.healthy_level),
        layer=place.module,
        origin=_origin(same),
        op=reading.traits.ops or None,
        rank=Rank.LAYER,
    )


def _unexplained(probed: ProbedLayers, same: bool | None) -> Finding:
    evidence, own = [f"Against a sound run here: {probed.gap}."], probed.survey.own_outputs
    if own is not None and (tail := probed.example.gap(own)).worst > SIGMAS * probed.noise:
        evidence.append(f"From its values at every layer of the trace: {tail}. So look behind the last of them.")
    else:
        evidence.append("No layer's own error stands out." if probed.verdicts else "The trace has no layers.")
    summary = "that machine's outputs differ, and no experiment says why"
    return Finding("unknown", summary, tuple(evidence), _ADVICE[same], rank=Rank.UNEXPLAINED)
