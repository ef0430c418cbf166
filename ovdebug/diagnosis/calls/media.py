"""Did the script read its pictures as RGB, and its sound at the model's rate?"""

from collections.abc import Iterator
from dataclasses import dataclass

from ovdebug.cases.folder import Entry
from ovdebug.cases.media import SAME_PICTURE
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import test
from ovdebug.runners.media import SAMPLE_RATE

# A script may trim a sound's ends by this share, and it is still recognised.
_TRIMMED = 0.03


@dataclass(frozen=True)
class SwappedColours:
    """How far the picture is from its file, in levels of 255: as it is, and with red and blue swapped back."""

    file: str
    before: float
    after: float


@dataclass(frozen=True)
class OtherRate:
    file: str
    rate: int


def ask(entry: Entry) -> Iterator[Finding]:
    for one in entry.files:
        if "errors" in one and one["errors"][0] > max(SAME_PICTURE, 2 * one["errors"][1]):
            before, after, control = one["errors"]
            proof = test(
                float, before, ("swapping red and blue", after), ("swapping red and green", control), SAME_PICTURE
            )
            facts = SwappedColours(one["file"], before, after)
            yield Finding("input", facts, proof=proof, setting="images", origin="application", rank=Rank.INPUT)
        elif abs(one.get("rate", SAMPLE_RATE) / SAMPLE_RATE - 1) > _TRIMMED:
            rate = OtherRate(one["file"], one["rate"])
            yield Finding("input", rate, setting="sampling_rate", origin="application", rank=Rank.INPUT)
