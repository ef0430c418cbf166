"""Finding the prompt length at which a fault starts, from logits alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.code import capacity
from ovdebug.diagnosis.result import Trial
from ovdebug.errors import OvdebugError
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline
from ovdebug.kinds.text.example import TextExample, record_reply
from ovdebug.kinds.text.requests import Request
from ovdebug.references.reference import Reference
from ovdebug.runners.prompts import encode_prompt

_STEPS = 4
# Healthy error drifts with the length. A fault is a jump by this factor over the shorter prompts'.
_JUMP = 3


def _of_length(tokenizer: Any, prompt: str, length: int, chat_template: bool) -> str:
    """Return the prompt, repeated and cut so that about this many ids are fed."""
    overhead = len(encode_prompt(tokenizer, "a", chat_template)) - 1
    ids = encode_prompt(tokenizer, " ".join([prompt.strip()] * length)[: 20 * length], False)
    return tokenizer.decode(ids[: max(length - overhead, 1)]).strip("\ufffd").strip() or prompt


def stretch(
    baseline: Baseline, reference: Reference, request: Request, lengths: Sequence[int]
) -> tuple[str, list[Trial]]:
    """Return the prompt to diagnose, at the first length that is off or else at the last, and a trial for each."""
    if reference.trace or not isinstance(request.prompt, str):
        raise OvdebugError("A sweep stretches one plain prompt, and needs a reference that can run: not a trace.")
    settings, templated = request.settings | {"max_new_tokens": _STEPS}, request.settings["apply_chat_template"]
    texts = list(dict.fromkeys(_of_length(baseline.tokenizer, request.prompt, n, templated) for n in lengths))
    asked = [replace(request, prompt=text, settings=settings) for text in texts]
    sizes = [len(baseline.ids(one)) for one in asked]
    count = sum(capacity.ask_before_running(baseline, size) is None for size in sizes)
    if count:
        baseline.needs.require(sizes[count - 1], _STEPS, reference, baseline.lab)
    traces = [record_reply(baseline, reference, one, ()) for one in asked[:count]]
    baseline.lab.stop_original()
    trials, onset = _measure(baseline, texts[:count], [TextExample.read(one, _STEPS, baseline.needs) for one in traces])
    trials += [Trial(texts[i], sizes[i], None, None, None, "capacity") for i in range(count, len(texts))]
    return texts[min(count, len(texts) - 1) if onset is None else onset], trials


def _measure(
    baseline: Baseline, prompts: Sequence[str], examples: Sequence[TextExample]
) -> tuple[list[Trial], int | None]:
    """Return a trial for each length, and the index of the first at which the error jumps."""
    trials: list[Trial] = []
    level, onset = None, None
    for index, (prompt, example) in enumerate(zip(prompts, examples, strict=True)):
        gap = example.gap(example.measure(baseline.lab, baseline.follower, FOLLOWING)[0])
        if not gap.finite or (level is not None and gap.distance > max(_JUMP * level, AGREEMENT)):
            verdict, onset = ("the error jumps here", index) if onset is None else ("off", onset)
        else:
            verdict, level = "agrees" if gap.distance <= AGREEMENT else "steady error", max(level or 0.0, gap.distance)
        trials.append(Trial(prompt, len(example.prompt_ids), None, gap.kl, gap.top1, verdict))
    return trials, onset
