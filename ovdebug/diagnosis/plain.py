"""The ladder for any IR that is run once on given inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.diagnosis.details import without_cache_precision
from ovdebug.diagnosis.findings import Diagnosis, Finding, Rank
from ovdebug.diagnosis.model import repetition
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.examining import Ladder
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.kinds.plain import PlainExample, plain_example
from ovdebug.models.references import Reference
from ovdebug.runners.inputs import read_inputs
from ovdebug.runners.plain import checked_inputs
from ovdebug.text import listing

_RANDOM = ("RandomUniform", "Multinomial")
_RUNNING = "Running the model as it is"


def plain_inputs(graph: Graph, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An input is a tensor, or the path of a file that holds one."""
    files = {name: str(value) for name, value in given.items() if isinstance(value, str | Path)}
    inputs = checked_inputs(
        graph, {key: value for key, value in given.items() if key not in files} | read_inputs(graph, files)
    )
    if texts := [name for name, values in inputs.items() if values.dtype.kind in "US"]:
        raise OvdebugError(f"The input {texts[0]!r} is text. `diagnose` takes numbers; look at this model with `run`.")
    if inputs and not any(values.size for values in inputs.values()):
        raise OvdebugError("The inputs are empty, so nothing can be compared. Give some values.")
    return inputs


def diagnose_plain(
    lab: Lab,
    setup: Setup,
    graph: Graph,
    reference: Reference,
    inputs: dict[str, np.ndarray],
    ladder: Ladder,
    blank: Diagnosis,
) -> Diagnosis:
    trace = lab.run(_RUNNING, setup, Workload.of("infer", inputs=inputs))
    example = plain_example(lab, reference, inputs, {name: trace[0, name] for name in graph.outputs})
    outputs, run = example.measure(lab, setup, _RUNNING)
    check = ModelCheck(lab=lab, subject=setup, example=example, reference=reference, outputs=outputs, run=run)
    with_nan = [name for name, values in inputs.items() if values.dtype.kind == "f" and np.isnan(values).any()]
    if with_nan and not check.gap.finite:
        evidence, advice = (f"{listing(with_nan)} holds NaN before any op has run.",), "Look at what made that input."
        finding = Finding("input", "an input is not a number", evidence, advice, origin="application", rank=Rank.INPUT)
        return replace(blank, findings=(finding,))
    check.notes += [f"The input {name} holds NaN, which does not reach the outputs." for name in with_nan]
    check.findings += repetition.ask(check)
    if check.findings and (drawing := [node.name for node in graph.nodes if node.type in _RANDOM]):
        raise OvdebugError(
            f"{listing(drawing)} draws other random numbers in each run, so no two runs can be compared. "
            "Give it a seed, or make its values an input."
        )
    check.findings += _ask_of_outputs(check, example)
    if lone := [name for name, partner in zip(example.names, example.expected, strict=True) if partner is None]:
        check.gaps.append(f"The reference has no partner for these outputs: {listing(lone)}.")
    if not example.reference.complete:
        check.gaps.append("The recording of the reference did not finish.")
    if graph.is_stateful:
        check.unchecked.append("The model keeps state. Neither that nor a second inference was compared.")
    result = ladder.climb(check, blank)
    return result if graph.is_stateful else without_cache_precision(result, setup.properties)


def _ask_of_outputs(check: ModelCheck, example: PlainExample) -> Iterator[Finding]:
    for name, ours, theirs in zip(example.names, check.outputs, example.expected, strict=True):
        if theirs is not None and ours.shape != theirs.shape:
            evidence = (f"It is {list(ours.shape)}, and the reference's is {list(theirs.shape)}.",)
            advice = "Check that the reference is the model that this one was exported from."
            yield Finding("unknown", f"the output {name} has another shape", evidence, advice, rank=Rank.SYMPTOM)
        elif ours.dtype.kind == "f" and ours.size and np.isinf(ours).all() and check.gap.finite:
            check.gaps.append(f"The output {name} is all Inf on both sides, which compares nothing.")
        elif ours.dtype.kind == "f" and np.isinf(ours).any() and check.gap.finite:
            check.notes.append(f"The output {name} holds Inf, as the reference's does.")
