"""Finding the prompt length at which a fault starts, from logits alone."""

from collections.abc import Sequence
from typing import Any

from ovdebug.diagnosis.findings import Trial
from ovdebug.kinds.gap import AGREEMENT
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.plainest import FOLLOWING, Plainest
from ovdebug.runners.prompts import encode_prompt

STEPS = 4
# Healthy error drifts with the length. A fault is a jump by this factor over the shorter prompts'.
_JUMP = 3


def prompt_of_length(tokenizer: Any, prompt: str, length: int, chat_template: bool) -> str:
    """Return the prompt, repeated and cut so that about this many ids are fed."""
    overhead = len(encode_prompt(tokenizer, "a", chat_template)) - 1
    ids = encode_prompt(tokenizer, " ".join([prompt.strip()] * length)[: 20 * length], False)
    return tokenizer.decode(ids[: max(length - overhead, 1)]).strip("\ufffd").strip() or prompt


def measure(
    plainest: Plainest, prompts: Sequence[str], examples: Sequence[TextExample]
) -> tuple[list[Trial], int | None]:
    """Return a trial for each length, and the index of the first at which the error jumps."""
    trials: list[Trial] = []
    level, onset = None, None
    for index, (prompt, example) in enumerate(zip(prompts, examples, strict=True)):
        gap = example.gap(example.measure(plainest.lab, plainest.follower, FOLLOWING)[0])
        if not gap.finite or (level is not None and gap.distance > max(_JUMP * level, AGREEMENT)):
            verdict, onset = ("the error jumps here", index) if onset is None else ("off", onset)
        else:
            verdict, level = "agrees" if gap.distance <= AGREEMENT else "steady error", max(level or 0.0, gap.distance)
        trials.append(Trial(prompt, len(example.prompt_ids), None, gap.kl, gap.top1, verdict))
    return trials, onset
