"""Is the error spread over the layers just as the weight types explain?"""

from collections import Counter
from collections.abc import Iterator

from ovdebug.checks.precision import bits
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.layers.blame import keys
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import compression_ratio, rms
from ovdebug.diagnosis.proof import Proof
from ovdebug.kinds.gap import TOLERABLE_LOSS
from ovdebug.text import counted

# Every step's own errors have been judged. The experiment costs three more replays, so it takes only the first few.
_STEPS = 8
_OPAQUE = "Not every weight's rounding can be predicted, so a fault may hide among them."


def ask(check: ModelCheck) -> Iterator[Finding]:
    probed = check.export_probe
    if not probed or not probed.compressed or check.found("layer", "unknown") or probed.survey.non_finite:
        return
    if probed.gap.worst <= probed.agreement:
        return
    readings = [verdict.reading for verdict in probed.rounded]
    # Weights in a form that is not known, such as a codebook, show only as narrow constants.
    opaque = [one for one in readings if not one.traits.has_weights and bits(one.traits.constants) < 16]
    rounded = [one for one in readings if one.traits.has_weights] + opaque
    if not rounded:
        return
    kinds = Counter(reading.traits.storage or reading.traits.constants for reading in rounded)
    errors, ratio = [rms(reading.own) for reading in rounded], compression_ratio(rounded)
    weights = " and ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    evidence = [
        f"{check.example.same_input}: {check.gap}.",
        f"The {weights} weights have own errors of {min(errors):.2g} to {max(errors):.2g}"
        + (f", typically {ratio:.2f} times what their scales predict." if ratio else "."),
    ]
    if judged := [one for one in probed.weights if one.status in ("rounded", "rescaled")]:
        evidence.append(
            f"{len(judged)} rounded weights were compared with the reference's: all are within half a step."
        )
    if flips := probed.survey.flips:
        evidence.append(
            f"Their rounding changes the experts in {counted(len(flips), 'choice')} of a router. The first, at "
            f"position {flips[0].position} in {flips[0].name}, has a margin of {flips[0].margin:.2g}."
        )
    # A block that is off in outline would lose a fault along with its rounding.
    is_testable = probed.survey.complete and not opaque and not probed.outline_suspects
    proof = _test(probed.shortened(_STEPS), evidence) if is_testable else None
    if (
        proof
        and proof.after > proof.healthy
        and proof.after >= proof.before / 2
        and proof.after_control >= proof.before / 2
    ):
        return  # Most of the gap is something else's.
    yield Finding(
        "weight-compression",
        "the weights' rounding explains the difference",
        tuple(evidence),
        f"{_OPAQUE if opaque else 'No single layer is at fault.'} {_advice(probed, min(map(bits, kinds)))}",
        proof=proof,
        origin="compression",
        rank=Rank.COMPRESSION,
    )


def _test(probed: ProbedLayers, evidence: list[str]) -> Proof:
    # What is left of the suspects here is constants that export has rounded along with the weights.
    rounded = keys(probed.rounded) | keys(probed.suspects)
    after, control = probed.gap_undoing(rounded), probed.gap_undoing(keys(probed.verdicts) - rounded)
    is_shortened = probed.gap.kl is not None and len(probed.gap.distances) == _STEPS
    extent = f" in the first {_STEPS} steps" if is_shortened else ""
    evidence.append(f"Without their own errors{extent}: {after}. Without those of every other op instead: {control}.")
    if probed.survey.spans:
        evidence.append("In the middle of the prompt, that took out each block's whole error, whatever its source.")
    undoing, others = "taking the rounded weights' own errors out", "the same for every other op"
    return Proof.of_gaps(undoing, others, probed.gap, after, control, probed.agreement)


def _advice(probed: ProbedLayers, narrowest: int) -> str:
    """Go by what the weights cost alone, in f32, and name only a wider format than the one in use."""
    wider = "int8" if narrowest < 8 else "fp16" if narrowest < 16 else "fp32"
    if probed.gap.loss <= TOLERABLE_LOSS:
        return "This much is usual for these weights; a wider format removes it."
    recipe = ", or let `ovdebug recipe` find the weights that are worth more bits"
    return f"Export with {wider} weights{recipe if narrowest < 8 and probed.gap.kl is not None else ''}."
