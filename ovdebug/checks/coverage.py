"""What a diagnosis compared, and what it did not. Whether that is enough for a pass is decided here alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from ovdebug.display import rendered

# The step that every kind has: the user's call against the baseline, and against what the script got.
CALL = "call"
MODEL, SAMPLER, ADAPTER = "model", "sampler", "adapter"


class Compared(Enum):
    """The step was compared. All but the first say in which way that was narrower than usual."""

    WHOLE = auto()
    UNUSED = auto()
    USER_LIMIT = auto()
    SOME_LAYERS = auto()
    BLOCKS_ONLY = auto()
    VALUE_SET_ASIDE = auto()
    UNNAMED_HEAD = auto()
    NO_DECODING = auto()
    ROUTER_TIE = auto()
    ROUTER_TIE_IN_CACHE = auto()
    LONGER_TRACE = auto()
    TRACE_OF_OTHER_TOKENS = auto()
    NO_PARTNER = auto()
    ONLY_IN_F32 = auto()
    PARTLY_REPLAYED = auto()
    OTHER_RELEASE = auto()
    SCRIPT_TIE = auto()
    SCRIPT_DRAW = auto()
    NOTHING_EVICTED = auto()
    DRAWN_WITHOUT_GRAMMAR = auto()
    BEAMS_BY_GENAI = auto()
    BY_ITS_RESULT = auto()
    BY_ITS_OUTPUTS = auto()
    AS_TEXT = auto()
    # A sentence that another machine gave.
    QUOTED = auto()


class NoOracle(Enum):
    """There is nothing to compare the step with. That leaves a pass possible, which then says so."""

    SELF_REFERENCE = auto()
    NO_WEIGHTS = auto()
    OWN_PARSER = auto()
    SPLIT_BY_GENAI = auto()
    ASSUMED_RGB = auto()
    ASSUMED_RATE = auto()
    GIVEN_IDS = auto()
    NO_TEXT = auto()
    WITHOUT_ARGUMENTS = auto()
    OTHER_MACHINE = auto()
    OTHER_SETUP = auto()
    OWN_CHOICE = auto()
    RANDOM_DROPOUT = auto()
    SAMPLED_SPEECH = auto()
    UNKNOWN_END = auto()
    STOPPED = auto()
    TEXT_TENSORS = auto()
    HIDDEN_STATE = auto()
    QUOTED = auto()


class Missed(Enum):
    """The step could have changed the result, and was not compared. That is never a pass."""

    NOT_REACHED = auto()
    INTERRUPTED = auto()
    AFTER_FAULT = auto()
    NOT_REPLAYED = auto()
    PARTLY_REPLAYED = auto()
    LOST_CALLS = auto()
    UNRECORDED = auto()
    NOT_EXAMINED = auto()
    VANISHED = auto()
    KEPT_OUTPUTS = auto()
    UNLIKELY_TOKENS = auto()
    FAILED = auto()
    NO_HARDWARE = auto()
    EMPTY = auto()
    UNJUDGED = auto()
    SAMPLER = auto()
    ADAPTER = auto()
    GRAMMAR = auto()
    MERGED = auto()
    GGUF = auto()
    ROUNDING_UNPROVEN = auto()
    ROUTER_TIE_ON_NPU = auto()
    QUANTISED_ACTIVATIONS = auto()
    SCRIPT_DIFFERS = auto()
    TOKENS_DROPPED = auto()
    NOT_IN_F32 = auto()
    EXPLAINED_BY_MODEL = auto()
    ORIGINAL_NOT_RUN = auto()
    UNPAIRED_INPUT = auto()
    NO_LAYERS = auto()
    BLOCK_OFF = auto()
    ROUNDING_HIDES = auto()
    NO_ROOM = auto()
    PASS_SHAPE = auto()
    UNFINISHED_TRACE = auto()
    SHORTER_TRACE = auto()
    SEVERAL_RUNS = auto()
    UNPAIRED_OUTPUTS = auto()
    NOT_FINITE = auto()
    ONE_INFERENCE = auto()
    UNREAD_STATE = auto()
    STATE_NOT_FINITE = auto()
    NO_VALUES = auto()
    BEYOND_THE_TRACE = auto()
    QUOTED = auto()


Reason = Compared | NoOracle | Missed


@dataclass(frozen=True, slots=True)
class Coverage:
    """One step of one call. `values` are what the report says of the `reason`, and `model` is one IR of several."""

    step: str
    reason: Reason
    values: Mapping[str, Any] = field(default_factory=dict, hash=False)
    call: int | None = None
    model: str | None = None

    @classmethod
    def of(cls, step: str, reason: Reason, /, **values: Any) -> "Coverage":
        return cls(step, reason, values)

    @property
    def checked(self) -> bool:
        return isinstance(self.reason, Compared)

    @property
    def is_gap(self) -> bool:
        return isinstance(self.reason, Missed)

    @property
    def why(self) -> str:
        """What the step was compared with, or why it was not."""
        return str(rendered("words", self))

    def at(self, call: int | None) -> "Coverage":
        return replace(self, call=call)


def completed(
    found: Iterable[Coverage], expected: Iterable[tuple[int | None, str]], lacking: Missed
) -> tuple[Coverage, ...]:
    """Return entries for every call and step that is `expected`. One that no check has spoken for is `lacking`."""
    places: dict[tuple[int | None, str], list[Coverage]] = {place: [] for place in expected}
    for entry in found:
        if entry not in (own := places.setdefault((entry.call, entry.step), [])):
            own.append(entry)
    entries: list[Coverage] = []
    for (call, step), own in places.items():
        is_whole = all(one.checked for one in own)
        entries += [x for x in own if is_whole or x.reason != Compared.WHOLE] or [Coverage(step, lacking, call=call)]
    return tuple(entries)
