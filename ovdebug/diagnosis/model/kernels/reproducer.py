"""The faulty ops as a folder that anyone can run, which is kept only if it is seen to show the fault."""

import json
import math
import shutil
import tempfile
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.diagnosis.model.kernels import reproduce
from ovdebug.diagnosis.model.kernels.faults import Fault, FaultKind
from ovdebug.diagnosis.model.kernels.isolation import Isolation
from ovdebug.diagnosis.model.kernels.jobs import read
from ovdebug.errors import OvdebugError, native_reason
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, Setup
from ovdebug.experiments.reviving import Reviver
from ovdebug.files import new_folder
from ovdebug.graph.disguise import NESTING, disguise, disguised_input
from ovdebug.graph.extraction import Part, Parts
from ovdebug.graph.ir import Graph
from ovdebug.runners.devices import is_cpu, plugin_properties, property_text
from ovdebug.text import counted

_CHECKING = "Checking the reproducer"


def write_ops(region: Isolation, fault: Fault, folder: Path, private: bool) -> str:
    """Return a note on what was written, or on why nothing was."""
    lab, device, part = region.lab, region.device, fault.outcome.part
    if private and (nested := next((node for node in fault.ops if node.type in NESTING), None)):
        return f"No reproducer was written. The weights in a {nested.type} cannot be disguised. Leave --private out."
    draft, cpu = tempfile.mkdtemp(prefix="reproducer-", dir=lab.scratch), Setup(IR, device.model)
    case = {"ops": [node.type for node in fault.ops], "steps": region.calls, "limit": region.limit}
    which = "With random weights and inputs, the ops" if private else "Saved and read again, the ops"
    try:
        lab.compute(_CHECKING, _write, device, part, region.sources, case, private, draft)
        lab.compute(_CHECKING, _write_expected, cpu, draft)
        on_device = lab.compute(_CHECKING, _measure, device, draft)
        on_cpu = (
            0.0 if is_cpu(device.device) else lab.compute(_CHECKING, _measure, replace(device, device="CPU"), draft)
        )
    except OvdebugError as error:
        return f"No reproducer was written. {which} do not run: {error}"
    is_alike = fault.kind == FaultKind.UNSTEADY or math.isfinite(on_device) == fault.outcome.gap.finite
    if on_device <= region.limit or on_cpu > region.limit or not is_alike:
        advice = " Leave --private out." if private else ""
        return f"No reproducer was written. {which} do not show this fault.{advice}"
    with new_folder(folder) as target:
        shutil.copytree(draft, target, dirs_exist_ok=True)
    checked = f"It fails on {device.device}" + (f" under {device.release.name}" if device.release else "")
    if not is_cpu(device.device):
        checked += " and passes on the CPU"
    holds = f"{'random' if private else 'real'} weights and inputs"
    return f"Wrote a reproducer of {counted(len(fault.ops), 'op')} to {folder}, with {holds}. {checked}."


def _write(
    bench: Bench, setup: Setup, part: Part, sources: list[str], case: dict[str, Any], private: bool, folder: str
) -> None:
    bench.release()
    model, labels = Parts(Graph.read(Path(setup.model))).build(part)
    arrays, random = {}, np.random.default_rng(0)
    for step in range(case["steps"]):
        for index, (label, values) in enumerate(zip(labels, read(sources, step, labels), strict=True)):
            arrays[f"step{step}_input{index}"] = disguised_input(label, values, random) if private else values
    if private:
        disguise(model, random)
    ov.save_model(model, Path(folder, "module.xml"), compress_to_fp16=False)
    np.savez(Path(folder, "tensors.npz"), allow_pickle=False, **arrays)
    given = plugin_properties(setup.device, Reviver(bench.kept)(setup.properties))
    properties = {key: property_text(value) for key, value in given.items() if not key.endswith(("_DIR", "_PATH"))}
    text = json.dumps(case | {"device": setup.device, "properties": properties}, indent=2)
    Path(folder, "case.json").write_text(text, encoding="utf-8")
    Path(folder, "reproduce.py").write_bytes((resources.files(__package__) / "reproduce.py").read_bytes())


def _write_expected(bench: Bench, setup: Setup, folder: str) -> None:
    """Every value is an output, so that the CPU's own fusions have no part in what is expected."""
    parts = Parts(Graph.read(Path(folder, "module.xml")))
    model, count = parts.graph.model, len(parts.graph.outputs)
    model.add_outputs([port.output for node in parts.labels for port in node.outputs if port.readers])
    try:
        steps = [outputs[:count] for outputs in reproduce.run(Path(folder), model, "CPU", reproduce.FULL_PRECISION)]
    except RuntimeError as error:
        raise OvdebugError(f"{native_reason(error)}.") from error
    arrays = {f"step{step}_output{i}": x for step, outputs in enumerate(steps) for i, x in enumerate(outputs)}
    if any(np.isnan(values).any() for values in arrays.values()):
        raise OvdebugError("The CPU gives NaN too.")
    np.savez(Path(folder, "expected.npz"), allow_pickle=False, **arrays)


def _measure(bench: Bench, setup: Setup, folder: str) -> float:
    try:
        return reproduce.measure(Path(folder), setup.device)
    except RuntimeError as error:
        raise OvdebugError(f"{native_reason(error)}.") from error
