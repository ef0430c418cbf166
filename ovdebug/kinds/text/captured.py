"""Does a replay give the reply that the script got? If not, the script's own is judged, from its text."""

from dataclasses import replace

from ovdebug.cases.folder import Entry
from ovdebug.cases.results import sequences
from ovdebug.kinds.symptoms import OtherResult, Sign, Symptom
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.choices import ChoiceCheck
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.text import first_difference
from ovdebug.tokens.logits import top_ids
from ovdebug.tokens.vocabulary import token_ids

# A character can be spread over four tokens, so a difference in the text may come from one of the three before.
_SPLIT = 3
# How many of the likeliest tokens are tried as the one that the script took.
_RIVALS = 20


def replies_of(entry: Entry, request: Request) -> list[str | list[int]]:
    """Return the text or the ids of each of the request's sequences, without an echo of given ids."""
    found, prompt = sequences(entry.result, request.row, request.rows), request.prompt
    return [
        request.without_echo(one, prompt) if isinstance(one, list) and isinstance(prompt, list) else one
        for one in found
    ]


def differing(entry: Entry, request: Request) -> tuple[str | list[int], Answer] | None:
    """Return the first sequence that the script got and the replay did not, and what the replay has for it.

    A reply that was ended early, or that the script did not read to its end, need only begin alike.
    """
    if request.answer is None or not entry.finished or request.answer.error:
        return None
    for theirs, answer in zip(replies_of(entry, request), request.answer.sequences, strict=False):
        ours: str | list[int] | None = answer.text if isinstance(theirs, str) else answer.tokens
        if ours is None or ours == theirs:
            continue
        if not (request.ended_early or entry.method == "add_request"):
            return theirs, answer
        ours, start = (x.rstrip("\ufffd") if isinstance(x, str) else x for x in (ours, theirs))
        if first_difference(ours, start) not in (None, min(len(ours), len(start))):
            return theirs, answer
    return None


def as_answer(baseline: Baseline, theirs: str | list[int], replayed: Answer) -> Answer:
    """Give a text the replay's tokens as far as those spell it. The rest may have had other tokens than it gets."""
    decode, tokens = baseline.tokenizer.decode, replayed.tokens or []
    if not isinstance(theirs, str):
        return Answer(theirs, decode(theirs))
    start = tokens[: _shared(baseline, tokens, theirs)]
    while start and not theirs.startswith(decode(start)):
        start.pop()
    rest = theirs[len(decode(start)) if start else 0 :]
    own = [*start, *(token_ids(baseline.tokenizer.encode(rest, add_special_tokens=False)) if rest else ())]
    if start and decode(own) != theirs:  # SentencePiece puts a space before a text.
        own = token_ids(baseline.tokenizer.encode(theirs, add_special_tokens=False))
    return Answer(own, theirs)


def judged(check: ChoiceCheck, request: Request, theirs: str | list[int], replayed: Answer) -> Symptom:
    """Return a tie where the script's own reply is right too."""
    own, tokens = as_answer(check.baseline, theirs, replayed), replayed.tokens or []
    difference = f"{own.text[:120]!r}, against {replayed.text[:120]!r}"
    if request.has_beams or request.grammar:
        return Symptom(Sign.UNJUDGED, difference)
    decode = check.baseline.tokenizer.decode
    shared = _shared(check.baseline, tokens, theirs) if isinstance(theirs, str) else first_difference(tokens, theirs)
    step = max(min(shared or 0, len(tokens) - 1), 0)
    # Only a token that ends inside a character can have hidden the difference until later.
    split = [n for n in range(max(step - _SPLIT, 0), step) if decode(tokens[: n + 1]).endswith("\ufffd")]
    if not (tokens and any(_has_rival(check, request, tokens, n, theirs) for n in (step, *split))):
        return Symptom(Sign.WRONG, OtherResult(difference), step)
    rest = check.symptom(request, replace(own, score=replayed.score))
    is_right = rest is None or rest.sign == Sign.TIE
    return Symptom(Sign.TIE, OtherResult(difference), step) if is_right else Symptom(Sign.UNJUDGED, difference)


def _shared(baseline: Baseline, tokens: list[int], text: str) -> int:
    decode = baseline.tokenizer.decode
    parted = (n for n in range(len(tokens)) if not text.startswith(decode(tokens[: n + 1]).rstrip("\ufffd")))
    return next(parted, len(tokens))


def _has_rival(check: ChoiceCheck, request: Request, tokens: list[int], step: int, theirs: str | list[int]) -> bool:
    """Whether the script can have taken another token at this step, or too many could be drawn to tell."""
    baseline, drawn = check.baseline, check.read(request, tokens)
    row = baseline.follow(request, tokens)[step, "logits"][0, -1]
    scores, slack = drawn.sampler.scores(row, drawn.prompt, tokens[:step]), drawn.choices.limits[step]
    allowed = [one for one in top_ids(scores, _RIVALS) if not drawn.sampler.excludes(scores, one, slack)]
    if drawn.sampler.do_sample and len(allowed) == _RIVALS:
        return True
    for one in (one for one in allowed if one != tokens[step]):
        if not isinstance(theirs, str):
            if theirs[step : step + 1] == [one]:
                return True
            continue
        whole = (text := baseline.tokenizer.decode([*tokens[:step], one])).rstrip("\ufffd")
        goes_on = whole == text or not theirs[len(whole) : len(whole) + 1].isascii()
        if theirs == text if request.has_stopped([one]) else theirs.startswith(whole) and goes_on:
            return True
    return False
