"""A worker's jobs: making calls as the user does, following a request through a pipeline, and running its original."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovdebug.errors import BuildFailed, OvdebugError, ignoring, native_reason, require_hf
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.pipelines import with_copied_caches
from ovdebug.experiments.reviving import Reviver
from ovdebug.experiments.worker import TRANSFORMERS, load
from ovdebug.graph.ir import Graph
from ovdebug.graph.originals import Originals
from ovdebug.graph.weight_check import WeightVerdict, compare_weights
from ovdebug.graph.weights import narrowest_weights
from ovdebug.kinds import timing
from ovdebug.kinds.staged.data import CallState, Expected, Flow, Outcome, largest
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.kinds.staged.registry import STAGED_KINDS
from ovdebug.models.checkpoint import Checkpoint
from ovdebug.models.exports import part_name
from ovdebug.runners.devices import in_use, property_text
from ovdebug.runners.npu_parts import placed
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.ends import Ends, Pass, episodes, numbered, of_model
from ovdebug.runners.pipelines.session import TappedSession
from ovdebug.runners.pipelines.settings import pipeline_settings
from ovdebug.runners.pytorch.language import first_line
from ovdebug.traces.event import Run
from ovdebug.traces.recorder import record

# These make the setup, and are not called again.
_BUILDING = ("reshape", "compile")
_NO_PIPELINE = "Capture a script that runs it with optimum-intel, or give one of its IRs with --input"


@dataclass(frozen=True, eq=False)
class Recorded:
    """One episode of one model: its number, and the verdicts on the model's weights."""

    episode: int
    weights: list[WeightVerdict]


def make_calls(bench: Bench, setup: Setup, calls: list[Call], attempt: int = 0) -> tuple[list[Outcome], Run]:
    """Return each result, and the settings with which the pipeline's coarsest model runs."""
    bench.release()
    kind, revive = STAGED_KINDS[setup.kind], Reviver(bench.kept)
    export = bench.export(setup.model)
    graph = max((Graph.read(xml) for xml in export.irs), key=lambda one: (one.is_stateful, len(one.nodes)))
    with ExitStack() as stack:
        properties = revive(with_copied_caches(setup.properties, bench, stack))
        run = Run(setup.kind, 0, setup.model, setup.device, weights=narrowest_weights(graph), emulate=setup.emulate)
        plugins = placed(setup.kind, export, graph.is_stateful, setup.device, properties)[1]
        run.backend = building.asked_backend(setup.kind, setup.device, properties) if graph.is_stateful else None
        with _building(setup):
            run.properties = in_use(pipeline_settings(graph, setup.device, plugins, run.backend), graph)
            run.properties |= {
                key: property_text(x) for key, x in properties.items() if key.isupper() and key not in plugins
            }
            if setup.emulate:
                session = TappedSession(export, setup.device, (), (), setup.emulate, False)
                pipeline = session.build(lambda x, y: kind.construct(x, setup.device, dict(y)), setup.kind, properties)
                session.begin()
                stack.enter_context(session.attached())
            else:
                pipeline = kind.construct(export.loadable, setup.device, properties)
        return list(_make(bench, kind, pipeline, calls, revive)), run


def time_calls(bench: Bench, setup: Setup, calls: list[Call], attempt: int) -> list[float]:
    bench.release()
    kind, revive = STAGED_KINDS[setup.kind], Reviver(bench.kept)
    with _building(setup):
        pipeline = kind.construct(
            bench.export(setup.model).loadable, setup.device, revive(setup.changed(CACHE_DIR=None).properties)
        )
    return timing.seconds(lambda: list(_make(bench, kind, pipeline, calls, revive)))


def follow(bench: Bench, setup: Setup, request: Call, given: list[Pass], attempt: int = 0) -> Flow:
    """Make a request alone, on the CPU. The values in `given` take the place of the pipeline's own."""
    return _follow_each(bench, setup, [request], given)[0]


def follow_briefly(bench: Bench, setup: Setup, requests: list[Call]) -> list[Flow]:
    """Make each request alone, in one pipeline, and keep only what its models were fed."""
    return [*map(_without_outputs, _follow_each(bench, setup, requests, []))]


def run_original_briefly(bench: Bench, name: str, setup: Setup, requests: list[Call]) -> list[Flow]:
    """The same for the original."""
    bench.release()
    kind, export = STAGED_KINDS[setup.kind], bench.export(setup.model)
    with _in_torch(name):
        return [_without_outputs(kind.original(name, export, setup, one)[0].flow) for one in requests]


