"""What one step of generation gave."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ovdebug.display import Displayed
from ovdebug.tokens.logits import Candidate, candidates, log_softmax, margin
from ovdebug.tokens.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Step(Displayed):
    """The token taken at one step, and the logits that it was chosen from. Step 0 reads the prompt.

    `text` is what the token adds to the reply: nothing while a character is split, all of it with its last piece.
    """

    index: int
    token_id: int
    text: str
    logits: np.ndarray = field(repr=False)
    forced: bool
    is_stop: bool
    vocabulary: Vocabulary = field(repr=False)

    @property
    def label(self) -> str:
        """The token as `id[text]`."""
        return self.vocabulary.label(self.token_id)

    @property
    def probability(self) -> float:
        return float(np.exp(log_softmax(self.logits)[self.token_id]))

    @property
    def margin(self) -> float:
        """How far the best logit leads the runner-up."""
        return margin(self.logits)

    def top(self, count: int = 5) -> list[Candidate]:
        """Return the likeliest tokens, best first."""
        return candidates(self.logits, self.vocabulary, count)

    @property
    def flags(self) -> list[str]:
        nan, inf = int(np.isnan(self.logits).sum()), int(np.isinf(self.logits).sum())
        found = (("forced", self.forced), ("stop", self.is_stop), (f"!! {nan} NaN", nan), (f"!! {inf} Inf", inf))
        return [label for label, present in found if present]

    def __str__(self) -> str:
        flags = "".join(f" ({flag})" for flag in self.flags)
        return f"step {self.index}: {self.label} {self.probability:.1%}, margin {self.margin:.3g}{flags}"

    __repr__ = __str__


def added_text(vocabulary: Vocabulary, earlier: Sequence[int], token: int) -> str:
    """Return what a token adds to the text. A character has at most three bytes in earlier tokens."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(b"".join(map(vocabulary.piece, earlier[-3:])))
    return decoder.decode(vocabulary.piece(token))
