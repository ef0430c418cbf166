"""What a diagnosis needs of any reference."""

from collections.abc import Sequence
from typing import Protocol

from ovdebug.checks.coverage import Coverage
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.models.exports import Export
from ovdebug.traces.trace import Trace


class Reference(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """Its name, and how it runs."""

    @property
    def location(self) -> str | None:
        """What a worker loads it by. None is for one that cannot run, and has only the answer that was recorded."""

    @property
    def export(self) -> Export | None:
        """Its IRs, if OpenVINO runs it."""

    @property
    def trace(self) -> Trace | None:
        """The one answer of a reference that cannot run."""

    def is_model(self, path: str) -> bool:
        """Whether it is the IR or the folder at this path, so that a model would be compared with itself."""

    def expect(self, lab: Lab, setup: Setup) -> None:
        """Get ready to run beside this setup."""

    def record(self, lab: Lab, workload: Workload, taps: Sequence[str], follow: list[int] | None = None) -> Trace:
        """Return its answer. Until `lab.stop_original`, an original model stays loaded for the next question."""

    def compare_weights(self, lab: Lab, model: str) -> list[WeightVerdict]:
        """Return the verdicts on a model's weights. Without any of its own, it names those that are plainly wrong."""

    def with_weights(self, model: str, names: Sequence[str]) -> "Reference | None":
        """Return it with these weights of an IR in the place of its own, if it can take them."""

    def lacks(self) -> list[Coverage]:
        """Return what keeps any comparison with it from being whole."""
