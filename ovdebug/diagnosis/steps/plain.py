"""Any IR against its reference, on given inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from ovdebug.checks.coverage import MODEL, Coverage, Missed, NoOracle
from ovdebug.diagnosis.calls.problem import Problem
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model import read_back, repetition
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.examining import examine_model
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.diagnosis.steps.steps import Examined, Question, Sample, Steps
from ovdebug.errors import OvdebugError
from ovdebug.graph.ir import Graph
from ovdebug.kinds import room
from ovdebug.kinds.plain.example import PlainExample, plain_example
from ovdebug.kinds.plain.kind import Inference, PlainJudge
from ovdebug.text import listing

_RANDOM = ("RandomUniform", "Multinomial")


@dataclass(frozen=True)
class NanInput:
    names: tuple[str, ...]


@dataclass(frozen=True)
class OtherShape:
    name: str
    ours: tuple[int, ...]
    theirs: tuple[int, ...]


class PlainSteps(Steps[PlainJudge]):
    def start(self) -> list[Diagnosis]:
        [call], xml = self.subject.workload.calls, self.judge.export.xml
        room.require_for_models(self.lab, [xml], not (self.reference.export or self.reference.trace))
        room.require_for_layers(self.lab, xml, call.arguments["inputs"], 1 + len(call.arguments.get("later", ())))
        return []

    def examine(self, questions: Sequence[Question], problems: Mapping[int, Problem]) -> Iterator[Examined]:
        [request] = self.calls.judged
        assert isinstance(request, Inference)
        sample = Sample(self.subject, self.subject.setup.model, inputs=request.asked.arguments["inputs"])
        yield Examined(questions[0], self._examine(self.judge.baseline(request)), sample)

    def _examine(self, request: Inference) -> Diagnosis:
        lab, setup, graph, inputs = self.lab, request.setup, self.judge.graph, request.asked.arguments["inputs"]
        first = dict(zip(graph.outputs, request.outputs, strict=False))
        example = plain_example(lab, self.reference, request.asked, first)
        outputs, run = example.measure(lab, setup, "Running the model")
        check = ModelCheck(lab=lab, subject=setup, example=example, reference=self.reference, outputs=outputs, run=run)
        with_nan = tuple(name for name, values in inputs.items() if values.dtype.kind == "f" and np.isnan(values).any())
        if with_nan and not check.gap.finite:
            finding = Finding("input", NanInput(with_nan), origin="application", rank=Rank.INPUT)
            return replace(self.blank, findings=(finding,))
        check.notes += [f"The input {name} holds NaN, which does not reach the outputs." for name in with_nan]
        check.findings += repetition.ask(check)
        if drawing := _drawing(check, graph):
            raise OvdebugError(
                f"{listing(drawing)} draws other random numbers in each run, so no two runs can be compared. "
                "Give it a seed, or make its values an input."
            )
        _ask_of_outputs(check, example)
        if len(outputs) < len(request.outputs):
            check.coverage.append(Coverage.of(MODEL, Missed.ONE_INFERENCE))
        elif count := len(request.asked.arguments.get("later", ())):
            check.notes.append(f"The model keeps state, so {count + 1} inferences were compared. -n sets how many.")
        if check.is_self:
            check.coverage.append(Coverage.of("export", NoOracle.SELF_REFERENCE))
        result = examine_model(check, self.blank, self.reproduce)
        if not (graph.is_stateful and all(one.expected for one in result.findings)):
            return result
        check.coverage = []
        findings = (*read_back.ask(check), *result.findings)
        return replace(result, findings=findings, coverage=(*result.coverage, *check.coverage))


def _drawing(check: ModelCheck, graph: Graph) -> list[str]:
    """Return the random ops that keep runs from being compared. Some releases draw only once for each build."""
    nodes = [node for node in graph.nodes if node.type in _RANDOM]
    unseeded = [node for node in nodes if not any(node.op.get_attributes()[key] for key in ("global_seed", "op_seed"))]
    return [node.name for node in (nodes if check.findings else unseeded * (check.gap.worst > check.allowance))]


def _ask_of_outputs(check: ModelCheck, example: PlainExample) -> None:
    for name, ours, theirs in zip(cycle(example.names), check.outputs, example.expected, strict=False):
        has_inf = ours.dtype.kind == "f" and np.isinf(ours).any() and check.gap.finite
        if theirs is not None and ours.shape != theirs.shape:
            check.findings.append(Finding("unknown", OtherShape(name, ours.shape, theirs.shape), rank=Rank.SYMPTOM))
        elif has_inf and np.isinf(ours).all():
            check.coverage.append(Coverage.of(MODEL, Missed.NOT_FINITE, name=f"all of the output {name}"))
        elif has_inf:
            check.notes.append(f"The output {name} holds Inf, as the reference's does.")
    lone = [name for name, partner in zip(example.names, example.expected, strict=False) if partner is None]
    # The outputs that --fix adds are none of the model's own.
    if lone := [name for name in lone if not name.startswith("ovdebug.")]:
        check.coverage.append(Coverage.of(MODEL, Missed.UNPAIRED_OUTPUTS, names=lone))
