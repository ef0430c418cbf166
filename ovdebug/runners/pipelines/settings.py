"""The precision settings of a model that GenAI has compiled out of our reach."""

from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.graph.ir import Graph
from ovdebug.runners.devices import (
    Properties,
    compile_model,
    effective_properties,
    executing_devices,
    is_gpu,
    known_properties,
    predicted_properties,
)
from ovdebug.runners.paged import page

_measured: dict[str, dict[str, str]] = {}


def pipeline_settings(graph: Graph, device: str, given: Properties, backend: str | None) -> dict[str, str]:
    """`backend` is None where GenAI chooses.

    A GPU chooses the cache's type by the form of attention and the weights, so it is asked about the model itself.
    That costs one compilation, which should come before GenAI's so that the device need not hold both.
    """
    if not (is_gpu(device) and graph.is_stateful and graph.path):
        return predicted_properties(graph.model, device, given)
    key = repr((graph.path, graph.path.stat().st_mtime_ns, device, sorted(given.items()), backend))
    if key not in _measured:
        _measured[key] = _ask_gpu(graph.path, executing_devices(device)[0], given, backend)
    return dict(_measured[key])


def _ask_gpu(xml: Path, device: str, given: Properties, backend: str | None) -> dict[str, str]:
    settings = known_properties(device, given)
    if backend != "SDPA":
        try:
            page(paged := Graph.read(xml))
            return effective_properties(compile_model(paged.model, device, settings, xml), given)
        except (RuntimeError, OvdebugError):
            pass  # GenAI then falls back to SDPA, or fails with its own words.
    return effective_properties(compile_model(Graph.read(xml).model, device, settings, xml), given)
