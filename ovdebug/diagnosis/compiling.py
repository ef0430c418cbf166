"""A model does not compile for the NPU: because of which setting, or of which op? Its compiler needs no hardware."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import openvino as ov

from ovdebug.checks.coverage import CALL, Coverage, Missed
from ovdebug.diagnosis.findings import Finding, Op, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.diagnosis.search import SearchTask, search
from ovdebug.errors import BuildFailed, gist, native_reason
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph, core
from ovdebug.graph.language import SHORTEST_COPY, fixed_copy
from ovdebug.graph.layers import computes
from ovdebug.kinds import npu as features
from ovdebug.kinds.judge import Attempt, CallJudge
from ovdebug.kinds.symptoms import NotCompiled, Sign, Symptom
from ovdebug.models.exports import part_name
from ovdebug.runners import npu
from ovdebug.runners.devices import is_npu
from ovdebug.runners.npu_parts import is_in_llm_mode, placed
from ovdebug.runners.pipelines.building import TEXT_KINDS

_NO_HARDWARE = "No available devices"
_COMPILER = ("NPU_PLATFORM", "NPU_COMPILER_TYPE")
Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class OpenShapes:
    """The IR compiles once its inputs have these `shapes`."""

    shapes: Shapes


@dataclass(frozen=True)
class QuotedOp:
    """The op is the one in OpenVINO's message."""


@dataclass(frozen=True)
class FirstOp:
    """So many ops compile, and with the next they do not. The compiler has `said` why."""

    before: int
    said: str


def explain(lab: Lab, judge: CallJudge, setup: Setup, workload: Workload, error: BuildFailed) -> Finding | Coverage:
    """Return a gap where it compiles and only the hardware is missing. What the CPU cannot load either is raised."""
    platform = str(npu.flattened(setup.properties).get("NPU_PLATFORM", ""))
    if _NO_HARDWARE in error.reason:
        what = "The model" if len(judge.export.irs) == 1 else "The pipeline's first model"
        return Coverage.of(CALL, Missed.NO_HARDWARE, what=what, platform=platform)

    def symptom_in(attempt: Attempt, doing: str, repeat: int) -> Symptom | None:
        try:
            judge.make(doing, attempt.setup, workload, repeat)
        except BuildFailed as other:
            is_same = gist(other.reason) == gist(error.reason)
            return (
                None if _NO_HARDWARE in other.reason else symptom if is_same else Symptom(Sign.UNJUDGED, other.reason)
            )
        return None

    symptom = Symptom(Sign.WRONG, NotCompiled(error.reason, platform))
    attempt, tried = Attempt.of_a_build(setup), [*features.given_features(setup, with_sizes=True)]
    if "platform" in error.reason or symptom_in(features.on_the_cpu(attempt), "Trying it on the CPU", 0):
        raise error
    # A setting can get around an op, but the op is the cause. So the defaults are tried last.
    finding = search(SearchTask(attempt, symptom, tried, symptom_in), int)
    if finding.confirmed:
        finding = replace(finding, origin="application")
    elif located := _in_the_graph(lab, judge, setup, workload, finding):
        finding = located
    elif setup.kind in TEXT_KINDS or is_in_llm_mode(setup.kind, setup.properties):
        tried += features.llm_features(setup, judge.export.text_config, None)
        finding = search(SearchTask(attempt, symptom, tried, symptom_in), int)
    if not finding.op:
        finding = _with_the_op_named_in(error.reason, judge.export.irs, finding)
    return replace(finding, cause="compile", rank=Rank.BLOCKING)


def _with_the_op_named_in(reason: str, irs: Sequence[Path], finding: Finding) -> Finding:
    """Where the plugin's own rewriting fails, it may quote an op of the model."""
    if named := re.search(r"While validating node '\S+ (\S+) ", reason):
        for node in (node for xml in irs for node in Graph.read(xml).nodes if node.name == named[1]):
            return replace(finding.adding(QuotedOp()), op=(Op(node.name, node.type),), layer=node.module or None)
    return finding


def _in_the_graph(lab: Lab, judge: CallJudge, setup: Setup, workload: Workload, finding: Finding) -> Finding | None:
    given, export = npu.flattened(setup.properties), judge.export
    if given.get("NPUW_DEVICES", "NPU") != "NPU" or "ompil" not in finding.facts.symptom.seen.error:
        return None
    inputs = workload.calls[0].arguments["inputs"] if setup.kind == IR else {}
    shapes = {name: [*values.shape] for name, values in inputs.items()}
    for xml in export.irs:
        graph = Graph.read(xml)
        if not is_npu(placed(setup.kind, export, graph.is_stateful, setup.device, given)[0]):
            continue
        alone = Setup(
            IR, str(xml), "NPU", {key: given[key] for key in _COMPILER if key in given}, release=setup.release
        )
        found = lab.compute(f"Compiling {part_name(xml)} op by op", find_op, alone, shapes)
        if isinstance(found, tuple):
            facts, op, module = found
            proof = test(bool, True, (f"leaving {op.name} out", False), ("leaving out only the ops after it", True))
            model = part_name(xml) if len(export.irs) > 1 else None
            return replace(finding.adding(facts), proof=proof, op=(op,), layer=module, model=model, origin="plugin")
        if found and shapes and graph.model.is_dynamic() and not graph.is_stateful:
            proof = test(bool, True, ("giving it fixed shapes", False), (AGAIN, finding.facts.repeats))
            return replace(finding.adding(OpenShapes(shapes)), proof=proof, origin="application")
    return None


def find_op(bench: Bench, setup: Setup, shapes: Shapes) -> tuple[FirstOp, Op, str | None] | bool:
    """Compile ever more of a copy with fixed shapes. Return the op at which that fails, or whether all was compiled."""
    bench.release()
    try:
        graph = Graph(fixed_copy(Graph.read(Path(setup.model)), shapes, SHORTEST_COPY))
    except RuntimeError:
        return False  # The sizes of its inputs are not known.
    nodes, said = [node for node in graph.nodes if computes(node)], dict[int, str]()

    def fails(count: int) -> bool:
        inside = {*nodes[:count]}
        ends = [x for node in nodes[:count] for x in node.outputs if {*x.readers} - inside]
        ends = ends or nodes[count - 1].outputs
        try:
            model = ov.Model([port.output for port in ends], graph.model.get_parameters())
            core().compile_model(model, "NPU", setup.properties)
        except RuntimeError as error:
            said[count] = native_reason(error)
        return count in said

    # Blocks repeat, so the op is in the first as a rule, and a large model need not be compiled whole.
    good, tried = 0, 1
    while not fails(tried):
        if tried == len(nodes):
            return True
        good, tried = tried, min(2 * tried, len(nodes))
    first = good + 1 + bisect_left(range(good + 1, tried), True, key=fails)
    node = nodes[first - 1]
    return first > 1 and (FirstOp(first - 1, said[first]), Op(node.name, node.type), node.module or None)
