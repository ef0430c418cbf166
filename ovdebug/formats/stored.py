"""What a reader is asked for, and what it gives back."""

from dataclasses import dataclass

from ovdebug.tensors.elements import ElementType
from ovdebug.tensors.view import View


@dataclass(frozen=True, slots=True)
class Wanted:
    """What the caller knows about a file's tensor. Formats that record none of it depend on this."""

    name: str | None = None
    element: ElementType | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor as a file holds it, and which of its traits the file really records."""

    view: View
    has_shape: bool = True
    has_type: bool = True
