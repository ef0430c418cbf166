"""Whisper's segments and words, against the text and the tokens that they came from."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from ovdebug.kinds.staged.data import Outcome, Span
from ovdebug.kinds.symptoms import Broken, Promise

# Whisper's own code makes a word of each token that ends a character in these languages.
_WITHOUT_SPACES = ("zh", "ja", "th", "lo", "my", "yue")
# Whisper reads 30 seconds at a time, and may end a segment anywhere in those.
WINDOW = 30
_SHOWN = 60


def broken(outcome: Outcome, seconds: float, decode: Callable[[list[int]], str]) -> Iterator[Broken]:
    parts = (
        (Promise.SEGMENTS, "return_timestamps", outcome.segments),
        (Promise.WORDS, "word_timestamps", outcome.words),
    )
    for promise, setting, spans in parts:
        if spans is None:
            continue
        if _letters(joined := "".join(one.text for one in spans)) != _letters(outcome.text or ""):
            yield Broken.of(promise, setting, joined=joined[:_SHOWN], text=(outcome.text or "")[:_SHOWN])
        elif odd := _out_of_order(spans, seconds + (WINDOW if spans is outcome.segments else 1)):
            yield Broken.of(Promise.TIMES, setting, text=odd.text, start=odd.start, end=odd.end, seconds=seconds)
    if outcome.language in _WITHOUT_SPACES:
        joined_words = (one for one in outcome.words or () if _splits(one.tokens, decode))
    else:
        joined_words = (one for one in outcome.words or () if sum(map(_has_letters, one.text.split())) > 1)
    if word := next(joined_words, None):
        yield Broken.of(Promise.WORD_SPLIT, "word_timestamps", text=word.text[:_SHOWN], count=len(word.tokens))


def _letters(text: str) -> str:
    return "".join(text.replace("\ufffd", "").split())


def _has_letters(text: str) -> bool:
    return any(unicodedata.category(one)[0] in "LN" for one in text)


def _out_of_order(spans: Sequence[Span], latest: float) -> Span | None:
    """A segment that the model leaves open ends at -1."""
    odd = [one for one in spans if not 0 <= one.start <= latest or -1 != one.end < one.start or one.end > latest]
    return next(iter(odd or [later for earlier, later in pairwise(spans) if later.start < earlier.start]), None)


def _splits(tokens: list[int], decode: Callable[[list[int]], str]) -> bool:
    halves = ((decode(tokens[:cut]), decode(tokens[cut:])) for cut in range(1, len(tokens)))
    return any("\ufffd" not in left + right and _has_letters(left) and _has_letters(right) for left, right in halves)
