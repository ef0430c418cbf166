"""A trace or tensor files as the reference: one answer, and no weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovdebug.checks.coverage import MODEL, Coverage, Missed
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.models.references import describe_reference
from ovdebug.references.weights import check_scales
from ovdebug.traces.trace import Trace


@dataclass(frozen=True)
class TraceReference:
    trace: Trace

    location = None
    export = None

    @property
    def name(self) -> str:
        return str(self.trace.folder)

    @property
    def description(self) -> str:
        return describe_reference(self.trace)

    def is_model(self, path: str) -> bool:
        return False

    def expect(self, lab: Lab, setup: Setup) -> None:
        pass

    def record(self, lab: Lab, workload: Workload, taps: Sequence[str], follow: list[int] | None = None) -> Trace:
        return self.trace

    def compare_weights(self, lab: Lab, model: str) -> list[WeightVerdict]:
        return lab.compute("Checking the weights' scales", check_scales, model)

    def with_weights(self, model: str, names: Sequence[str]) -> None:
        return None

    def lacks(self) -> list[Coverage]:
        found = [] if self.trace.complete else [Coverage.of(MODEL, Missed.UNFINISHED_TRACE)]
        if self.trace.runs > 1 and not self.trace.chosen:
            found.append(Coverage.of(MODEL, Missed.SEVERAL_RUNS, runs=self.trace.runs))
        return found
