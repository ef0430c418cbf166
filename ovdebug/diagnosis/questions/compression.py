"""Is the error spread over the layers just as the weight types explain?"""

from collections import Counter
from collections.abc import Iterator

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.suspects import compression_ratio, rms


def ask(case: Case) -> Iterator[Finding]:
    if not case.compressed or case.found("layer", "unknown") or case.survey.non_finite:
        return
    if case.probe_gap.distance <= case.agreement:
        return
    cleared = [verdict.reading for verdict in case.verdicts if not verdict.suspect]
    rounded = [r for r in cleared if r.traits.has_weights and (r.traits.storage or r.traits.constants != "f32")]
    if not rounded:
        return
    kinds = Counter(reading.traits.storage or reading.traits.constants for reading in rounded)
    errors = [rms(reading.own) for reading in rounded]
    weights = " and ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    evidence = [
        f"With the reference's tokens forced: {case.gap}.",
        f"The {weights} weights have own errors of {min(errors):.2g} to {max(errors):.2g}"
        + (
            f", typically {ratio:.2f} times what their scales predict."
            if (ratio := compression_ratio(rounded))
            else "."
        ),
    ]
    exact = [verdict for verdict in case.verdicts if verdict.reading not in rounded and not verdict.suspect]
    if exact:
        evidence.append(
            f"Every other op is within {max(max(verdict.reading.own) for verdict in exact):.1g} of the reference."
        )
    advice = "No single layer is at fault. "
    if case.gap.kl > 0.02:
        advice += "Export with int8 weights, or let `ovdebug recipe` find the weights that are worth more bits."
    else:
        advice += "This much is usual for these weights; a wider format removes it."
    # Every rounded weight was measured alone, against a prediction that did not use the logits.
    confirmed = case.survey.complete and not any(verdict.suspect for verdict in case.verdicts)
    yield Finding(
        "weight-compression",
        "the weights' rounding explains the difference",
        tuple(evidence),
        advice,
        confirmed=confirmed,
        rank=Rank.COMPRESSION,
    )