def _without_outputs(flow: Flow) -> Flow:
    return replace(flow, passes=[replace(one, outputs={}) for one in flow.passes])


def _follow_each(bench: Bench, setup: Setup, requests: list[Call], given: list[Pass]) -> list[Flow]:
    bench.release()
    kind, revive = STAGED_KINDS[setup.kind], Reviver(bench.kept)
    ends = Ends(export := bench.export(setup.model))
    with ExitStack() as stack:
        with _building(setup):
            tapped = ends.pipeline(
                setup.kind, revive(setup.properties), lambda x, y: kind.construct_tapped(x, export, dict(y))
            )
            pipeline = stack.enter_context(tapped)
        ends.given = numbered(given)
        groups, done = [list[Flow]() for _ in requests], 0
        with ends.listening():
            for flows, request in zip(groups, requests, strict=True):
                for outcome in _make(bench, kind, pipeline, kind.alone(request), revive, ends):
                    flows.append(Flow(ends.passes[done:], outcome))
                    done = len(ends.passes)
        del pipeline
    return [*map(kind.gathered, groups)]


def run_original(
    bench: Bench,
    name: str,
    pipeline: str,
    model: str,
    properties: dict[str, Any],
    request: Call,
    chosen: dict[str, int],
    folder: str,
) -> tuple[Expected, dict[str, Recorded]]:
    """Record each model's `chosen` episode, or else its largest, in a folder of its own within `folder`."""
    bench.release()
    export, recorded = bench.export(model), {}
    graphs = {part_name(xml): Graph.read(xml) for xml in export.irs}
    shutil.rmtree(folder, ignore_errors=True)
    with _in_torch(name):
        expected, parts = STAGED_KINDS[pipeline].original(
            name, export, Setup(pipeline, model, "CPU", properties), request
        )
        own = [one for one in expected.flow.passes if one.model in graphs]
        passes = [_named(one, graphs[one.model]) for one in own]
        for label, part in parts.items():
            if label not in graphs or not (found := episodes(of_model(passes, label), graphs[label].is_stateful)):
                continue
            graph, number = graphs[label], chosen.get(label, largest(found))
            with record(Path(folder, label)) as hook:
                part.record(graph, found[number], hook, Run("transformers", model=name))
            originals = Originals(Checkpoint(name, part.weights(graph)))
            recorded[label] = Recorded(number, compare_weights(graph, originals, bool))
    return replace(expected, flow=replace(expected.flow, passes=passes)), recorded


def _make(
    bench: Bench, kind: StagedKind, pipeline: Any, calls: Sequence[Call], revive: Reviver, ends: Ends | None = None
) -> Iterator[Outcome]:
    state, number = CallState() if ends is None else CallState(ends.only), 0
    for call in calls:
        arguments = revive(call.arguments)
        try:
            with ignoring(DeprecationWarning):  # GenAI's, of start_chat.
                if not call.gives_result:
                    if call.method not in _BUILDING:
                        # With paged attention, only the tokenizer takes a template.
                        owner = pipeline.get_tokenizer() if call.method == "set_chat_template" else pipeline
                        getattr(owner, call.method)(*arguments.values())
                    continue
                bench.reached(number, 0)
                outcome = kind.invoke(pipeline, call.method, arguments, state)
        except (RuntimeError, ValueError, TypeError) as error:
            if not call.gives_result:
                raise OvdebugError(
                    f"GenAI refuses {call.method}: {native_reason(error)}. Check its arguments."
                ) from error
            outcome = Outcome(error=native_reason(error)[:300])
        number += 1
        yield outcome


@contextmanager
def _building(setup: Setup) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        what, advice = f"GenAI cannot load {setup.model} as a {setup.kind} on {setup.device}", [_NO_PIPELINE]
        raise BuildFailed(what, error, *advice * ("model type" in str(error))) from error


@contextmanager
def _in_torch(name: str) -> Iterator[None]:
    require_hf(f"Running {name}", "torch", "transformers")
    load(*TRANSFORMERS)
    import torch

    try:
        with torch.no_grad():
            yield
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError, KeyError) as error:
        raise OvdebugError(
            f"{name} does not run on this input: {first_line(error)}. Give the model that was exported."
        ) from error


def _named(one: Pass, graph: Graph) -> Pass:
    """Keep the values that the IR has. An original leaves the name empty for the IR's first input or output."""
    inputs, outputs = (
        {name: values for key, values in given.items() if (name := key or next(iter(known))) in known}
        for given, known in ((one.inputs, graph.inputs), (one.outputs, graph.outputs))
    )
    return Pass(one.model, inputs, outputs)
