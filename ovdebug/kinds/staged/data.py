"""What goes into such a pipeline, what passes through it, and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from ovdebug.runners.pipelines.ends import Pass

# The stage that scales a picture for a vision encoder.
PICTURE = "picture"


@dataclass
class CallState:
    """What lasts as long as a pipeline: the ChatHistory that it was last given.

    Within `leading_up`, a call only prepares the next, and just that one model's passes count.
    """

    leading_up: Callable[[str], AbstractContextManager[object]] = nullcontext
    history: Any = None


@dataclass(frozen=True)
class Span:
    """A segment or a word of a transcript, with its times in seconds."""

    text: str
    start: float
    end: float
    tokens: list[int]


@dataclass(frozen=True, eq=False)
class Outcome:
    """A call's result. `values` are embeddings, scores or pictures, and `times` the ends of a transcript's chunks."""

    values: np.ndarray | None = None
    text: str | None = None
    tokens: list[int] | None = None
    times: list[float] | None = None
    error: str | None = None
    segments: list[Span] | None = None
    words: list[Span] | None = None
    language: str | None = None


@dataclass(frozen=True, eq=False)
class Flow:
    """Every inference that one request makes. Among those of one model, their order is that of time."""

    passes: list[Pass]
    outcome: Outcome

    @classmethod
    def joined(cls, flows: Sequence["Flow"], stack: Callable[[list[np.ndarray]], np.ndarray]) -> "Flow":
        """Return those of several texts as that of one batch, which has the first error if there is any."""
        failed = next((one.outcome for one in flows if one.outcome.error), None)
        outcome = failed or Outcome(stack([np.asarray(one.outcome.values) for one in flows]))
        return cls([one for flow in flows for one in flow.passes], outcome)


@dataclass(frozen=True)
class Suspect:
    """A setting that is not as the reference has it in its file `their_file`.

    It is a key of the export's `file`, within its `section`; or else a property of the pipeline or an argument.
    """

    setting: str
    ours: Any
    theirs: Any
    their_file: str
    where: Literal["file", "property", "argument"] = "file"
    file: str | None = None
    section: str | None = None


@dataclass(frozen=True, eq=False)
class TrialPictures:
    """Pictures to try in the place of a request's own, which tell a fault from what two resizers differ by."""

    # The request's pictures in the sizes that the reference chooses, where those depend on the picture.
    resized: list[np.ndarray]
    # Pictures of the request's sizes without detail, and the reference's pixels of them.
    smooth: list[np.ndarray]
    smooth_pixels: list[np.ndarray]
    # How near to those pixels any resizer comes.
    smooth_limit: float


@dataclass(frozen=True, eq=False)
class Expected:
    """What a reference makes of a request. `files` has the settings in force, by the export's file that holds them."""

    flow: Flow
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    _: KW_ONLY
    # How far a stage may differ beyond rounding.
    limits: Mapping[str, float] = field(default_factory=dict)
    # What the reference does and GenAI cannot.
    lacking: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What the reference does not say, and what it should say but could not be read.
    unchecked: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    # The stages whose values came from GenAI.
    borrowed: list[str] = field(default_factory=list)
    # Only the original of a vision-language model has these.
    pictures: TrialPictures | None = None


def largest(found: Sequence[Sequence[Pass]]) -> int:
    """Return the number of the episode that has most to show, the first of equals."""
    sizes = [(len(one), sum(values.size for values in one[0].outputs.values())) for one in found]
    return sizes.index(max(sizes))
