"""Is the prompt or the reply beyond what the model or the device can hold?"""

from collections.abc import Iterator

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.check import TextCheck
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.runners.devices import is_npu, npu_limits


def ask_before_running(baseline: Baseline, prompt_length: int) -> Finding | None:
    """Return the limit that a prompt breaks, if any. Neither side need run to know it."""
    setup = baseline.pipeline
    if is_npu(setup.device) and prompt_length > (limit := npu_limits(setup.properties)[0]):
        return Finding(
            "capacity",
            f"the prompt is longer than {setup.device} was compiled for",
            (f"The prompt has {prompt_length} tokens; MAX_PROMPT_LEN is {limit}.",),
            f"Pass MAX_PROMPT_LEN={1 << (prompt_length - 1).bit_length()} or more, or shorten the prompt.",
            setting="MAX_PROMPT_LEN",
            origin="application",
        )
    if (context := baseline.export.context_length) and prompt_length > context:
        return _beyond_context(f"The prompt has {prompt_length} tokens; the model was made for {context} positions.")
    return None


def ask(check: TextCheck) -> Iterator[Finding]:
    setup, prompt = check.subject, len(check.example.prompt_ids)
    # The user's own reply may be longer than the part that the reference is compared on.
    whole = check.request.answer
    tokens = (whole and whole.tokens) or check.tokens
    total = prompt + len(tokens)
    if (
        is_npu(setup.device)
        and check.request.is_cut_short(tokens)
        and total >= (room := npu_limits(setup.properties)[1])
    ):
        yield Finding(
            "capacity",
            f"the reply filled the cache that {setup.device} was compiled for",
            (f"{prompt} prompt tokens and {len(tokens)} generated fill all {room} places, without a stop.",),
            "Raise MIN_RESPONSE_LEN.",
            setting="MIN_RESPONSE_LEN",
            origin="application",
        )
    elif (context := check.baseline.export.context_length) and total - 1 > context:
        yield _beyond_context(
            f"From step {context - prompt + 1} on, the reply is past the model's {context} positions."
        )


def _beyond_context(evidence: str) -> Finding:
    advice = "Shorten the prompt or the reply, or use a model with a longer context."
    summary = "the sequence is longer than the model's context"
    return Finding("capacity", summary, (evidence,), advice, origin="application")
