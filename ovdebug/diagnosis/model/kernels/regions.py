"""Where in a large model a device goes wrong, by a few cuts, each of which is checked for what it changes."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Literal

from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import rms
from ovdebug.diagnosis.proof import Proof, test
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Node, Port, block
from ovdebug.graph.layers import Point
from ovdebug.kinds.example import Example
from ovdebug.kinds.gap import Gap
from ovdebug.runners.probe import float_points, key
from ovdebug.text import listing


@dataclass(frozen=True)
class CutEffect:
    """What `count` cuts did to the fault. `names` are those that cure it, or with the CPU's values leave the `gap`."""

    fault: Literal["gone", "changed", "behind all", "found"]
    count: int
    gap: Gap
    names: tuple[str, ...] = ()
    by_modules: bool = False


@dataclass(frozen=True)
class Region:
    """The `ops` that hold the fault, whose values leave at `ends`. `alike` are the blocks that were seen to be wrong.

    Where cuts left the fault as it was, `probed` is their measurement and `proof` the test of the region.
    """

    ops: list[Node]
    ends: list[Port]
    effect: CutEffect | None = None
    probed: ProbedLayers | None = None
    proof: Proof | None = None
    alike: tuple[str, ...] = ()


@dataclass(eq=False)
class Cutter:
    """`probe` is the subject without cuts, which is `untouched` away from the `example`, and right within `healthy`."""

    lab: Lab
    parts: Parts
    probe: Setup
    example: Example
    untouched: Gap
    healthy: float

    def __post_init__(self) -> None:
        points = float_points(self.parts.graph) if self.parts.graph.has_modules else []
        self._points = {key(point): point for point in points if point.port in self.parts.values}
        self._blocks = {name: where for name, point in self._points.items() if (where := _block_of(point))}
        ends = dict.fromkeys(node.inputs[0] for node in self.parts.graph.outputs.values())
        self._outputs = [port for port in ends if port.node in self.parts.labels]

    def by_blocks(self) -> Region:
        """Cut behind each block. A model without blocks, or one that those cuts spoil, is one region."""
        cuts = list(self._blocks)
        if len(cuts) < 2:
            return self._between([], None)
        probed = self._look(cuts)
        if probed.gap.worst <= self.healthy:
            return self._around_the_curing_cut(cuts, probed.gap)
        if is_made_by_cuts(probed.gap, self.untouched, self.healthy):
            return replace(self._between([], None), effect=CutEffect("changed", len(cuts), probed.gap))
        return self._first_wrong(probed, cuts, by_modules=False)

    def by_modules(self, region: Region) -> Region | None:
        """Cut a region's modules too. This is for a fault that its ops do not show alone, as in paged attention."""
        inside = {*region.ops}
        cuts = [name for name, one in self._points.items() if name in self._blocks or one.port.node in inside]
        # A plugin knows the rotary table by its ops, and keeps it in f32 only then.
        cuts = [name for name in cuts if self._points[name].port.node.type not in ("Sin", "Cos")]
        if not cuts:
            return None
        probed = self._look(cuts)
        if probed.gap.worst <= self.healthy or is_made_by_cuts(probed.gap, self.untouched, self.healthy):
            return None
        found = self._first_wrong(probed, cuts, by_modules=True)
        return found if probed.suspects or probed.survey.non_finite else None

    def _look(self, cuts: list[str]) -> ProbedLayers:
        probe = replace(self.probe, cuts=tuple(cuts))
        return ProbedLayers(self.lab, probe, self.example, origin="plugin", weights=[], notes=[], coverage=[])

    def _around_the_curing_cut(self, cuts: list[str], gap: Gap) -> Region:
        """The fewest cuts from the start that cure it end in one that is needed, however many more are."""
        place = bisect_left(range(1, len(cuts)), True, key=lambda n: self._look(cuts[:n]).gap.worst <= self.healthy)
        after = cuts[place + 1] if place + 1 < len(cuts) else None
        effect = CutEffect("gone", len(cuts), gap, (self._blocks[cuts[place]],))
        return replace(self._between(cuts[:place], after), effect=effect)

    def _first_wrong(self, probed: ProbedLayers, cuts: list[str], by_modules: bool) -> Region:
        survey = probed.survey
        wrong = [survey.non_finite.name] if survey.non_finite else [one.reading.key for one in probed.suspects]
        wrong = list(dict.fromkeys(wrong))
        if not wrong and self.example.gap(survey.own_outputs or survey.outputs).worst > self.healthy:
            effect = CutEffect("behind all", len(cuts), probed.gap, by_modules=by_modules)
            return replace(self._between(cuts, None), effect=effect, probed=probed)
        wrong = wrong or [max(survey.readings, key=lambda one: rms(one.own)).key]
        earlier = cuts[: cuts.index(wrong[0])]
        after, control = probed.gap_assigning(wrong), probed.gap_assigning(earlier)
        names = tuple(self._blocks.get(name, name) for name in wrong)
        change = f"using the CPU's values after {listing(names, 3)}", after
        proof = test(lambda gap: gap.worst, probed.gap, change, ("using them earlier instead", control), self.healthy)
        effect, alike = CutEffect("found", len(cuts), after, names, by_modules), tuple(map(block, names))
        return replace(self._between(earlier, wrong[0]), effect=effect, probed=probed, proof=proof, alike=alike)

    def _between(self, earlier: list[str], last: str | None) -> Region:
        ends = self._outputs if last is None else [self._points[last].port]
        stop = {self._points[name].port for name in earlier}
        ends = [port for port in ends if port not in stop] or ends
        return Region(self.parts.behind(ends, stop), ends)


def is_made_by_cuts(cut: Gap, untouched: Gap, healthy: float) -> bool:
    """Whether a model with cuts has a NaN or an error that the untouched one lacks.

    Outputs that are off by as much as they are large are garbage, of which no two runs give the same.
    """
    if untouched.worst >= 1:
        return untouched.finite and not cut.finite
    return cut.worst > 2 * untouched.worst + healthy


def _block_of(point: Point) -> str | None:
    return next((layer.name for layer in point.layers if layer.name == block(layer.name)), None)
