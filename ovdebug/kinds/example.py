"""What the checks of a model need of any kind."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.gap import Gap
from ovdebug.runners.probe import ForwardPass
from ovdebug.traces.event import Run
from ovdebug.traces.trace import Trace


class Example(Protocol):
    """One input, with what the reference made of it."""

    @property
    def reference(self) -> Trace: ...

    @property
    def passes(self) -> list[ForwardPass]:
        """The recorded inputs, as the probe replays them."""

    @property
    def outputs(self) -> list[np.ndarray]:
        """The reference's."""

    @property
    def probe_kind(self) -> str: ...

    @property
    def first_step(self) -> int:
        """The number that its first step has in the whole reply."""

    @property
    def same_input(self) -> str:
        """How evidence says that both sides had the same input."""

    def inputs_at(self, step: int) -> dict[str, np.ndarray]:
        """Return the inputs of a whole step."""

    def measure(self, lab: Lab, setup: Setup, doing: str, attempt: int = 0) -> tuple[list[np.ndarray], Run]:
        """Return what a setup makes of the input, and what it turned out to be built with."""

    def gap(self, outputs: Sequence[np.ndarray], against: Sequence[np.ndarray] | None = None) -> Gap:
        """Compare outputs with the reference's, or with other outputs of the same model."""

    def expecting(self, outputs: list[np.ndarray]) -> "Example":
        """Return it with these in place of the reference's outputs."""

    def shortened(self, steps: int) -> "Example":
        """Return it without the steps after these."""

    def against_itself(self, lab: Lab, model: str) -> "Example":
        """Return the same input, with this model on the CPU at full precision as the reference."""
