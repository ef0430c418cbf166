"""The ladder for any IR that is run once on given inputs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.diagnosis.findings import Diagnosis, Finding, Rank
from ovdebug.diagnosis.inquiry import Inquiry
from ovdebug.diagnosis.ladder import Ladder
from ovdebug.diagnosis.questions import repetition
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.kinds.plain import plain_example
from ovdebug.models.exports import Export
from ovdebug.models.references import Reference
from ovdebug.runners.inputs import read_inputs
from ovdebug.runners.plain import checked_inputs
from ovdebug.text import listing

_RUNNING = "Running the model as it is"


def diagnose_plain(
    lab: Lab, setup: Setup, reference: Reference, given: Mapping[str, Any], ladder: Ladder, blank: Diagnosis
) -> Diagnosis:
    """An input is a tensor, or the path of a file that holds one."""
    graph = Graph.read(Path(setup.model))
    files = {name: str(value) for name, value in given.items() if isinstance(value, str | Path)}
    inputs = checked_inputs(
        graph, {key: value for key, value in given.items() if key not in files} | read_inputs(graph, files)
    )
    if texts := [name for name, values in inputs.items() if values.dtype.kind in "US"]:
        raise OvdebugError(f"The input {texts[0]!r} is text. `diagnose` takes numbers; look at this model with `run`.")
    trace = lab.run(_RUNNING, setup, Workload.of("infer", inputs=inputs))
    example = plain_example(lab, reference, inputs, {name: trace[0, name] for name in graph.outputs})
    outputs, run = example.measure(lab, setup, _RUNNING)
    is_self = isinstance(reference, Export) and reference.xml.samefile(setup.model)
    inquiry = Inquiry(lab=lab, subject=setup, example=example, is_self=is_self, outputs=outputs, run=run)
    spoilt = [name for name, values in inputs.items() if values.dtype.kind == "f" and np.isnan(values).any()]
    if spoilt:
        evidence, advice = (f"{listing(spoilt)} holds NaN before any op has run.",), "Look at what made that input."
        return replace(
            blank,
            findings=(
                Finding("input", "an input is not a number", evidence, advice, origin="application", rank=Rank.INPUT),
            ),
        )
    inquiry.findings += repetition.ask(inquiry)
    result = ladder.climb(inquiry, blank)
    lone = [name for name, partner in zip(example.names, example.expected, strict=True) if partner is None]
    unchecked: tuple[str, ...] = (f"The reference has no partner for these outputs: {listing(lone)}.",) if lone else ()
    unchecked += () if result.layers else ("No layer was judged.",)
    return replace(result, unchecked=unchecked, notes=(*result.notes, *unchecked[: bool(lone)]))
