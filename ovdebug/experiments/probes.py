"""The probe, as a worker builds and keeps it."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.experiments.reviving import Reviver
from ovdebug.graph.ir import Graph
from ovdebug.runners.devices import is_npu
from ovdebug.runners.probe import ForwardPass, Probe

# Reading the weights takes a pass about as long as this many tokens do.
_FIXED_COST = 4


def open_probe(bench: Bench, setup: Setup, as_genai: bool = False) -> Probe:
    def build() -> Probe:
        graph, properties = Graph.read(bench.export(setup.model).xml), Reviver(bench.kept)(setup.properties)
        return Probe(graph, setup.device, properties, setup.emulate, setup.kind == STEPPER, setup.cuts, as_genai)

    return bench.hold(("probe", setup, as_genai and is_npu(setup.device)), build)


def advancing(bench: Bench, passes: Sequence[ForwardPass], done: int = 0, replays: int = 1) -> Callable[[int], None]:
    """Return what reports each pass of a replay, in a job that has `done` so many of its replays."""
    costs = [*accumulate(one.count + _FIXED_COST for one in passes)]

    def after(number: int) -> None:
        bench.advance((done + costs[number] / costs[-1]) / replays)

    return after
