"""The findings on a reply that was made elsewhere."""

from typing import Any

from ovdebug.diagnosis.elsewhere.hypotheses import Guess
from ovdebug.diagnosis.elsewhere.pasted import EndsEarly, Explained, Misfit, Suspected, TooLong
from ovdebug.diagnosis.findings import Finding
from ovdebug.report.findings.words import Words, describe, token
from ovdebug.text import counted, joined

_THERE = "Run `ovdebug diagnose` with this prompt on that machine, with its --device."
_ONE_BOS = "Let either the template or the tokenizer add it, as the original model does."
# The summary, the condition under which the reply is the model's, and the advice.
_GUESSES = {
    Guess.NAN: (
        "the logits were NaN from token {tokens} on",
        "",
        f"That is usually an overflow in 16 bits: try INFERENCE_PRECISION_HINT=f32. {_THERE}",
    ),
    Guess.NO_TEMPLATE: (
        "the chat template was not applied",
        "with the bare text as its prompt",
        "Apply the template: leave apply_chat_template on, or send messages to /chat/completions.",
    ),
    Guess.TEMPLATE_TWICE: (
        "the chat template was applied twice",
        "with the rendered prompt as a user's message",
        "Pass the bare text, or set apply_chat_template=False.",
    ),
    Guess.TEMPLATE_APPLIED: (
        "a chat template was applied to a plain prompt",
        "with the prompt as a user's message",
        "Set apply_chat_template=False, or leave --no-chat-template out here if the template is meant.",
    ),
    Guess.LOST_SYSTEM: (
        "the system message was lost",
        "without the system message",
        "Check that it reaches the template, as through start_chat or as the first of the messages.",
    ),
    Guess.LOST_TURNS: (
        "a part of the conversation was lost",
        "without {count} of its messages, from message {first} on",
        "Send every earlier turn with each request, or keep the chat open between them.",
    ),
    Guess.BOS_MISSING: ("the start token (BOS) was missing", "without its first token", _ONE_BOS),
    Guess.BOS_DOUBLED: ("the start token (BOS) was doubled", "with a second start token", _ONE_BOS),
    Guess.BOS_ADDED: ("a start token (BOS) was added", "with a start token, which its template lacks", _ONE_BOS),
    Guess.PREVIOUS_REQUEST: (
        "the previous request's state was still there",
        "with the previous prompt and its reply before this one",
        "Call finish_chat() between unrelated requests, or reset_state() in a loop of your own.",
    ),
    Guess.PENALTY: (
        "a {setting} was applied that you did not give",
        "with {setting}={value}",
        "Look for it in the program, the server's defaults and its generation_config.json.",
    ),
    Guess.PENALTY_IGNORED: ("{setting} was ignored", "without {setting}", "Check that it reaches the sampler."),
    Guess.PROMPT_CUT: (
        "the prompt was cut short",
        "with only {part}",
        "Raise the limit on the prompt's length, such as a tokenizer's max_length or MAX_PROMPT_LEN.",
    ),
}
_PARTS = {
    "start": "the first {kept} of the prompt's {of} tokens",
    "end": "the last {kept} of the prompt's {of} tokens",
    "message": "the first {kept} of the last message's {of} tokens",
}


def _seen(facts: Misfit) -> str:
    choice, start = facts.choice, f"Token {facts.step} is {token(facts.took)}."
    if not facts.sampler.do_sample:
        limit = f"rounding could explain at most {choice.slack:.1g}"
        limit = limit if choice.rule else "more such tokens follow than rounding explains"
        return f"{start} The model prefers {token(facts.best)} by {choice.lead:.2g} logits; {limit}."
    if choice.rule and choice.rule != "do_sample":
        setting = f"{choice.rule}={getattr(facts.sampler, choice.rule)}"
        return f"{start} {setting} rules it out; the likeliest is {token(facts.best)}."
    return f"{start} Its chance is {choice.chance:.1g}, and from there on the reply is too unlikely for these settings."


@describe.register
def _unexplained(facts: Misfit, finding: Finding) -> Words:
    evidence = [_seen(facts), f"None of {facts.tried} variants of the prompt and the settings gives the whole reply."]
    if facts.step:
        evidence.insert(1, f"The model gives the {counted(facts.step, 'token')} before it.")
    sampled = "If it was sampled, give the settings, such as --generation do_sample=true --generation temperature=0.7."
    same = "Check that this is the same export and the whole prompt."
    advice = " ".join([same, *[sampled] * (not facts.sampler.do_sample), f"Else: {_THERE}"])
    return Words(f"this model does not give that reply, from token {facts.step} on", tuple(evidence), advice)


@describe.register
def _explained(facts: Explained, finding: Finding) -> Words:
    values: dict[str, Any] = facts.values | {"tokens": facts.count}
    values |= {"part": _PARTS[values["part"]].format(**values)} if "part" in values else {}
    summary, condition, advice = (one.format(**values) for one in _GUESSES[facts.guess])
    if facts.guess == Guess.NAN:
        rest = f"Then {token(values['label'])} comes {values['count']} times. NaN logits give that token."
        return Words(summary, (f"The model gives the reply's first {counted(facts.count, 'token')}.", rest), advice)
    evidence = [_seen(facts.misfit), f"The model gives this whole reply {condition}."]
    if facts.rivals:
        others = [_GUESSES[one][0].format(setting="penalty") for one in facts.rivals]
        evidence.append(f"It fits as well if {joined(others, 'or')}. A longer reply may tell them apart.")
    elif facts.misfit.tried > 1:
        evidence.append(
            f"{facts.misfit.tried} variants of the prompt and the settings were tried. No other fits as well."
        )
    return Words(summary, tuple(evidence), advice)


@describe.register
def _suspected(facts: Suspected, finding: Finding) -> Words:
    summary, condition, _ = (one.format(**facts.values) for one in _GUESSES[facts.guess])
    choice, step = facts.misfit.choice, facts.misfit.step
    evidence = (
        f"It is {token(facts.misfit.took)}, {choice.lead:.2g} logits behind {token(facts.misfit.best)}. "
        "Rounding can do that.",
        f"It could also be that {summary}: {condition}, the reply fits better.",
    )
    advice = "To tell which, give a longer reply, or its precision, such as --property INFERENCE_PRECISION_HINT=f32."
    return Words(f"token {step} is a near tie between two choices", evidence, advice)


@describe.register
def _too_long(facts: TooLong, finding: Finding) -> Words:
    evidence = (f"It has {counted(facts.count, 'token')}, and the limit is {facts.limit}.",)
    return Words("the reply is longer than its limit", evidence, "Check that the limit reaches the pipeline.")


@describe.register
def _ends_early(facts: EndsEarly, finding: Finding) -> Words:
    ahead = f"{facts.lead:.2g} logits ahead of any stop token"
    evidence = [f"After {counted(facts.count, 'token')} the model goes on with {token(facts.best)}, {ahead}."]
    evidence += [f"The server counted {facts.said} tokens, so the others leave no text."] * bool(facts.said)
    evidence += [f"NaN logits give {token(facts.hidden)}, which leaves none."] * bool(facts.hidden)
    if finding.cause == "overflow":
        return Words(f"the logits seem to be NaN from token {facts.count} on", tuple(evidence), _GUESSES[Guess.NAN][2])
    advice = f"Look for another stop token, a stop string or a limit. {_THERE}"
    return Words(f"the reply ends at token {facts.count}, where the model goes on", tuple(evidence), advice)
