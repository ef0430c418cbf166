"""A worker's jobs for the search: running a part of a model alone, and asking which kernels the whole of it runs."""

import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino.opset13 as ops

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.experiments.probes import open_probe
from ovdebug.experiments.reviving import Reviver
from ovdebug.formats.safetensors import Archive, write_arrays
from ovdebug.graph.extraction import Part, Parts
from ovdebug.graph.ir import Graph
from ovdebug.runners.devices import compile_model, plugin_properties
from ovdebug.runners.kernels import Kernel, executed_kernels
from ovdebug.runners.probe import ForwardPass
from ovdebug.scratch import discard
from ovdebug.tensors.convert import to_numpy, to_tensor


class Values:
    """Values by label, in a file for each inference. The files last as long as this object."""

    def __init__(self, scratch: Path, calls: Iterable[Mapping[str, np.ndarray]] = ()) -> None:
        self.folder = tempfile.mkdtemp(prefix="values-", dir=scratch)
        weakref.finalize(self, discard, self.folder)
        for call, arrays in enumerate(calls):
            write_arrays(_file(self.folder, call), arrays)


def read(folders: Sequence[str], call: int, labels: Iterable[str]) -> list[np.ndarray]:
    """Return each label's values in one inference, from the first folder that has them."""
    archives = [Archive(_file(folder, call)) for folder in folders]
    return [next(one for one in archives if label in one.names).view(label).array() for label in labels]


def run_part(bench: Bench, setup: Setup, part: Part, sources: list[str], calls: int, target: str) -> list[Kernel]:
    """Write the values at a part's ends to `target`. Its inputs come from the folders in `sources`."""
    model, inputs = _parts(bench, setup).build(part)
    request = _request(bench, setup, model)
    for call in range(calls):
        outputs = _infer(request, setup, read(sources, call, inputs))
        write_arrays(_file(target, call), dict(zip(part.ends, outputs, strict=False)))
    return executed_kernels(request.get_compiled_model())


def find_peaks(bench: Bench, setup: Setup, passes: list[ForwardPass]) -> dict[str, float]:
    """Return the largest magnitude of every float value, by label."""
    parts = _parts(bench, setup)
    ports = [port for port in parts.values if port.is_float and port.readers and port.node in parts.labels]
    model, first = parts.graph.model, len(parts.graph.outputs)
    flat = (ops.reshape(ops.abs(port.output), np.array([-1]), False) for port in ports)
    model.add_results([ops.result(ops.reduce_max(values, np.array([0]))) for values in flat])
    request = _request(bench, setup, model)
    peaks = [_infer(request, setup, [one.inputs[name] for name in parts.graph.inputs])[first:] for one in passes]
    return dict(zip((parts.values[port] for port in ports), np.max(peaks, axis=0).tolist(), strict=True))


def find_kernels(bench: Bench, setup: Setup, passes: list[ForwardPass]) -> list[Kernel]:
    probe = open_probe(bench, setup)
    probe.run(passes)
    return executed_kernels(probe.compiled)


def _parts(bench: Bench, setup: Setup) -> Parts:
    bench.release()
    return Parts(Graph.read(Path(setup.model)))


def _request(bench: Bench, setup: Setup, model: Any) -> Any:
    properties = plugin_properties(setup.device, Reviver(bench.kept)(setup.properties))
    return compile_model(model, setup.device, properties, f"a part of {setup.model}").create_infer_request()


def _infer(request: Any, setup: Setup, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    try:
        for index, (port, values) in enumerate(zip(request.model_inputs, inputs, strict=True)):
            request.set_input_tensor(index, to_tensor(values, port.get_element_type()))
        request.infer(share_outputs=True)
    except RuntimeError as error:
        raise OvdebugError(f"A part of {setup.model} fails on {setup.device}: {native_reason(error)}.") from error
    outputs = (to_numpy(tensor) for tensor in request.output_tensors)
    return [values.copy() if values.dtype.kind in "iub" else values.astype(np.float32) for values in outputs]


def _file(folder: str, call: int) -> Path:
    return Path(folder, f"{call}.safetensors")
