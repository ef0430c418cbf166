"""A worker's jobs that time a model."""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.experiments.reviving import Reviver
from ovdebug.graph.ir import Graph
from ovdebug.kinds.text.requests import GREEDY
from ovdebug.releases import genai
from ovdebug.runners.devices import compile_model, plugin_properties
from ovdebug.tensors.convert import to_tensor

# Of a reply, so many are timed.
TOKENS = 32
_RUNS_A_ROUND = 3


def seconds(run: Callable[[], object]) -> list[float]:
    try:
        run()  # The first run chooses and compiles kernels.
        number = timeit.Timer(run).autorange()[0]
        return [total / number for total in timeit.repeat(run, number=number, repeat=_RUNS_A_ROUND)]
    except RuntimeError as error:
        raise OvdebugError(f"{native_reason(error)}.") from error


def of_reply(bench: Bench, setup: Setup, ids: list[int], tokens: int, attempt: int) -> list[float]:
    bench.release()
    pipeline = genai.LLMPipeline(
        bench.export(setup.model).loadable, setup.device, **Reviver(bench.kept)(setup.properties)
    )
    settings = GREEDY | {"max_new_tokens": tokens, "ignore_eos": True}
    return seconds(partial(pipeline.generate, to_tensor([ids], "i64"), **settings))


def of_inference(bench: Bench, setup: Setup, inputs: dict[str, np.ndarray], attempt: int) -> list[float]:
    bench.release()
    graph, given = Graph.read(Path(setup.model)), plugin_properties(setup.device, Reviver(bench.kept)(setup.properties))
    request = compile_model(graph.model, setup.device, given, setup.model).create_infer_request()

    def run() -> None:
        request.reset_state()
        request.infer([inputs[name] for name in graph.inputs])

    return seconds(run)
