"""What a diagnosis needs to know of one kind of model: text, a plain IR, or a pipeline of several stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.judge import CallJudge
from ovdebug.runners.prompts import STEPS


@dataclass(frozen=True)
class FlagInputs:
    """What a user gives in the place of a script. `settings` are keywords for the pipeline's method."""

    prompts: Sequence[Any] = ()
    images: Sequence[Any] = ()
    audio: Any = None
    documents: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    steps: int | None = None
    chat_template: bool = True
    batch: bool = False
    # Those of each inference in turn.
    inputs: Sequence[Mapping[str, Any]] = ()
    # Where a reply ends that has no limit of its own.
    default_steps: int = STEPS


@dataclass(frozen=True)
class PipelineStep:
    """A step is some of the pipeline's `models`, or else GenAI's code. `what` it makes stands in a sentence."""

    name: str
    what: str = ""
    models: tuple[str, ...] = ()


class Kind(Protocol):
    # In order. The last one makes the result.
    steps: ClassVar[tuple[PipelineStep, ...]]

    def ask(self, given: FlagInputs, setup: Setup) -> list[Call]:
        """Return the calls that a user means."""

    def named(self, call: Call) -> Call:
        """Return a captured call with a name for each argument. Raise ValueError where it cannot be replayed."""

    def prepared(self, setup: Setup, calls: Sequence[Call]) -> Setup:
        """Return the setup with each of its settings as one property, and with those that `calls` make."""

    def open(self, lab: Lab, setup: Setup, name: str, portable: bool) -> CallJudge:
        """Read the model's files, and return what makes and judges its calls."""
