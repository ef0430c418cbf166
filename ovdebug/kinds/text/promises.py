"""What a call asked for and needs no model to check: its length, where it stops, its n-grams and its grammar.

A reply must keep to `max_new_tokens`, `max_length`, `min_new_tokens`, `ignore_eos`, `no_repeat_ngram_size` and
`num_return_sequences`. It must end at its first stop token or stop string, and nowhere else. A stop string must be left
out whole, unless it is asked for; white space before it may go too.

A JSON schema is checked by the `jsonschema` package. Regular expressions, EBNF and structural tags become one pattern
for the `regex` package. A reply that its limit has cut need only begin rightly. EBNF that looks ahead or has a rule
that begins with itself is `incomplete`.

Two new pipelines on the CPU must give the same reply for the same `rng_seed`, and other seeds must give other replies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ovdebug.checks.coverage import SAMPLER, Coverage, Missed
from ovdebug.checks.sampler import banned
from ovdebug.experiments.describing import defaults
from ovdebug.kinds.symptoms import Broken, Promise
from ovdebug.kinds.text import grammar
from ovdebug.kinds.text.requests import Answer, Request

# The characters of a reply that are quoted.
_SHOWN = 40
# GenAI takes back the white space before a stop string too, which may be so many tokens.
_TRIMMED = 16


def broken(
    request: Request, answer: Answer, ids: Sequence[int], decode: Callable[[list[int]], str]
) -> Iterator[Broken]:
    """Yield what one sequence of a reply does against its settings. `ids` are the prompt's."""
    settings, tokens = request.settings, answer.tokens
    if tokens is not None:
        yield from _of_length(request, tokens, len(ids))
        yield from _of_ngrams(settings["no_repeat_ngram_size"], ids, tokens, decode)
    if not settings["echo"]:
        yield from _of_stop_strings(request, answer, decode)
        with suppress(grammar.UnknownGrammar):  # `unjudged` tells of that.
            if why := _of_the_grammar(request, answer):
                yield Broken.of(Promise.GRAMMAR, "structured_output_config", why=why, text=answer.text[: 2 * _SHOWN])


def unjudged(request: Request, answer: Answer) -> Iterator[Coverage]:
    try:
        _of_the_grammar(request, answer)
    except grammar.UnknownGrammar as error:
        yield Coverage.of(SAMPLER, Missed.GRAMMAR, why=f"{error!s:.100}" or "it takes too long")


def _of_the_grammar(request: Request, answer: Answer) -> str | None:
    is_whole = answer.tokens is not None and request.has_stopped(answer.tokens)
    return grammar.violation(request.grammar, answer.text, is_whole) if request.grammar else None


def of_count(request: Request, count: int) -> Broken | None:
    if count == (wanted := request.settings["num_return_sequences"]):
        return None
    return Broken.of(Promise.SEQUENCES, "num_return_sequences", count=count, wanted=wanted)


def at_stop_string(request: Request, text: str, unstopped: str) -> Broken | None:
    """Hold a reply that a stop string has ended against the same reply without any. GenAI trims white space there."""
    start, stop = _first_stop(request, unstopped) or (0, "")
    wanted = unstopped[: start + len(stop) * request.settings["include_stop_str_in_output"]]
    ours, theirs = (one.replace("\ufffd", "") for one in (text, wanted))
    # The token that completes a stop string may hold more.
    if ours.startswith(theirs) if request.settings["include_stop_str_in_output"] else ours.rstrip() == theirs.rstrip():
        return None
    return Broken.of(Promise.STOP_STRING_END, "stop_strings", stop=stop, text=text[-_SHOWN:], wanted=wanted[-_SHOWN:])


def room_past_a_stop(request: Request, tokens: Sequence[int]) -> int:
    """Return how many tokens the same reply needs to show the stop string that has ended it."""
    longest = max(len(one.encode()) for one in request.settings["stop_strings"])
    return max(len(tokens) + _TRIMMED + longest, request.settings["min_new_tokens"])


def is_cut_in_a_stop_string(request: Request, text: str, unstopped: str) -> bool:
    """Whether one that the same reply has without any begins within this text, or right behind it."""
    found = _first_stop(request, unstopped)
    return found is not None and found[0] <= len(text) and unstopped.startswith(text.rstrip("\ufffd"))


def has_stop_string(request: Request, text: str) -> bool:
    return _first_stop(request, text) is not None


def _first_stop(request: Request, text: str) -> tuple[int, str] | None:
    """Return the one that is complete first, and where it starts."""
    found = [(text.index(one), one) for one in request.settings["stop_strings"] if one and one in text]
    return min(found, key=lambda one: (one[0] + len(one[1]), one[0]), default=None)


def _of_length(request: Request, tokens: list[int], prompt: int) -> Iterator[Broken]:
    settings, count = request.settings, len(tokens)
    if count > settings["max_new_tokens"]:
        yield Broken.of(Promise.TOO_LONG, "max_new_tokens", count=count, limit=settings["max_new_tokens"])
    is_unset = settings["max_new_tokens"] == defaults("GenerationConfig")["max_new_tokens"]
    if is_unset and count > (room := max(settings["max_length"] - prompt, 1)):
        yield Broken.of(Promise.TOO_LONG, "max_length", count=count, limit=room)
    stops = [step for step, token in enumerate(tokens) if token in settings["stop_token_ids"]]
    if settings["ignore_eos"]:
        if stops[-1:] == [count - 1] and request.is_cut_short(tokens) and not request.may_end_anywhere:
            yield Broken.of(Promise.TOO_SHORT, "ignore_eos", count=count, value=True)
    elif stops and stops[0] < settings["min_new_tokens"] and not request.grammar:
        yield Broken.of(Promise.TOO_SHORT, "min_new_tokens", count=stops[0] + 1, value=settings["min_new_tokens"])
    elif stops and stops[0] < count - 1:
        yield Broken.of(Promise.PAST_STOP_TOKEN, "stop_token_ids", token=tokens[stops[0]], step=stops[0], count=count)


def _of_ngrams(
    size: int, ids: Sequence[int], tokens: list[int], decode: Callable[[list[int]], str]
) -> Iterator[Broken]:
    whole = [*ids, *tokens]
    for step, token in enumerate(tokens if 0 < size < len(whole) else ()):
        if token in banned(whole[: (end := len(ids) + step)], size):
            text = decode(whole[end + 1 - size : end + 1])
            yield Broken.of(Promise.NGRAM, "no_repeat_ngram_size", size=size, step=step, text=text)
            return


def _of_stop_strings(request: Request, answer: Answer, decode: Callable[[list[int]], str]) -> Iterator[Broken]:
    if (found := _first_stop(request, answer.text)) is None:
        return
    start, stop = found
    around = answer.text[max(start - _SHOWN // 2, 0) : start + len(stop) + _SHOWN // 2]
    if answer.tokens and has_stop_string(request, decode(answer.tokens[:-1])):
        yield Broken.of(Promise.PAST_STOP_STRING, "stop_strings", stop=stop, text=around)
    elif not request.settings["include_stop_str_in_output"]:
        yield Broken.of(Promise.STOP_STRING_KEPT, "stop_strings", stop=stop, text=around)
