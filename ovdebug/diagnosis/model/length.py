"""Where a short prompt is right and a long one wrong: from which length, and what in the model's config is that?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.experiments.data import REFERENCE, Setup, Workload
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import follow_ids, logits_of

# The lengths that are tried in one round, for which each side is loaded once.
_TRIED = 6
_DOING = "Looking for the length at which it goes wrong"
_NUMERICAL = ("state", "layer", "overflow", "unknown")


@dataclass(frozen=True)
class FromLength:
    """A sequence of `right` tokens is right, and one more is wrong. `keys` are the config's that have that value."""

    right: int
    keys: dict[str, int]


def ask(check: TextCheck, findings: Sequence[Finding], shorter: int | None) -> tuple[Finding, ...]:
    """Add the length to the first numerical fault. `shorter` is that of a call which was right, if there is one."""
    fault = next((one for one in findings if one.cause in _NUMERICAL and one.rank <= Rank.UNEXPLAINED), None)
    total = len(check.example.prompt_ids) + len(check.example.tokens)
    marks = {key: value for key, value in check.baseline.export.boundaries.items() if value < total}
    if fault is None or not (marks or shorter):
        return tuple(findings)
    if (right := _longest_right(check, fault, [*marks.values()], shorter is not None)) is None:
        return tuple(findings)
    facts = FromLength(right, {key: value for key, value in marks.items() if right in _near(value)})
    return tuple(one.adding(facts) if one is fault and (facts.keys or shorter) else one for one in findings)


def _near(mark: int) -> range:
    """A window may be one too short, and the error may need a few tokens more to show."""
    return range(mark - 1, mark + mark // 16 + 1)


def _longest_right(check: TextCheck, fault: Finding, marks: list[int], is_wanted_anywhere: bool) -> int | None:
    is_of_export = fault.origin == "export" and fault.cause != "state"
    if (model := check.reference.location if is_of_export else check.subject.model) is None:
        return None
    if is_of_export and check.is_compressed:
        return None
    setup, limit = (check.exact, check.f32_limit) if check.exact else (check.subject, check.allowance)
    lab, ids, tokens = check.lab, check.example.prompt_ids, check.example.tokens

    def are_wrong(lengths: list[int]) -> dict[int, bool]:
        asked = [Workload.of("generate", inputs=ids[:n], at_once=True) for n in lengths]
        theirs = [lab.run(_DOING, Setup(REFERENCE, model), one, taps=(), follow=tokens[:1]) for one in asked]
        lab.stop_original()
        ours = [follow_ids(lab, _DOING, setup, ids[:n], tokens[:1]) for n in lengths]
        gaps = (Gap.of_logits(logits_of(a, [0]), logits_of(e, [0])) for a, e in zip(ours, theirs, strict=True))
        return {n: not gap.worst <= limit for n, gap in zip(lengths, gaps, strict=True)}

    ours = logits_of(follow_ids(lab, _DOING, setup, ids, tokens), tokens)
    over = ~(Gap.of_logits(ours, check.example.logits if is_of_export else check.outputs_in_f32).distances <= limit)
    if not over[0]:
        # The second token is the first that is decoded from the cache, whatever the length.
        return len(ids) + step - 1 if (step := int(over.argmax())) > 1 else None
    right, wrong = 1, len(ids)
    lengths = {2, *(n for mark in marks for n in (mark - 1, mark, mark + 1, _near(mark).stop))}
    while wrong - right > 1 and (is_wanted_anywhere or any(right < _near(x).stop and x <= wrong for x in marks)):
        found = are_wrong(sorted(n for n in lengths if right < n < wrong))
        wrong = next((n for n, is_wrong in found.items() if is_wrong), wrong)
        right = max([right, *(n for n in found if n < wrong)])
        lengths = {right + math.ceil((wrong - right) * (n + 1) / (_TRIED + 1)) for n in range(_TRIED)}
    return right if 1 < right == wrong - 1 else None
