"""Is the error spread over the layers just as the weight types explain?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ovdebug.checks.precision import AGREEMENT, bits
from ovdebug.checks.routing import Flip
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck, SoundExport
from ovdebug.diagnosis.model.layers.blame import keys
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import compression_ratio, rms
from ovdebug.diagnosis.proof import Proof, test
from ovdebug.kinds.gap import Gap

# Every step's own errors have been judged. The experiment costs three more replays, so it takes only the first few.
_STEPS = 8


@dataclass(frozen=True)
class WeightRounding:
    """`types` counts the rounded weights, whose own `errors` are `ratio` times what their scales predict.

    `cost` is the gap of the weights alone, in f32. `compared` of them were held against the reference's.
    """

    gap: Gap
    cost: Gap
    types: list[tuple[str, int]]
    errors: list[float]
    ratio: float | None
    compared: int
    flips: list[Flip]
    is_opaque: bool


@dataclass(frozen=True)
class RoundingUndone:
    """The gaps without the rounding and in its control, over `steps` where that is not the whole reply."""

    after: Gap
    control: Gap
    steps: range | None
    by_blocks: bool


@dataclass(frozen=True)
class RoundedAlike:
    """The gap in f32 once the original model has the same rounded weights."""

    gap: Gap


def ask(check: ModelCheck) -> Iterator[Finding]:
    if check.sound and check.is_compressed:
        yield from _of_a_sound_export(check, check.sound)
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
    compared = sum(one.status in ("rounded", "rescaled") for one in probed.weights)
    flips = [*probed.survey.flips]
    facts = WeightRounding(check.gap, probed.gap, kinds.most_common(), errors, ratio, compared, flips, bool(opaque))
    finding = Finding("weight-compression", facts, origin="compression", rank=Rank.COMPRESSION)
    # A block that is off in outline would lose a fault along with its rounding.
    if probed.survey.complete and not opaque and not probed.outline_suspects:
        proof, undone = _undo(probed.shortened(_STEPS))
        if proof.after > proof.healthy and proof.after >= proof.before / 2 and proof.after_control >= proof.before / 2:
            return  # Most of the gap is something else's.
        finding = replace(finding.adding(undone), proof=proof)
    yield finding


def _of_a_sound_export(check: ModelCheck, sound: SoundExport) -> Iterator[Finding]:
    cost, rounded = check.example.gap(sound.outputs), [one for one in sound.weights if one.status == "rounded"]
    if cost.worst <= AGREEMENT or check.found("layer", "unknown"):
        return
    kinds = Counter(one.storage for one in rounded).most_common()
    facts = WeightRounding(check.gap, cost, kinds, [one.error or 0 for one in rounded], None, len(rounded), [], False)
    change = "running it in f32, and giving the original model the same rounded weights", sound.gap
    proof = test(lambda gap: gap.worst, check.gap, change, ("only running it in f32", cost), AGREEMENT)
    finding = Finding("weight-compression", facts, proof=proof, origin="compression", rank=Rank.COMPRESSION)
    yield finding.adding(RoundedAlike(sound.gap))


def _undo(probed: ProbedLayers) -> tuple[Proof, RoundingUndone]:
    # What is left of the suspects here is constants that export has rounded along with the weights.
    rounded = keys(probed.rounded) | keys(probed.suspects)
    after, control = probed.gap_undoing(rounded), probed.gap_undoing(keys(probed.verdicts) - rounded)
    change, others = ("undoing the weights' rounding", after), ("correcting everything else", control)
    proof, first = test(lambda gap: gap.worst, probed.gap, change, others, probed.agreement), probed.example.first_step
    steps = range(first, first + _STEPS) if probed.gap.kl is not None and len(probed.gap.distances) == _STEPS else None
    return proof, RoundingUndone(after, control, steps, bool(probed.survey.spans))
