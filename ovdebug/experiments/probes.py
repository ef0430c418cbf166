"""The probe, as a worker builds and keeps it."""

from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.experiments.reviving import Reviver
from ovdebug.graph.ir import Graph
from ovdebug.runners.probe import Probe


def open_probe(bench: Bench, setup: Setup) -> Probe:
    def build() -> Probe:
        graph, properties = Graph.read(bench.export(setup.model).xml), Reviver(bench.kept)(setup.properties)
        return Probe(graph, setup.device, properties, setup.emulate, setup.kind == STEPPER, setup.cuts)

    return bench.hold(("probe", setup), build)
