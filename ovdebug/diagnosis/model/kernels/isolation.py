"""The smallest set of ops that is wrong on a device when it runs alone, on the values of the CPU in f32.

Taking ops out of their model can make a fault of its own: a plugin keeps some values in f32 only where it knows the
ops around them. So a smaller set counts only if it has the fault that the larger one has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ovdebug.checks.precision import F16_MAX, PRECISION, noise, output_limit
from ovdebug.diagnosis.model.kernels.jobs import Values, read, run_part
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import IR, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.graph.extraction import Part, Parts
from ovdebug.graph.ir import Node, Port
from ovdebug.kinds.gap import Gap
from ovdebug.runners.devices import FULL_PRECISION, is_npu
from ovdebug.runners.kernels import Kernel
from ovdebug.runners.probe import ForwardPass
from ovdebug.tensors.emulation import EMULATED, round_through


@dataclass(frozen=True, eq=False)
class PartOutcome:
    """What a part gave on the device, and on the CPU in f32 from the same inputs."""

    part: Part
    actual: Values
    expected: Values
    gap: Gap
    kernels: list[Kernel]


class Isolation:
    """Runs sets of the `ops` of one region, whose values leave it at `ends`. `device` computes in `precision`."""

    def __init__(
        self,
        lab: Lab,
        parts: Parts,
        device: Setup,
        precision: str,
        passes: Sequence[ForwardPass],
        ops: list[Node],
        ends: list[Port],
    ) -> None:
        self.lab = lab
        self.parts = parts
        self.device = device
        self.precision = precision
        self.ops = ops
        self.ends = ends
        self.calls = len(passes)
        self.limit = output_limit(noise([precision]))
        self._cpu = Setup(IR, device.model, "CPU", FULL_PRECISION)
        self._fed = Values(lab.scratch, (one.inputs for one in passes))
        entering = [port for port in parts.inputs(parts.of(ops, ends)) if port.node in parts.labels]
        everything = parts.of(parts.labels, dict.fromkeys([*entering, *_used(ops), *ends]))
        self._truth = self._run(self._cpu, everything, [self._fed.folder])[0]
        # A device holds a value only as precisely as it computes, so both sides of a test start from that.
        self._held = Values(lab.scratch, (self._rounded(call, everything.ends) for call in range(self.calls)))
        self.sources = [self._held.folder, self._fed.folder]
        self._shows: dict[tuple[Node, ...], bool] = {}

    def part(self, ops: Sequence[Node]) -> Part:
        """Return these ops with the ends that the rest of the region needs of them."""
        inside = {*ops}
        others = [node for node in self.ops if node not in inside]
        wanted = self.parts.inputs(self.parts.of(others, _used(others)))
        leaving = [port for port in wanted if any(reader not in inside for reader in port.readers)]
        return self.parts.of(ops, dict.fromkeys(port for port in (*self.ends, *leaving) if port.node in inside))

    def alone(self, part: Part, device: Setup | None = None) -> PartOutcome | None:
        """Return None where the part cannot be run, or takes a value that the device's type cannot hold."""
        if not part.ends or any(self.overflows(port) for port in self._entering(part)):
            return None
        try:
            actual, kernels = self._run(device or self.device, part, self.sources)
            expected = self._on_cpu(part, self.sources)
        except OvdebugError:
            return None
        gap = Gap.of_outputs(*(self.read([side.folder], part.ends) for side in (actual, expected)))
        return PartOutcome(part, actual, expected, gap, kernels)

    def is_wrong(self, outcome: PartOutcome | None) -> bool:
        return outcome is not None and outcome.gap.worst > self.limit

    def smallest(self, whole: PartOutcome) -> list[Node]:
        """Take ever smaller runs of ops out of a wrong part, the last ones first, while its fault stays."""
        ops, self._shows = [self.parts.nodes[label] for label in whole.part.ops], {}
        size = len(ops)
        while len(before := ops) > 1:
            size = math.ceil(min(size, len(ops)) / 2)
            for stop in range(len(before), 0, -size):
                gone = {*before[max(stop - size, 0) : stop]}
                if self._has_the_fault(fewer := self._live([node for node in ops if node not in gone]), whole):
                    ops = fewer
            if size == 1 and ops == before:
                break
        return ops

    def varies(self, outcome: PartOutcome) -> Gap | None:
        """Return how far a second build's values are from the first's, if that is more than rounding."""
        if (again := self.alone(outcome.part)) is None:
            return None
        first, second = (self.read([one.actual.folder], outcome.part.ends) for one in (outcome, again))
        gap = Gap.of_outputs(*([_tamed(values) for values in side] for side in (second, first)))
        return gap if gap.worst > self.limit else None

    def in_f32(self, part: Part) -> PartOutcome | None:
        """Run it on the device in f32, if that is another precision than its own."""
        if self.precision == "f32" or is_npu(self.device.device):
            return None
        return self.alone(part, self.device.changed(**{PRECISION: "f32"}))

    def edited(self, model: str) -> Setup:
        return replace(self.device, model=model)

    def peak(self, port: Port) -> float:
        """Return a value's largest magnitude on the CPU. A mask's infinities do not count."""
        return self._peaks.get(self.parts.values[port], 0.0)

    def overflows(self, port: Port) -> bool:
        return self.precision == "f16" and self.peak(port) > F16_MAX

    def read(self, folders: Sequence[str], labels: Sequence[str]) -> list[np.ndarray]:
        return [values for call in range(self.calls) for values in read(folders, call, labels)]

    @cached_property
    def _peaks(self) -> dict[str, float]:
        ports = [*self.parts.inputs(self.parts.of(self.ops, self.ends)), *_used(self.ops)]
        labels = [self.parts.values[port] for port in ports if port.is_float]
        return {
            label: max(
                float(np.abs(values[np.isfinite(values)]).max(initial=0))
                for values in self.read([self._truth.folder, self._fed.folder], [label])
            )
            for label in labels
        }

    def _entering(self, part: Part) -> list[Port]:
        return [port for port in self.parts.inputs(part) if port.node in self.parts.labels]

    def _live(self, ops: list[Node]) -> list[Node]:
        ends = [self.parts.ports[label] for label in self.part(ops).ends]
        return self.parts.behind(ends, {port for port in self.parts.values if port.node not in {*ops}}) if ops else []

    def _has_the_fault(self, ops: list[Node], whole: PartOutcome) -> bool:
        if (key := tuple(ops)) not in self._shows:
            outcome = self.alone(self.part(ops)) if ops else None
            self._shows[key] = outcome is not None and self.is_wrong(outcome) and self._is_the_same(outcome, whole)
        return self._shows[key]

    def _is_the_same(self, outcome: PartOutcome, whole: PartOutcome) -> bool:
        """Give the part's wrong values to the CPU, which must then go wrong as the device does in the whole."""
        part, ends = outcome.part, whole.part.ends
        rest = Part(
            tuple(label for label in whole.part.ops if label not in part.ops),
            tuple(label for label in ends if label not in part.ends),
        )
        sources = [outcome.actual.folder, *self.sources]
        try:
            carried = self._on_cpu(rest, sources) if rest.ends else outcome.actual
        except OvdebugError:
            return False
        ours, theirs, right = (
            self.read(folders, ends)
            for folders in ([carried.folder, *sources], [whole.actual.folder], [whole.expected.folder])
        )
        if Gap.of_outputs(ours, right).worst <= self.limit:
            return False
        if _explains(ours, theirs, right):
            return True
        # Memory that nobody wrote holds something else in every build. It is enough that rounding cannot be the cause.
        if any(self.overflows(port) for label in part.ops for port in self.parts.nodes[label].outputs):
            return False
        wide = self.precision == "f32" or self.is_wrong(self.in_f32(part))
        return wide or not outcome.gap.finite or self.varies(outcome) is not None

    def _on_cpu(self, part: Part, sources: list[str]) -> Values:
        """Every value is an output there, so that the CPU's own fusions have no part in it."""
        ends = [self.parts.ports[label] for label in part.ends]
        inner = _used(self.parts.behind(ends, {*self.parts.inputs(part)}))
        unfused = replace(part, ends=tuple(dict.fromkeys([*part.ends, *map(self.parts.values.__getitem__, inner)])))
        return self._run(self._cpu, unfused, sources)[0]

    def _run(self, setup: Setup, part: Part, sources: list[str]) -> tuple[Values, list[Kernel]]:
        values, doing = Values(self.lab.scratch), f"Running fewer and fewer ops alone on {self.device.device}"
        return values, self.lab.compute(doing, run_part, setup, part, sources, self.calls, values.folder)

    def _rounded(self, call: int, labels: Sequence[str]) -> dict[str, np.ndarray]:
        pairs = zip(labels, read([self._truth.folder], call, labels), strict=True)
        is_narrow = self.precision in EMULATED
        return {
            label: round_through(x, self.precision) if is_narrow and x.dtype.kind == "f" else x for label, x in pairs
        }


def _used(ops: Sequence[Node]) -> list[Port]:
    return [port for node in ops for port in node.outputs if any(n == port.number for _, n in node.consumers)]


def _tamed(values: np.ndarray) -> np.ndarray:
    """Return values in which one NaN or Inf equals another."""
    return np.nan_to_num(values, nan=F16_MAX, posinf=F16_MAX, neginf=F16_MAX) if values.dtype.kind == "f" else values


def _explains(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> bool:
    """Whether `ours` leaves no more than half of the error of `theirs`, and so a quarter of its energy."""
    if any(a.shape != b.shape or a.shape != c.shape for a, b, c in zip(ours, theirs, right, strict=True)):
        return False
    a, b, c = (np.concatenate([_tamed(x).astype(np.float64).ravel() for x in side]) for side in (ours, theirs, right))
    return bool(np.linalg.norm(a - b) <= np.linalg.norm(b - c) / 2)
