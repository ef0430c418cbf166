"""Replies that GenAI did not make here, and cannot make again: those of a loop, of transformers, or of a server."""

from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ovdebug.cases.passes import Feed, Top
from ovdebug.tokens.chat import Prompt

NO_STATE = "it goes on from a state that the case does not have"


@dataclass(frozen=True)
class Pasted:
    """A reply of which only the text is known, or from a server's log its tokens."""

    prompt: Prompt
    reply: str | list[int]
    # Under GenAI's names, on top of the model's own.
    settings: dict[str, Any] = field(default_factory=dict)
    # What the server said: "stop", "length" or else "open", and how many tokens the prompt and the reply had.
    finish: str | None = None
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    # False where a log leaves open whether this reply is the one to this prompt.
    is_paired: bool = True
    # The name that the request gave its model.
    model: str = ""


class Slip(Enum):
    NOT_RESET = auto()
    RESET_IN_REPLY = auto()
    FED_AGAIN = auto()
    # The mask, the positions or beam_idx.
    INPUTS = auto()
    RIGHT_PADDING = auto()
    WRONG_ROW = auto()


class Seen(NamedTuple):
    """The script's logits in one `row` of the pass that ends so many of its `feeds`."""

    top: Top | None
    feeds: int
    row: int


@dataclass(frozen=True, eq=False)
class Misfed:
    """A pass that was fed otherwise than its row's `tokens` need. That may be harmless, so it is tried.

    `right` are the passes up to it as they should be, and `inputs` has what each wrong one was and should be.
    """

    slip: Slip
    line: str | None
    tokens: list[int]
    seen: Seen
    right: tuple[Feed, ...]
    inputs: dict[str, tuple[list[int], list[int]]]
    cached: int
    error: str | None


@dataclass(frozen=True)
class Misread:
    """After these `tokens` the script `took` the best one of another `place` in the logits."""

    slip: Slip
    line: str | None
    tokens: list[int]
    took: int
    best: int
    place: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Looped:
    """One row of what a script has fed to a request. `seen` is by step, and so are the `choices` that the script made.

    `settings` are those of transformers' `generate`, of which `others` cannot be followed. A loop's are not known.
    """

    prompt: Prompt
    tokens: list[int]
    feeds: tuple[Feed, ...]
    seen: dict[int, Seen]
    choices: tuple[int, ...]
    mistakes: tuple[Misfed | Misread, ...] = ()
    error: str | None = None
    row: int = 0
    rows: int = 1
    # Whether the script has set the state itself, or the request had run before the capture.
    is_state_assumed: bool = False
    settings: dict[str, Any] | None = None
    others: tuple[str, ...] = ()


def up_to_a_stop(tokens: list[int], stops: Container[int]) -> list[int]:
    return tokens[: next((step + 1 for step, token in enumerate(tokens) if token in stops), None)]
