"""How much of a sweep a user asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ovdebug.errors import OvdebugError

BUDGET = 300


@dataclass(frozen=True)
class Scope:
    """`features` is the most optional ones at a time. No condition or feature is tried that has a text of `skip`."""

    budget: float
    seed: int
    features: int | None
    skip: Sequence[str]

    def __post_init__(self) -> None:
        if not 0 < self.budget < math.inf or not 0 <= self.seed < 2**32:
            raise OvdebugError("--budget takes seconds above 0, and --seed a number from 0 to 4294967295.")
        if (self.features or 0) < 0 or not all(one.strip() for one in self.skip):
            raise OvdebugError("--features takes a number from 0, and --skip a part of a condition's name.")

    def leaves_out(self, name: str, features: Sequence[str]) -> str | None:
        """Return the flag that rules a condition out."""
        if self.features is not None and len(features) > self.features:
            return f"--features {self.features}"
        return next((f"--skip {text}" for text in self.skip if _is_in(text, [name, *features])), None)

    def unused(self, names: Sequence[str]) -> list[str]:
        return [text for text in self.skip if not _is_in(text, names)]


def _is_in(text: str, names: Sequence[str]) -> bool:
    return any(text.casefold() in name.casefold() for name in names)
