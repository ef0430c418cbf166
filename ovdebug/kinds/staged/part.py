"""One of a pipeline's IRs on recorded inputs, as the checks of a model take it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ovdebug import kept
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, STEPPER, Setup
from ovdebug.experiments.identity import key_of
from ovdebug.experiments.keeping import record_once
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.probes import open_probe
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import fed_length
from ovdebug.graph.layers import Point
from ovdebug.graph.weights import narrowest_weights
from ovdebug.kinds.gap import Gap
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.pipelines.ends import Pass
from ovdebug.runners.probe import Expected, ForwardPass
from ovdebug.traces.event import Event, Run
from ovdebug.traces.recorder import record
from ovdebug.traces.trace import Trace


@dataclass(frozen=True, eq=False)
class Episode:
    """One pass, or a decoder's passes over one sequence. `expected` has each step's logits, or its outputs."""

    passes: list[ForwardPass]
    expected: list[np.ndarray | None]
    stepwise: bool

    @classmethod
    def of(cls, graph: Graph, passes: Sequence[Pass]) -> "Episode":
        beams = {"beam_idx": np.zeros(1, np.int32)} if graph.is_stateful else {}
        if not (graph.is_stateful and "logits" in graph.outputs):
            whole = [ForwardPass(step, one.inputs | beams) for step, one in enumerate(passes)]
            return cls(whole, [one.outputs.get(name) for one in passes for name in graph.outputs], False)
        fed, position = [], 0
        for step, one in enumerate(passes):
            count = fed_length(one.inputs)
            fed.append(ForwardPass(step, one.inputs | beams, count, 0, count, position, whole=True))
            position += count
        return cls(fed, [one.outputs["logits"][0, -1] for one in passes], True)

    @property
    def probe_kind(self) -> str:
        return STEPPER if self.stepwise else IR

    def gap(self, outputs: Sequence[np.ndarray], against: Sequence[np.ndarray | None] | None = None) -> Gap:
        expected = self.expected if against is None else against
        return (
            Gap.of_logits(outputs, [x for x in expected if x is not None])
            if self.stepwise
            else Gap.of_outputs(outputs, expected)
        )


@dataclass(frozen=True, eq=False)
class PartExample(Episode):
    reference: Trace
    same_input = "On the reference's inputs"
    first_step = 0

    @classmethod
    def recorded(cls, lab: Lab, episode: Episode, model: str) -> "PartExample":
        """Return an episode with an IR on the CPU at full precision as its reference."""
        arguments = Setup(episode.probe_kind, model, "CPU", FULL_PRECISION), episode.passes
        label = kept.Label(key_of([model], lab.trusted, arguments), model, "one model of a pipeline")
        doing = "Recording its layers on the CPU at full precision"
        outputs, folder = record_once(lab, label, doing, record_layers, *arguments)
        return cls(episode.passes, [*outputs], episode.stepwise, Trace(folder))

    @property
    def outputs(self) -> list[np.ndarray]:
        return [np.empty(0) if one is None else one for one in self.expected]

    def inputs_at(self, step: int) -> dict[str, np.ndarray]:
        return self.passes[step].inputs

    def measure(self, lab: Lab, setup: Setup, doing: str, attempt: int = 0) -> tuple[list[np.ndarray], Run]:
        [outputs], run = lab.compute(doing, run_untouched, setup, [self.passes], attempt)
        return outputs, run

    def expecting(self, outputs: list[np.ndarray]) -> "PartExample":
        return replace(self, expected=[*outputs])

    def shortened(self, steps: int) -> "PartExample":
        return replace(self, passes=self.passes[:steps], expected=self.expected[:steps]) if self.stepwise else self

    def against_itself(self, lab: Lab, model: str) -> "PartExample":
        return self.recorded(lab, self, model)


def run_untouched(
    bench: Bench, setup: Setup, episodes: list[list[ForwardPass]], attempt: int = 0
) -> tuple[list[list[np.ndarray]], Run]:
    probe = open_probe(bench, replace(setup, cuts=()), as_genai=True)
    run = Run("infer", 0, setup.model, setup.device, weights=narrowest_weights(probe.graph), emulate=setup.emulate)
    run.properties = probe.properties
    return [probe.run(passes) for passes in episodes], run


def record_layers(bench: Bench, setup: Setup, passes: list[ForwardPass], folder: str) -> list[np.ndarray]:
    probe = open_probe(bench, setup)
    run = Run(
        "infer", 0, setup.model, setup.device, weights=narrowest_weights(probe.graph), properties=probe.properties
    )
    shutil.rmtree(folder, ignore_errors=True)
    with record(Path(folder)) as hook:

        def keep(one: ForwardPass, _: Expected, point: Point, values: np.ndarray) -> None:
            for layer in point.layers:
                hook(Event("layer", layer.name, one.step, values, run))

        return probe.run(passes, observe=keep)
