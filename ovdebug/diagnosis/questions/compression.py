"""Is the error spread over the layers just as the weight types explain?"""

from collections import Counter
from collections.abc import Iterator

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.inquiry import Inquiry
from ovdebug.diagnosis.layers.suspects import compression_ratio, rms
from ovdebug.kinds.gap import TOLERABLE_LOSS

_MORE_BITS = "Export with int8 weights, or let `ovdebug recipe` find the weights that are worth more bits."


def ask(inquiry: Inquiry) -> Iterator[Finding]:
    stage = inquiry.stages[0]
    if not stage.compressed or inquiry.found("layer", "unknown") or stage.survey.non_finite:
        return
    if stage.gap.distance <= stage.agreement:
        return
    cleared = [verdict.reading for verdict in stage.verdicts if not verdict.suspect]
    rounded = [r for r in cleared if r.traits.has_weights and (r.traits.storage or r.traits.constants != "f32")]
    if not rounded:
        return
    kinds = Counter(reading.traits.storage or reading.traits.constants for reading in rounded)
    errors = [rms(reading.own) for reading in rounded]
    weights = " and ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    evidence = [
        f"{inquiry.example.same_input}: {inquiry.gap}.",
        f"The {weights} weights have own errors of {min(errors):.2g} to {max(errors):.2g}"
        + (
            f", typically {ratio:.2f} times what their scales predict."
            if (ratio := compression_ratio(rounded))
            else "."
        ),
    ]
    exact = [verdict for verdict in stage.verdicts if verdict.reading not in rounded and not verdict.suspect]
    if exact:
        evidence.append(
            f"Every other op is within {max(max(verdict.reading.own) for verdict in exact):.1g} of the reference."
        )
    advice = "No single layer is at fault. "
    if inquiry.gap.loss > TOLERABLE_LOSS:
        advice += "Export with wider weights." if inquiry.gap.kl is None else _MORE_BITS
    else:
        advice += "This much is usual for these weights; a wider format removes it."
    # Every rounded weight was measured alone, against a prediction that did not use the logits.
    confirmed = stage.survey.complete and not any(verdict.suspect for verdict in stage.verdicts)
    yield Finding(
        "weight-compression",
        "the weights' rounding explains the difference",
        tuple(evidence),
        advice,
        confirmed=confirmed,
        origin="compression",
        rank=Rank.COMPRESSION,
    )
