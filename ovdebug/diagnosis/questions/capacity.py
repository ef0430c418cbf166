"""Is the prompt or the reply beyond what the model or the device can hold?"""

from collections.abc import Iterator

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.subject import Subject
from ovdebug.runners.devices import is_npu, npu_limits


def ask_before_running(subject: Subject, prompt_length: int) -> Finding | None:
    """Return the limit that a prompt breaks, if any. Neither side need run to know it."""
    if is_npu(subject.device) and prompt_length > (limit := npu_limits(subject.properties)[0]):
        return Finding(
            "capacity",
            f"the prompt is longer than {subject.device} was compiled for",
            (f"The prompt has {prompt_length} tokens; MAX_PROMPT_LEN is {limit}.",),
            f"Pass MAX_PROMPT_LEN={1 << (prompt_length - 1).bit_length()} or more, or shorten the prompt.",
            setting="MAX_PROMPT_LEN",
        )
    if (context := subject.export.context_length) and prompt_length > context:
        return _beyond_context(f"The prompt has {prompt_length} tokens; the model was made for {context} positions.")
    return None


def ask(case: Case) -> Iterator[Finding]:
    subject, answer = case.subject, case.answer
    cut_short = len(answer.tokens) < case.steps and not (
        answer.tokens and answer.tokens[-1] in answer.settings["stop_token_ids"]
    )
    if cut_short and "scheduler_config" in subject.properties:
        roomy = case.answer_with(without="scheduler_config")
        if len(roomy.tokens) > len(answer.tokens):
            yield Finding(
                "capacity",
                "the scheduler's limits leave no room for this request",
                (
                    f"Your pipeline gave {len(answer.tokens)} tokens" + (f": {answer.error}." if answer.error else "."),
                    f"With GenAI's default scheduler it gave {len(roomy.tokens)}.",
                ),
                "Raise cache_size, num_kv_blocks or max_num_batched_tokens in the SchedulerConfig.",
                confirmed=True,
                setting="scheduler_config",
            )
    prompt = len(case.baseline.prompt_ids)
    total = prompt + len(answer.tokens)
    if is_npu(subject.device) and cut_short and total >= (room := npu_limits(subject.properties)[1]):
        yield Finding(
            "capacity",
            f"the reply filled the cache that {subject.device} was compiled for",
            (f"{prompt} prompt tokens and {len(answer.tokens)} generated fill all {room} places, without a stop.",),
            "Raise MIN_RESPONSE_LEN.",
            setting="MIN_RESPONSE_LEN",
        )
    elif (context := subject.export.context_length) and total - 1 > context:
        yield _beyond_context(
            f"From step {context - prompt + 1} on, the reply is past the model's {context} positions."
        )


def _beyond_context(evidence: str) -> Finding:
    advice = "Shorten the prompt or the reply, or use a model with a longer context."
    return Finding("capacity", "the sequence is longer than the model's context", (evidence,), advice)
