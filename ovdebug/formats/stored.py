"""What a reader is asked for, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

from ovdebug.errors import OvdebugError
from ovdebug.tensors.elements import ElementType
from ovdebug.tensors.view import View


class UntypedError(OvdebugError):
    """The file does not say what type its bytes have. The tensor that it is compared with may."""


class UndecodableError(OvdebugError):
    """A plugin wrote the file whole, but without what it takes to put the values in order."""


@dataclass(frozen=True, slots=True)
class Wanted:
    """What the caller knows about a file's tensor. Formats that record none of it depend on this.

    `element` and `shape` are the user's word. `like` is the tensor that the file will be compared with, which is
    weaker evidence: the two may well differ in type. `layout` lists the axes from the fastest to the slowest.
    """

    name: str | None = None
    element: ElementType | None = None
    shape: tuple[int, ...] | None = None
    layout: tuple[int, ...] | None = None
    like: View | None = None

    @property
    def likely_shape(self) -> tuple[int, ...] | None:
        return self.like.shape if self.shape is None and self.like is not None else self.shape


@dataclass(frozen=True, slots=True)
class Rounding:
    """The digits that a text keeps of each value: significant ones, decimals, or both where either may be the rule."""

    digits: int | None = None
    decimals: int | None = None

    @property
    def rtol(self) -> float:
        return 0.0 if self.digits is None else 5 * 10.0**-self.digits

    @property
    def atol(self) -> float:
        return 0.0 if self.decimals is None else 0.5 * 10.0**-self.decimals

    def __str__(self) -> str:
        return f"{self.digits} digits" if self.decimals is None else f"{self.decimals} decimals"


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor as a file holds it, and which of its traits the file really records."""

    view: View
    has_shape: bool = True
    has_type: bool = True
    # False where the writer pads every shape with axes of length one.
    has_rank: bool = True
    rounding: Rounding | None = None


@dataclass(frozen=True, slots=True)
class Member:
    """One tensor of a file that can hold several, not yet decoded. `step` is set where the file holds several steps."""

    name: str
    open: Callable[[Wanted], Stored]
    step: int | None = None

    @property
    def key(self) -> str:
        """The name that is unique within the file."""
        return self.name if self.step is None else f"{self.name}@{self.step}"
