"""How a call's result differs from what it should be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ovdebug.experiments.channel import HANG


class Sign(Enum):
    CRASH = auto()
    ERROR = auto()
    # There is no result, or a reply ends for no reason.
    SHORT = auto()
    WRONG = auto()
    # Another result, but no further off than rounding explains.
    TIE = auto()
    UNJUDGED = auto()


@dataclass(frozen=True)
class Crashed:
    how: str
    # None is while the pipeline was built.
    call: int | None
    last_words: tuple[str, ...]

    @property
    def has_hung(self) -> bool:
        return self.how.startswith(HANG)


@dataclass(frozen=True)
class Raised:
    error: str
    # Whether GenAI refuses the call's generation settings in any pipeline.
    is_invalid: bool = False


@dataclass(frozen=True)
class CutShort:
    """None is for a result that has no tokens, and is empty."""

    tokens: int | None


@dataclass(frozen=True)
class OtherToken:
    """The labels are None where only the closest choice on the way is known."""

    took: str | None
    best: str | None
    lead: float
    limit: float


@dataclass(frozen=True)
class OtherScore:
    """The log-probability of a beam."""

    claimed: float
    actual: float


@dataclass(frozen=True)
class OtherResult:
    """`difference` is as its kind puts it. Where rounding `adds_up` from pass to pass, it has no tight limit."""

    difference: str
    adds_up: bool = False


@dataclass(frozen=True)
class OtherLogits:
    """Of the NPU's LLM mode, when it is made to take the reference's tokens."""

    gap: str


@dataclass(frozen=True)
class NotCompiled:
    error: str
    platform: str


class Promise(Enum):
    """What a call may expect of its result, whatever the model."""

    TOO_LONG = auto()
    TOO_SHORT = auto()
    PAST_STOP_TOKEN = auto()
    PAST_STOP_STRING = auto()
    STOP_STRING_KEPT = auto()
    STOP_STRING_END = auto()
    NGRAM = auto()
    GRAMMAR = auto()
    SEQUENCES = auto()
    BEAM = auto()
    BEAM_ORDER = auto()
    SAME_BEAMS = auto()
    DRAWABLE = auto()
    DISTRIBUTION = auto()
    SEED_USED = auto()
    SEED_REPEATS = auto()
    STREAMED = auto()
    PARSED = auto()
    SEGMENTS = auto()
    WORDS = auto()
    TIMES = auto()
    WORD_SPLIT = auto()


@dataclass(frozen=True)
class Broken:
    """The result is not what the `setting` promises. `values` are what the report says of that."""

    promise: Promise
    setting: str
    values: Mapping[str, Any] = field(hash=False)

    @classmethod
    def of(cls, promise: Promise, setting: str, /, **values: Any) -> "Broken":
        return cls(promise, setting, values)


@dataclass(frozen=True)
class Symptom:
    """What is `seen` of a result that could not be judged is the reason. `step` counts a reply's tokens."""

    sign: Sign
    seen: Crashed | Raised | CutShort | OtherToken | OtherScore | OtherResult | OtherLogits | NotCompiled | Broken | str
    step: int | None = None
    # Whether rounding may explain even a wrong result, by sending a token to another expert.
    may_be_routing: bool = False
