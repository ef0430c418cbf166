"""The one call of a plain IR, and its judge."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ovdebug.cases.folder import Entry
from ovdebug.cases.samples import paired, sample_of
from ovdebug.checks.coverage import MODEL, Coverage
from ovdebug.checks.precision import AGREEMENT, noise, output_limit
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import fed_length, one_more
from ovdebug.kinds import timing
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.judge import Attempt, Feature, of_cache_dir
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.limits import allowance
from ovdebug.kinds.plain.example import run_plain
from ovdebug.kinds.symptoms import OtherResult, Raised, Sign, Symptom
from ovdebug.models.exports import Export, find_export
from ovdebug.models.gguf import is_gguf
from ovdebug.runners.devices import is_gpu
from ovdebug.runners.inputs import read_inputs
from ovdebug.runners.plain import checked_inputs
from ovdebug.traces.event import Run

# Unless -n says otherwise, an IR with state is given its inputs so many times in a row.
_INFERENCES = 8


class PlainKind:
    steps: ClassVar[tuple[PipelineStep, ...]] = (PipelineStep(MODEL),)

    def ask(self, given: FlagInputs, setup: Setup) -> list[Call]:
        if is_gguf(Path(setup.model)):
            raise OvdebugError("--input runs an IR, not a GGUF file. Give a prompt with -p.")
        graph = Graph.read(Path(setup.model))
        feed, *later = (_read(graph, one) for one in given.inputs)
        if later and not graph.is_stateful:
            raise OvdebugError(f"{graph.path} keeps no state, so it takes each input once. Diagnose them one by one.")
        if later and given.steps:
            raise OvdebugError("The inputs say how many inferences there are. Leave -n out.")
        for count in range((given.steps or _INFERENCES) - 1 if graph.is_stateful and not later else 0):
            # A language model's mask and positions must grow with its cache.
            is_language = "attention_mask" in feed and feed.keys() & {"input_ids", "inputs_embeds"}
            last = later[-1] if later else feed
            later.append(checked_inputs(graph, one_more(last, fed_length(feed) + count)) if is_language else feed)
        return [Call("infer").changed(inputs=feed, later=later or None)]

    def named(self, call: Call) -> Call:
        return call

    def prepared(self, setup: Setup, calls: Sequence[Call]) -> Setup:
        return setup

    def open(self, lab: Lab, setup: Setup, name: str, portable: bool) -> "PlainJudge":
        export = replace(find_export(Path(setup.model)), name=name)
        return PlainJudge(lab, export, Graph.read(export.xml))


@dataclass(frozen=True, eq=False)
class Inference:
    """`outputs` has each output of each inference in turn."""

    setup: Setup
    asked: Call
    outputs: list[np.ndarray]
    run: Run

    call, place, row, rows, in_chat, is_sampled, is_empty = 0, 0, 0, 1, False, False, False


@dataclass(frozen=True, eq=False)
class PlainJudge:
    """The baseline is the same IR on the same device, compiled anew."""

    lab: Lab
    export: Export
    graph: Graph

    def make(self, doing: str, setup: Setup, workload: Workload, attempt: int = 0) -> list[Inference]:
        [call] = workload.calls
        return [Inference(setup, call, *run_plain(self.lab, doing, setup, call, [*self.graph.outputs], attempt))]

    def baseline(self, request: Inference) -> Inference:
        return self.make("Running the model", request.setup.changed(CACHE_DIR=None), Workload((request.asked,)))[0]

    def unanswered(self, setup: Setup, workload: Workload, call: int) -> tuple[Attempt, Inference]:
        return Attempt.of(setup, workload, 0, 0), Inference(setup, workload.calls[0], [], Run("infer"))

    def comparable(self, setup: Setup, workload: Workload, asked: Any) -> tuple[Setup, Workload, list[Coverage]]:
        return setup, workload, []

    def symptom(self, request: Inference) -> Symptom | None:
        """On one processor, a compiled model from the cache rounds as a new one does. On a GPU, no two runs need."""
        if "CACHE_DIR" not in request.setup.properties:
            return None
        expected = [x if x.size and x.dtype.kind not in "US" else None for x in self.baseline(request).outputs]
        gap, limit = Gap.of_outputs(request.outputs, expected), allowance(request.run)
        is_right = gap.worst <= (limit if is_gpu(request.setup.device) else AGREEMENT)
        return None if is_right else Symptom(Sign.WRONG, OtherResult(str(gap)))

    def outside_the_chat(self, asked: Inference) -> None:
        return None

    def features(self, attempt: Attempt, request: Inference, crashed: bool) -> Iterator[Feature]:
        return of_cache_dir(attempt.setup)

    def in_f32(self, attempt: Attempt) -> None:
        return None

    def on_its_device(self, setup: Setup) -> "PlainJudge":
        return self

    def against_script(self, entry: Entry, asked: Inference, types: Sequence[str]) -> Symptom | None:
        if entry.error and entry.finished:
            return Symptom(Sign.ERROR, Raised(entry.error))
        ours = [*map(sample_of, asked.outputs[: len(entry.result)])]
        gap = Gap.of_outputs(*paired(entry.result, ours)) if ours else None
        # Where the replay has NaN too, the checks of the model say why.
        if gap is None or not all(np.isfinite(one["values"]).all() for one in ours):
            return None
        is_right = gap.worst <= max(allowance(asked.run), output_limit(noise(types)))
        return None if is_right else Symptom(Sign.WRONG, OtherResult(str(gap)))

    def delivered(self, entry: Entry, asked: Inference) -> Iterator[Coverage]:
        yield from ()

    def time(self, setup: Setup, workload: Workload, attempt: int) -> list[float]:
        inputs = workload.calls[0].arguments["inputs"]
        return self.lab.compute("Timing it", timing.of_inference, setup.changed(CACHE_DIR=None), inputs, attempt)


def _read(graph: Graph, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An input is a tensor, or the path of a file that holds one."""
    files = {name: str(value) for name, value in given.items() if isinstance(value, str | Path)}
    inputs = checked_inputs(graph, {k: v for k, v in given.items() if k not in files} | read_inputs(graph, files))
    if texts := [name for name, values in inputs.items() if values.dtype.kind in "US"]:
        raise OvdebugError(f"The input {texts[0]!r} is text. `diagnose` takes numbers; look at this model with `run`.")
    if inputs and not any(values.size for values in inputs.values()):
        raise OvdebugError("The inputs are empty, so nothing can be compared. Give some values.")
    return inputs
