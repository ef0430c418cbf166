"""Is the prompt or the reply beyond what the model or the device can hold?"""

from collections.abc import Iterator
from dataclasses import dataclass

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.runners.devices import is_npu, npu_limits


@dataclass(frozen=True)
class OverCapacity:
    """Lengths in tokens. `reply` is None where the prompt alone is over the `limit`."""

    device: str
    limit: int
    prompt: int
    reply: int | None = None


def ask_before_running(baseline: Baseline, prompt_length: int) -> Finding | None:
    """Return the limit that a prompt breaks, if any. Neither side need run to know it."""
    setup = baseline.pipeline
    if is_npu(setup.device) and prompt_length > (limit := npu_limits(setup.properties)[0]):
        facts = OverCapacity(setup.device, limit, prompt_length)
        return Finding("capacity", facts, setting="MAX_PROMPT_LEN", origin="application")
    if (context := baseline.export.context_length) and prompt_length > context:
        return Finding("capacity", OverCapacity(setup.device, context, prompt_length), origin="application")
    return None


def ask(check: TextCheck) -> Iterator[Finding]:
    setup, prompt = check.subject, len(check.example.prompt_ids) - check.example.first_step
    # The user's own reply may be longer than the part that the reference is compared on.
    whole = check.request.answer
    tokens = (whole and whole.tokens) or check.tokens
    total = prompt + len(tokens)
    if (
        is_npu(setup.device)
        and (check.captured or check.request).is_cut_short(tokens)
        and total >= (room := npu_limits(setup.properties)[1])
    ):
        facts = OverCapacity(setup.device, room, prompt, len(tokens))
        yield Finding("capacity", facts, setting="MIN_RESPONSE_LEN", origin="application")
    elif (context := check.baseline.export.context_length) and total - 1 > context:
        yield Finding("capacity", OverCapacity(setup.device, context, prompt, len(tokens)), origin="application")
