"""Running any IR once, with taps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.graph.ir import Graph, dims_of
from ovdebug.graph.layers import choose, find_layers, group
from ovdebug.graph.weights import narrowest_weights
from ovdebug.models.exports import Export, find_export
from ovdebug.runners.devices import (
    check_device,
    describe_build,
    in_use,
    plugin_properties,
    settings_in_force,
    under_emulation,
)
from ovdebug.runners.emitter import Emitter
from ovdebug.runners.request import TappedRequest
from ovdebug.tensors.casting import cast
from ovdebug.tensors.convert import to_numpy
from ovdebug.tensors.elements import ElementType, element_type
from ovdebug.tensors.view import describe
from ovdebug.text import listing
from ovdebug.traces.event import Hook, Run, as_hooks, finish
from ovdebug.traces.patterns import Patterns, as_patterns

Dims = tuple[int | None, ...] | None


def infer(
    model: Export | StrPath,
    inputs: Mapping[str, Any],
    device: str = "CPU",
    *,
    taps: Patterns = (),
    hooks: Hook | Iterable[Hook] = (),
    portable: bool = False,
    emulate: str | None = None,
    **properties: Any,
) -> dict[str, np.ndarray]:
    """Run an IR on named inputs, emitting its inputs, tapped layers and outputs as step 0. Return the outputs."""
    return infer_in_turn(model, [inputs], device, taps, as_hooks(hooks), portable, emulate, properties)


def infer_in_turn(
    model: Export | StrPath,
    feeds: Sequence[Mapping[str, Any]],
    device: str,
    taps: Patterns,
    hooks: Sequence[Hook],
    portable: bool,
    emulate: str | None,
    properties: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """Run one request on each of the inputs, as one step each, and keep its state. Return the last outputs."""
    device = check_device(device, properties)
    properties = under_emulation(properties, emulate)
    export = find_export(model)
    graph = Graph.read(export.xml)
    checked = [checked_inputs(graph, inputs) for inputs in feeds]
    points = group(choose(find_layers(graph), taps)) if taps else []
    request = TappedRequest(graph, points, device, portable=portable, emulate=emulate)
    request.compile(plugin_properties(device, properties))
    run = Run("infer", 0, export.name, device, weights=narrowest_weights(graph), emulate=emulate)
    run.properties = in_use(settings_in_force(graph.model, request.compiled, device, properties), graph)
    run.taps = list(as_patterns(taps))
    run.build = describe_build(device, (layer.name for point in points for layer in point.layers), request.portable)
    emitter, outputs = Emitter(hooks, run), {}
    for emitter.step, feed in enumerate(checked):
        for name, values in feed.items():
            if (changed := emitter.send("input", name, values)) is not None:
                feed[name] = changed
        request.run(feed, emitter.send_point if points else None, undo=request.native.reset_state)
        emitter.report_silent(points)
        for index, name in enumerate(graph.outputs):
            values = request.output(index).copy()
            changed = emitter.send("output", name, values, ends_step=index == len(graph.outputs) - 1)
            outputs[name] = np.array(values if changed is None else changed)
    finish(hooks)
    return outputs


def input_types(graph: Graph) -> dict[str, tuple[ElementType, Dims]]:
    """Return the type and the shape of each input."""
    return {name: (element_type(n.op.get_element_type()), dims_of(n.op.output(0))) for name, n in graph.inputs.items()}


def type_text(element: object, dims: Dims) -> str:
    return describe(element, ["..."] if dims is None else ["?" if size is None else size for size in dims])


def accepts(dims: Dims, shape: tuple[int, ...]) -> bool:
    return dims is None or (len(dims) == len(shape) and all(d in (None, s) for d, s in zip(dims, shape, strict=True)))


def input_name(graph: Graph, name: str) -> str:
    """Return the name that events use for an input, given any of its names."""
    for known, node in graph.inputs.items():
        if name in (known, node.name, *node.op.output(0).get_names()):
            return known
    raise OvdebugError(f"{graph.path} has no input {name!r}. It takes {_inputs_text(graph)}.")


def checked_inputs(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    given = {input_name(graph, name): np.array(to_numpy(values)) for name, values in inputs.items()}
    if "beam_idx" in graph.inputs and given:
        given.setdefault("beam_idx", np.zeros(next(iter(given.values())).shape[:1], np.int32))
    feed = {}
    for name, (element, dims) in input_types(graph).items():
        if name not in given:
            raise OvdebugError(f"The input {name!r} is missing. {graph.path} takes {_inputs_text(graph)}.")
        if not accepts(dims, given[name].shape):
            raise OvdebugError(
                f"The input {name!r} has the shape {list(given[name].shape)}, but {graph.path} takes "
                f"{type_text(element, dims)}. Reshape it, or pad or truncate a sequence with --fit."
            )
        try:
            feed[name] = cast(given[name], element)
        except OvdebugError as error:
            raise OvdebugError(f"The input {name!r} is of the wrong type. {error}") from error
    return feed


def _inputs_text(graph: Graph) -> str:
    return listing([f"{name} {type_text(*kind)}" for name, kind in input_types(graph).items()], 12)
