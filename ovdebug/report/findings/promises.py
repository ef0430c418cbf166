"""A result that is not what its settings promise."""

from ovdebug.checks.sampler import Sampler
from ovdebug.diagnosis.calls.check import SamplingOff
from ovdebug.diagnosis.findings import Finding
from ovdebug.kinds.symptoms import Broken, Promise
from ovdebug.report.findings.words import REPORT_IT, Words, amend, describe, token
from ovdebug.text import joined

_CUT = "Cut the text yourself, with text.split({stop!r})[0]."
_OWN_WORDS = "Try another release: `ovdebug bisect` finds one."
# The summary, the evidence and the advice.
_WORDS = {
    Promise.TOO_LONG: (
        "the reply is longer than {setting} allows",
        "It has {count} tokens, and there is room for {limit}.",
        "Cut the reply yourself.",
    ),
    Promise.TOO_SHORT: (
        "GenAI ignores {setting}={value}",
        "The reply ends at a stop token, after {count} tokens.",
        "",
    ),
    Promise.PAST_STOP_TOKEN: (
        "the reply goes on after a stop token",
        "Token {step} of {count} is the stop token with the id {token}.",
        "Cut the reply there yourself.",
    ),
    Promise.PAST_STOP_STRING: (
        "the reply goes on after the stop string {stop!r}",
        "It holds {text!r}.",
        _CUT,
    ),
    Promise.STOP_STRING_KEPT: (
        "the stop string {stop!r} stays in the reply",
        "The reply ends with {text!r}, although include_stop_str_in_output is False.",
        _CUT,
    ),
    Promise.STOP_STRING_END: (
        "the reply does not end at the stop string {stop!r} as it should",
        "It ends with {text!r}. Cut at the stop string, the same reply ends with {wanted!r}.",
        "Leave stop_strings out, and end the reply with a streamer.",
    ),
    Promise.NGRAM: (
        "GenAI ignores no_repeat_ngram_size={size}",
        "Token {step} completes {text!r}, which the prompt or the reply has had before.",
        "",
    ),
    Promise.GRAMMAR: (
        "the reply breaks its structured_output_config",
        "The reply is {text!r}: {why}.",
        "Validate the reply yourself, or write the rule in another way.",
    ),
    Promise.SEQUENCES: (
        "GenAI ignores num_return_sequences={wanted}",
        "It returned {count}.",
        "Call it once for each.",
    ),
    Promise.BEAM: (
        "beam search takes a token that it cannot reach",
        "Token {step} is the baseline's choice number {rank}, and there are {beams} beams.",
        "",
    ),
    Promise.BEAM_ORDER: ("the beams are not in the order of their scores", "The scores are {scores}.", "Sort them."),
    Promise.SAME_BEAMS: ("two beams are the same", "They have one text and one score, which {setting} rules out.", ""),
    Promise.SEED_USED: ("GenAI ignores rng_seed", "{count} seeds give the same reply, which is an unlikely one.", ""),
    Promise.SEED_REPEATS: (
        "the same rng_seed gives other replies",
        "Two new pipelines on the CPU got your calls with rng_seed={seed}, and their replies differ.",
        "",
    ),
    Promise.STREAMED: (
        "the streamer is given other text than the reply has",
        "From character {at} on, they differ. Streamed: {streamed!r}. Returned: {text!r}.",
        "Use the text that generate returns.",
    ),
    Promise.PARSED: (
        "the parser gives a wrong {key}",
        "From the reply {text!r:.100}, {parsers} made {got!r:.80}. It should be {wanted!r:.80}.",
        "Parse the text that generate returns yourself.",
    ),
    Promise.SEGMENTS: (
        "the segments do not add up to the transcript",
        "Joined, they are {joined!r}. The transcript is {text!r}.",
        _OWN_WORDS,
    ),
    Promise.WORDS: (
        "the words do not add up to the transcript",
        "Joined, they are {joined!r}. The transcript is {text!r}.",
        _OWN_WORDS,
    ),
    Promise.TIMES: (
        "the times of {setting} are out of order or out of range",
        "{text!r} runs from {start:.2f} s to {end:.2f} s, in {seconds:.1f} s of sound.",
        _OWN_WORDS,
    ),
    Promise.WORD_SPLIT: (
        "word_timestamps makes one word of several",
        "{text!r} is one word of {count} tokens, with one time. Whisper's own code splits it.",
        "",
    ),
}


def promise_words(facts: Broken) -> Words:
    """The advice is a workaround, and may be empty."""
    if facts.promise in (Promise.DRAWABLE, Promise.DISTRIBUTION):
        return _of_the_sampler(facts)
    values = {key: joined(x) if key == "parsers" else x for key, x in facts.values.items()}
    summary, evidence, advice = (one.format(setting=facts.setting, **values) for one in _WORDS[facts.promise])
    return Words(summary, (evidence,), advice)


@describe.register
def _broken(facts: Broken, finding: Finding) -> Words:
    words = promise_words(facts)
    return Words(words.summary, words.evidence, f"{words.advice} {REPORT_IT}".strip())


@amend.register
def _sampling_off(facts: SamplingOff, words: Words, finding: Finding) -> Words:
    return words.adding(
        "This shows in your calls with sampling and beams off. Your own reply does not show it clearly."
    )


def _of_the_sampler(facts: Broken) -> Words:
    values, setting = facts.values, facts.setting
    sampler: Sampler = values["sampler"]
    rival: Sampler | None = values["rival"]
    given, advice = f"{setting}={getattr(sampler, setting):.4g}", ""
    if rival is None:
        summary, fits = f"the reply has a token that {given} rules out", ""
    elif rival.raises_negative:
        summary = f"{given} makes a repeated token likelier where its logit is negative"
        fits, advice = "the penalty is added to negative logits, and not taken away", "Use repetition_penalty instead."
    elif setting == "temperature":
        summary, fits = f"the tokens do not follow {given}", f"the temperature is {rival.temperature:.3g}"
    else:
        summary, fits = f"GenAI ignores {given}", f"{setting} is left out"
    if facts.promise == Promise.DISTRIBUTION:
        more = f", {values['own']} of them your reply's and the others drawn with other seeds"
        count = f"{values['count']} tokens{more if values['count'] > values['own'] else ''}"
        return Words(summary, (f"{count}, are 10^{values['odds']:.0f} times likelier if {fits}.",), advice)
    seen, whose = values["seen"], "In a reply with another seed, token" if values["is_extra"] else "Token"
    rule = f"{values['rule']}={getattr(sampler, values['rule']):.4g} rules it out, and " * (
        values["rule"] != "do_sample"
    )
    evidence = [
        f"{whose} {values['step']} is {token(seen.took)}. Under your settings it is choice number {values['rank']}, "
        f"{seen.lead:.2g} logits behind {token(seen.best)}; {rule}rounding could explain at most {seen.limit:.1g}."
    ]
    return Words(summary, (*evidence, *([f"Every token fits if {fits}."] if fits else ())), advice)
