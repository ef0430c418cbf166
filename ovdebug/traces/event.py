"""The one thing that every producer emits and every hook takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.tensors.convert import conform
from ovdebug.tensors.elements import ElementType, element_type
from ovdebug.tensors.view import View, describe
from ovdebug.text import visible

Kind = Literal["input", "output", "layer", "state"]
# Where the `generation` of a reference without taps has its layer with the largest value, and that magnitude.
PEAK = "peak"


@dataclass(slots=True)
class Tokens:
    """One sequence of a run: the ids of its prompt, and the token taken at each step so far."""

    prompt_ids: list[int]
    tokens: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Run:
    """One generation, or one series of inferences. `notes` says what ovdebug changed or could not know."""

    producer: str
    number: int = 0
    model: str | None = None
    device: str | None = None
    backend: str | None = None
    # The narrowest type of the weights, and the type that module outputs were rounded to.
    weights: str | None = None
    emulate: str | None = None
    prompt: str | list[str] | None = None
    text: str | list[str] | None = None
    properties: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sequences: list[Tokens] = field(default_factory=list)
    # Why the call failed, where it did.
    error: str | None = None
    # What else decides how values are rounded: the processor, and where the taps are.
    build: dict[str, str] = field(default_factory=dict)
    # The patterns of the layers that were asked for.
    taps: list[str] = field(default_factory=list)
    # Every sequence of ids that a pipeline gave back, where it did not give text; and the scores of beams.
    returned: list[list[int]] | None = None
    scores: list[float] | None = None


@dataclass(frozen=True, slots=True)
class Rows:
    """Whose tokens an event holds. What cannot be known is None."""

    sequence: int | None = 0
    positions: tuple[int, ...] | None = None
    token_ids: tuple[int, ...] | None = None
    # The place in the batch of a beam or of an unknown sequence, and the place that it continues from.
    beam: int | None = None
    parent_beam: int | None = None

    @property
    def suffix(self) -> str:
        """What tells this sequence's tensors from the others' in a trace. The first sequence has none."""
        if self.beam is not None:
            return f"#{'?' if self.sequence is None else self.sequence}.{self.beam}"
        return f"#{self.sequence}" if self.sequence else ""


@dataclass(slots=True, eq=False, repr=False)
class Event:
    """One tensor at one moment. `array` is a read-only copy that stays valid; `assign` changes the run."""

    kind: Kind
    name: str
    step: int
    array: np.ndarray
    run: Run
    rows: Rows = Rows()
    # Which model of a pipeline of several, such as "encoder_model".
    model: str | None = None
    ends_step: bool = False
    # The type in OpenVINO, where the array's own type does not tell it.
    element: ElementType | None = None
    # Why `assign` cannot work, if it cannot.
    refusal: str | None = None
    assigned: bool = False
    # How many values are NaN in the padding of the batch, which `array` leaves out.
    nan_in_padding: int = 0

    def __post_init__(self) -> None:
        self.array.setflags(write=False)

    @property
    def sequence(self) -> int | None:
        """The index of the prompt that the rows belong to."""
        return self.rows.sequence

    @property
    def positions(self) -> tuple[int, ...] | None:
        """Each row's position in its sequence."""
        return self.rows.positions

    @property
    def token_ids(self) -> tuple[int, ...] | None:
        """The token that was fed in each row."""
        return self.rows.token_ids

    @property
    def key(self) -> str:
        """The name that is unique within a step: `model/name#sequence`, without the parts that do not apply."""
        return (f"{self.model}/{self.name}" if self.model else self.name) + self.rows.suffix

    @property
    def view(self) -> View:
        return View(self.element or element_type(self.array.dtype), self.array.shape, self.array)

    def assign(self, values: Any) -> None:
        """Replace the tensor with values of the same shape. The run and the later hooks go on with them."""
        try:
            if self.refusal:
                raise OvdebugError(self.refusal)
            self.array = np.array(conform(values, self.view.element, self.array.shape))
        except OvdebugError as error:
            raise OvdebugError(f"{visible(self.key)} at step {self.step} was not assigned. {error}") from None
        self.array.flags.writeable = False
        self.assigned = True

    def __repr__(self) -> str:
        return (
            f"<Event step {self.step} {self.kind} {visible(self.key)} {describe(self.view.element, self.array.shape)}>"
        )


Hook = Callable[[Event], object]


def as_hooks(hooks: Hook | Iterable[Hook]) -> tuple[Hook, ...]:
    """Accept one hook as well as several, and refuse what cannot be called before any work is done."""
    result = (hooks,) if callable(hooks) else tuple(hooks)
    for hook in result:
        if not callable(hook) or isinstance(hook, type):
            raise OvdebugError(f"A hook is a function or an instance that takes an event, not {hook!r}.")
    return result


def emit(hooks: Iterable[Hook], event: Event) -> bool:
    """Give an event to each hook in turn, and return whether one assigned to it."""
    try:
        for hook in hooks:
            hook(event)
    finally:
        event.refusal = "The run has moved on. Call `assign` inside the hook that gets the event."
    return event.assigned


def finish(hooks: Iterable[Hook]) -> None:
    """Tell the hooks that have a `finish` method that no more events will come."""
    for hook in hooks:
        if method := getattr(hook, "finish", None):
            method()
