"""Any IR, run once on given inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import IR, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.references import record_reference
from ovdebug.kinds.gap import Gap
from ovdebug.models.exports import find_export
from ovdebug.models.references import Reference, describe_reference
from ovdebug.runners.probe import ForwardPass
from ovdebug.text import listing
from ovdebug.traces.event import Run
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace


@dataclass(frozen=True, eq=False)
class PlainExample:
    """`expected` has the reference's partner of each of the model's outputs, or None."""

    inputs: dict[str, np.ndarray]
    names: list[str]
    reference: Trace
    expected: list[np.ndarray | None]
    probe_kind: ClassVar[str] = IR
    same_input: ClassVar[str] = "On the same inputs"

    @property
    def passes(self) -> list[ForwardPass]:
        return [ForwardPass(0, self.inputs)]

    @property
    def outputs(self) -> list[np.ndarray]:
        return [np.empty(0) if one is None else one for one in self.expected]

    def inputs_at(self, step: int) -> dict[str, np.ndarray]:
        return self.inputs

    def measure(self, lab: Lab, setup: Setup, doing: str, attempt: int = 0) -> tuple[list[np.ndarray], Run]:
        trace = lab.run(doing, setup, Workload.of("infer", inputs=self.inputs), attempt=attempt)
        return [trace[0, name] for name in self.names], trace.run

    def gap(self, outputs: Sequence[np.ndarray], against: Sequence[np.ndarray] | None = None) -> Gap:
        return Gap.of_outputs(outputs, self.expected if against is None else against)

    def expecting(self, outputs: list[np.ndarray]) -> "PlainExample":
        return PlainExample(self.inputs, self.names, self.reference, [*outputs])

    def shortened(self, steps: int) -> "PlainExample":
        return self

    def against_itself(self, lab: Lab, model: str) -> "PlainExample":
        workload = Workload.of("infer", inputs=self.inputs, outputs=self.names)
        trace = record_reference(lab, find_export(Path(model)), workload, EVERY_LAYER)
        return PlainExample(self.inputs, self.names, trace, [trace[0, name] for name in self.names])


def plain_example(
    lab: Lab, reference: Reference, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]
) -> PlainExample:
    """Run the reference unless it is a recording, and pair its outputs with the model's."""
    trace = record_reference(lab, reference, Workload.of("infer", inputs=inputs, outputs=list(outputs)), EVERY_LAYER)
    for name, values in inputs.items() if trace is reference else ():
        if (0, name) in trace and not np.array_equal(trace[0, name], values, equal_nan=values.dtype.kind == "f"):
            raise OvdebugError(f"{trace.folder} was recorded with another {name}. Give the same inputs.")
    theirs = {
        name: trace[0, name] for name, entry in trace.entries(0).items() if entry.kind == "output" or name in outputs
    }
    expected = [theirs.pop(name, None) for name in outputs]
    # Export keeps the order of the outputs where it loses their names.
    for place, values in enumerate(outputs.values()):
        if expected[place] is None:
            alike = next((name for name, other in theirs.items() if other.shape == values.shape), "")
            expected[place] = theirs.pop(alike, None)
    expected = [one if one is not None and one.size and one.dtype.kind not in "US" else None for one in expected]
    if not any(
        one is not None and one.shape == ours.shape for one, ours in zip(expected, outputs.values(), strict=True)
    ):
        shapes = listing([f"{name} {list(values.shape)}" for name, values in outputs.items()])
        raise OvdebugError(
            f"Nothing can be compared: {describe_reference(reference)} has no output like {shapes}. "
            "Give the model that this one was exported from."
        )
    return PlainExample(inputs, list(outputs), trace, expected)
