"""Which tokens could come next in a text. A text does not tell which of its many splits it was made from."""

import codecs
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ovdebug.tokens.vocabulary import Vocabulary

# A detokenizer gives this for bytes that make no character. How many of them differs.
_BROKEN = "\ufffd"
# A detokenizer may take out a space before these.
_CLEANED = ".,!?'"
_MOST_UNSEEN = 32


class Place(NamedTuple):
    """So many characters are spelt, then the `pending` bytes of the next. `unseen` tokens have added none since."""

    at: int = 0
    pending: bytes = b""
    unseen: int = 0


class Pieces:
    """A vocabulary by its bytes. `decode` is the detokenizer, which leaves special tokens out."""

    def __init__(self, vocabulary: Vocabulary, decode: Callable[[list[int]], str]) -> None:
        self.vocabulary, self.ids = vocabulary, defaultdict[bytes, list[int]](list)
        for token in range(len(vocabulary)):
            self.ids[vocabulary.piece(token)].append(token)
        self.longest = max(map(len, self.ids))
        self.broken = [x for piece, ids in self.ids.items() if _BROKEN in piece.decode(errors="replace") for x in ids]

        @cache
        def is_hidden(token: int) -> bool:
            text = vocabulary.text([token])
            return token not in vocabulary or (bool(text.strip()) and _BROKEN not in text and not decode([token]))

        self.is_hidden = is_hidden


class Speller:
    """A text as it is pasted: without special tokens, perhaps without its first white space, and cut anywhere."""

    def __init__(self, pieces: Pieces, text: str) -> None:
        self._pieces, self.text = pieces, re.sub(f"{_BROKEN}+", _BROKEN, text.replace("\r", ""))

    def is_done(self, place: Place) -> bool:
        return place.at + (bool(place.pending) and self.text[place.at :] == _BROKEN) >= len(self.text)

    def options(self, place: Place, likely: Iterable[int]) -> Iterator[tuple[int, Place]]:
        """Yield each token that fits, and where it leads. Those that show otherwise than they are must be `likely`."""
        pieces, likely = self._pieces, [*likely]
        rest = self.text[place.at : place.at + pieces.longest].encode(errors="replace")[len(place.pending) :]
        starts = (start + rest[:end] for start in (b"", b" ") for end in range(1, len(rest) + 1))
        plain = [token for start in starts for token in pieces.ids.get(start, ())]
        is_broken = _BROKEN in self.text[max(place.at - 1, 0) : place.at + 2]
        for token in dict.fromkeys([*plain, *likely, *(pieces.broken if is_broken else ())]):
            after = self._after(place, pieces.vocabulary.piece(token))
            if after is None and token in likely and pieces.is_hidden(token):
                after = place._replace(unseen=place.unseen + 1)
            if after is not None and after.unseen <= _MOST_UNSEEN:
                yield token, after

    def _after(self, place: Place, piece: bytes) -> Place | None:
        text, at, data = self.text, place.at, place.pending + piece
        spelt, used = codecs.utf_8_decode(data, "replace", False)
        for character in spelt.replace("\r", ""):
            if at == len(text) and at > place.at:
                return Place(at)
            if text[at : at + 1] == character:
                at += 1
            elif not (
                (character == _BROKEN == text[at - 1 : at])
                or (character.isspace() and not at)
                or (spelt.startswith(" ") and at == place.at and character == " " and spelt[1:2] in [*_CLEANED])
            ):
                return None
        pending, around = data[used:], text[max(at - 1, 0) : at + 1]
        if (
            pending
            and at < len(text)
            and _BROKEN not in around
            and not text[at].encode(errors="replace").startswith(pending)
        ):
            return None
        return Place(at, pending, 0 if at > place.at else place.unseen + 1)
