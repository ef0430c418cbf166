"""Finding the prompt length at which a fault starts, from logits alone."""

from collections.abc import Sequence

from ovdebug.diagnosis.baseline import Baseline
from ovdebug.diagnosis.findings import Trial
from ovdebug.diagnosis.gap import AGREEMENT, Gap
from ovdebug.diagnosis.subject import Subject
from ovdebug.models.exports import Export
from ovdebug.runners.prompts import encode_prompt

STEPS = 4
# Healthy error drifts with the length. A fault is a jump by this factor over the shorter prompts'.
_JUMP = 3


def prompt_of_length(export: Export, prompt: str, length: int, chat_template: bool) -> str:
    """Return the prompt, repeated and cut so that about this many ids are fed."""
    tokenizer = export.tokenizer
    overhead = len(encode_prompt(tokenizer, "a", chat_template)) - 1
    ids = encode_prompt(tokenizer, " ".join([prompt.strip()] * length)[: 20 * length], False)
    return tokenizer.decode(ids[: max(length - overhead, 1)]).strip("\ufffd").strip() or prompt


def measure(subject: Subject, baselines: Sequence[Baseline]) -> tuple[list[Trial], int]:
    """Return a trial for each length, and the index of the one to diagnose: the first that is off, else the last."""
    trials: list[Trial] = []
    level, onset = None, None
    for index, baseline in enumerate(baselines):
        gap = Gap.between(subject.forced(baseline.prompt_ids, baseline.tokens), baseline.logits)
        jumped = not gap.finite or (level is not None and gap.distance > max(_JUMP * level, AGREEMENT))
        if jumped and onset is None:
            onset = index
        elif not jumped:
            level = max(level or 0.0, gap.distance)
        verdict = (
            "the error jumps here"
            if onset == index
            else "off"
            if jumped
            else "agrees"
            if gap.distance <= AGREEMENT
            else "steady error"
        )
        trials.append(Trial(baseline.prompt or "", len(baseline.prompt_ids), None, gap.kl, gap.top1, verdict))
    return trials, len(baselines) - 1 if onset is None else onset
