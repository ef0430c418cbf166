"""Generation settings and limits that change or end a reply."""

from ovdebug.diagnosis.code.capacity import OverCapacity
from ovdebug.diagnosis.code.generation import NotGreedy, OtherStopTokens, ShortLimit, StopString
from ovdebug.diagnosis.findings import Finding
from ovdebug.report.findings.words import Words, describe, token
from ovdebug.runners.prompts import settings_text

_WHERE = "in generation_config.json or in the call to generate"


@describe.register
def _not_greedy(facts: NotGreedy, finding: Finding) -> Words:
    theirs = settings_text(facts.theirs) or "none of these"
    evidence = [f"The model has {settings_text(facts.ours)}; the reference has {theirs}."]
    if facts.took:
        took, best = map(token, facts.took)
        evidence.append(f"Token {facts.step} is {took}, although {best} has the highest logit.")
    if facts.step is None:
        evidence.append("It changed no token of this reply, but will change others.")
    elif facts.is_cured:
        evidence.append("Without it, the reply is the reference's.")
    else:
        evidence.append("Without it, every token is the likeliest.")
    advice = f"Set {settings_text(facts.neutral)} {_WHERE}, or give both sides the same."
    return Words(
        f"{' and '.join(facts.neutral)} can keep the likeliest token from being chosen", tuple(evidence), advice
    )


@describe.register
def _stop_tokens(facts: OtherStopTokens, finding: Finding) -> Words:
    ours, wanted = (", ".join(map(token, labels.values())) or "no token" for labels in (facts.ours, facts.wanted))
    evidence = [f"The model stops at {ours}; it should stop at {wanted}."]
    if facts.seen:
        step, label = facts.seen
        evidence.append(
            f"Token {step} is {token(label)}, and the reply {'went on' if facts.went_on else 'stopped there'}."
        )
    advice = "Unset ignore_eos" if finding.setting == "ignore_eos" else f"Set eos_token_id to {[*facts.wanted]}"
    return Words("the stop tokens differ", tuple(evidence), f"{advice} {_WHERE}.")


@describe.register
def _stop_string(facts: StopString, finding: Finding) -> Words:
    evidence = f"The reply ended after {facts.length} tokens, at one of the stop strings {facts.strings}."
    return Words("a stop string cuts the reply", (evidence,), f"Remove stop_strings {_WHERE}.")


@describe.register
def _short_limit(facts: ShortLimit, finding: Finding) -> Words:
    return Words(
        f"{finding.setting}={facts.value} cuts the reply short",
        (f"It leaves room for {facts.room} tokens, and the reply needs {facts.needed} or more.",),
        f"Pass max_new_tokens to generate, or raise {finding.setting} in generation_config.json.",
    )


@describe.register
def _capacity(facts: OverCapacity, finding: Finding) -> Words:
    prompt, limit = facts.prompt, facts.limit
    if finding.setting == "MAX_PROMPT_LEN":
        return Words(
            f"the prompt is longer than {facts.device} was compiled for",
            (f"The prompt has {prompt} tokens; MAX_PROMPT_LEN is {limit}.",),
            f"Pass MAX_PROMPT_LEN={1 << (prompt - 1).bit_length()} or more, or shorten the prompt.",
        )
    if finding.setting == "MIN_RESPONSE_LEN":
        return Words(
            f"the reply filled the cache that {facts.device} was compiled for",
            (f"{prompt} prompt tokens and {facts.reply} generated fill all {limit} places, without a stop.",),
            "Raise MIN_RESPONSE_LEN.",
        )
    evidence = f"From token {limit - prompt + 1} on, the reply is past the model's {limit} positions."
    if facts.reply is None:
        evidence = f"The prompt has {prompt} tokens; the model was made for {limit} positions."
    advice = "Shorten the prompt or the reply, or use a model with a longer context."
    return Words("the sequence is longer than the model's context", (evidence,), advice)
