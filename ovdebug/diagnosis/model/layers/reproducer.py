"""A folder for a bug report: one module's IR, its real inputs, the expected output, and a script to run them."""

import json
from importlib import resources
from pathlib import Path

import numpy as np
import openvino as ov

from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.errors import OvdebugError
from ovdebug.files import new_folder
from ovdebug.graph.extraction import extract
from ovdebug.graph.ir import Graph, within
from ovdebug.graph.layers import find_layers
from ovdebug.runners.devices import plugin_properties, property_text


def write_reproducer(probed: ProbedLayers, module: str, folder: Path) -> str:
    """Write the ops behind a faulty module's worst value, with the reference's values around them. Return a note."""
    shown = [verdict for verdict in probed.suspects if verdict.excess > 1]
    inside = [verdict for verdict in shown if within(verdict.reading.module, module)] or shown
    if not inside:
        return f"No reproducer was written: no value of {module} is wrong on the reference's inputs."
    middle = range(*probed.example.passes[0].middle)
    if not (inside := [one for one in inside if {*middle} <= {*one.reading.positions}]):
        return f"No reproducer was written: {module} was not recorded for all of this long prompt. Try a shorter one."
    verdict = max(inside, key=lambda one: one.excess)
    reading, reference, probe = verdict.reading, probed.example.reference, probed.probe
    at_step = np.array(reading.steps)
    worst_step = 0 if verdict.over[at_step == 0].mean() > 0.5 else int(at_step[np.argmax(reading.own / verdict.limits)])
    paired = {one.key: one.name for one in probed.survey.readings}
    graph = Graph.read(Path(probe.model))
    ports = {layer.name: layer.port for layer in find_layers(graph)}
    cut = {ports[point]: name for point, name in paired.items() if point != reading.key}
    model, sources = extract(graph, [ports[reading.key]], cut)
    # A module that reads the cache needs the steps before, too.
    steps = range(worst_step + 1) if model.get_sinks() else [worst_step]
    arrays = {}
    for index, step in enumerate(steps):
        fed = probed.example.inputs_at(step)
        for number, source in enumerate(sources):
            arrays[f"step{index}_input{number}"] = fed[source] if source in graph.inputs else reference[step, source]
        arrays[f"step{index}_expected"] = reference[step, reading.name]
    arrays["limits"] = verdict.limits[at_step == worst_step]
    given = plugin_properties(probe.device, probe.properties)
    gain = abs(float(np.median(np.array(reading.gain)[at_step == worst_step])))
    description = {
        "module": module,
        "output": reading.name,
        "inputs": sources,
        "steps": len(steps),
        "device": probe.device,
        "properties": {name: property_text(value) for name, value in given.items()},
        # A fault that hides in the rounding of quantised weights shows in the gain or in one channel, not in the norm.
        "test": verdict.test,
        "gain_limit": gain / verdict.excess if verdict.test == "gain" else None,
        "channel": _channel(verdict.test, reading.channels, verdict.excess, len(reading.own)),
    }
    _write(folder, model, arrays, description)
    return f"Wrote a reproducer of {module} to {folder}. It holds that module's weights and activations."


def _channel(test: str, channels: np.ndarray | None, excess: float, tokens: int) -> list[float] | None:
    if test != "channel" or channels is None:
        return None
    worst = int((channels[0] / np.maximum(channels[1], np.median(channels[1]))).argmax())
    return [worst, float(np.sqrt(channels[0, worst] / tokens)) / excess]


def _write(folder: Path, model: ov.Model, arrays: dict[str, np.ndarray], description: dict[str, object]) -> None:
    with new_folder(folder) as draft:
        try:
            ov.save_model(model, draft / "module.xml", compress_to_fp16=False)
        except RuntimeError as error:
            raise OvdebugError(f"Cannot write the reproducer to {folder}: {error}. Choose another place.") from error
        np.savez(draft / "tensors.npz", allow_pickle=False, **arrays)
        (draft / "case.json").write_text(json.dumps(description, indent=2), encoding="utf-8")
        (draft / "reproduce.py").write_bytes((resources.files(__package__) / "reproduce.py").read_bytes())
