"""A plain IR's inputs, with the outputs that the reference gives for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import IR, Call, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.gap import Gap
from ovdebug.references.models import ExportReference
from ovdebug.references.reference import Reference
from ovdebug.runners.probe import ForwardPass
from ovdebug.text import listing
from ovdebug.traces.event import Run
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace


@dataclass(frozen=True, eq=False)
class PlainExample:
    """`expected` has the reference's partner of each output of each inference in turn, or None."""

    call: Call
    names: list[str]
    reference: Trace
    expected: list[np.ndarray | None]

    probe_kind: ClassVar[str] = IR
    same_input: ClassVar[str] = "On the same inputs"
    first_step: ClassVar[int] = 0

    @property
    def passes(self) -> list[ForwardPass]:
        return [ForwardPass(step, inputs) for step, inputs in enumerate(_feeds(self.call))]

    @property
    def outputs(self) -> list[np.ndarray]:
        return [np.empty(0) if one is None else one for one in self.expected]

    def inputs_at(self, step: int) -> dict[str, np.ndarray]:
        return _feeds(self.call)[step]

    def measure(self, lab: Lab, setup: Setup, doing: str, attempt: int = 0) -> tuple[list[np.ndarray], Run]:
        return run_plain(lab, doing, setup, self.call, self.names, attempt)

    def gap(self, outputs: Sequence[np.ndarray], against: Sequence[np.ndarray] | None = None) -> Gap:
        return Gap.of_outputs(outputs, self.expected if against is None else against)

    def expecting(self, outputs: list[np.ndarray]) -> "PlainExample":
        return replace(self, expected=[*outputs])

    def shortened(self, steps: int) -> "PlainExample":
        return self

    def against_itself(self, lab: Lab, model: str) -> "PlainExample":
        trace = _record(lab, ExportReference.at(model), self.call, self.names)
        return replace(self, reference=trace, expected=[*_outputs(trace, self.call, self.names)])


def run_plain(
    lab: Lab, doing: str, setup: Setup, call: Call, names: list[str], attempt: int = 0
) -> tuple[list[np.ndarray], Run]:
    trace = lab.run(doing, setup, Workload((call,)), attempt=attempt)
    return _outputs(trace, call, names), trace.run


def plain_example(lab: Lab, reference: Reference, call: Call, outputs: dict[str, np.ndarray]) -> PlainExample:
    """Pair the reference's outputs with these of the first inference. One that is no IR has only that inference."""
    call = call if reference.export else call.changed(later=None)
    trace = _record(lab, reference, call, [*outputs])
    for name, values in call.arguments["inputs"].items() if reference.trace else ():
        if (0, name) in trace and not np.array_equal(trace[0, name], values, equal_nan=values.dtype.kind == "f"):
            raise OvdebugError(f"{trace.folder} was recorded with another {name}. Give the same inputs.")
    free = [name for name, entry in trace.entries(0).items() if entry.kind == "output" and name not in outputs]
    partners = {name: name for name in outputs if (0, name) in trace}
    # Export keeps the order of the outputs where it loses their names.
    for name in (name for name in outputs if name not in partners):
        if alike := next((other for other in free if trace[0, other].shape == outputs[name].shape), None):
            partners[name] = free.pop(free.index(alike))
    steps = range(len(_feeds(call)))
    found = [trace[step, partners[name]] if name in partners else None for step in steps for name in outputs]
    expected = [one if one is not None and one.dtype.kind not in "US" else None for one in found]
    pairs = zip(expected, outputs.values(), strict=False)
    if not any(one is not None and one.size and one.shape == ours.shape for one, ours in pairs):
        shapes = listing([f"{name} {list(values.shape)}" for name, values in outputs.items()])
        raise OvdebugError(
            f"Nothing can be compared: {reference.description} has no output like {shapes}. "
            "Give the model that this one was exported from."
        )
    return PlainExample(call, list(outputs), trace, expected)


def _feeds(call: Call) -> list[dict[str, np.ndarray]]:
    return [call.arguments["inputs"], *call.arguments.get("later", ())]


def _outputs(trace: Trace, call: Call, names: list[str]) -> list[np.ndarray]:
    return [trace[step, name] for step in range(len(_feeds(call))) for name in names]


def _record(lab: Lab, reference: Reference, call: Call, names: list[str]) -> Trace:
    trace = reference.record(lab, Workload((call.changed(outputs=names),)), EVERY_LAYER)
    lab.stop_original()
    return trace
