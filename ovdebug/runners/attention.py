"""Attention weights, which a fused kernel never stores.

The IR's own ops compute a block's queries, keys, mask and scale again from the tensors of a step, so nothing is assumed
of the architecture. The weights that follow from them are given only if they also explain what the block put out.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovdebug.checks.rows import row_errors
from ovdebug.errors import OvdebugError
from ovdebug.graph.attention import AttentionOp, find_attention
from ovdebug.graph.extraction import extract
from ovdebug.graph.ir import Graph, Port
from ovdebug.graph.layers import Point, choose, find_layers, group
from ovdebug.graph.states import find_states
from ovdebug.runners.devices import FULL_PRECISION, compile_model
from ovdebug.tensors.convert import to_numpy, to_tensor
from ovdebug.text import listing
from ovdebug.traces.patterns import EVERY_LAYER, kv_name


@dataclass(frozen=True, slots=True)
class ObservedAttention:
    """One step of a model with every layer tapped. It appended `count` tokens to `start` cached ones."""

    start: int
    count: int
    # Inputs and layers by name, as the model went on with them.
    tensors: Callable[[Collection[str]], Mapping[str, np.ndarray]]
    # One layer as the model computed it, before anything was assigned to it.
    computed: Callable[[str], np.ndarray]
    # A block's keys or values by name, as the step left them.
    cache: Callable[[str], np.ndarray]


@dataclass(frozen=True, slots=True)
class Attention:
    """`weights` are [heads, queries, tokens]. They give the layer `checked_at` with a relative error of `error`."""

    weights: np.ndarray
    checked_at: str
    error: float


def attention_weights(
    xml: Path, block: int, step: ObservedAttention, limit: float, queries: slice = slice(None)
) -> Attention:
    """Return the weights of some of a step's queries. Refuse those whose output is off by more than `limit`."""
    replay = _AttentionReplay(Graph.read(xml), step)
    op = replay.attention_of(block)
    inputs = dict(zip(op.inputs, replay.values(list(op.inputs.values())), strict=True))
    tokens = step.start + step.count
    values = _by_head(inputs["value"])
    if values.shape[1] != tokens:
        raise OvdebugError(f"Block {block} reads {values.shape[1]} of {tokens} tokens, and which is unknown.")
    rows, mixed = [], []
    heads = len(_by_head(inputs["query" if op.form == "fused" else "weights"]))
    with np.errstate(all="ignore"):
        for head, weights in enumerate(weights_by_head(op, inputs)):
            if weights.shape != (step.count, tokens):
                raise OvdebugError(f"The attention of block {block} has an unknown layout, so its weights are unknown.")
            rows.append(weights[queries].copy())
            mixed.append(weights @ values[head * len(values) // heads])
    leading = inputs["query" if op.form == "fused" else "weights"].shape[:-1]
    name, ours = replay.next_layer(op.output, np.reshape(mixed, (*leading, -1)))
    theirs = step.computed(name).astype(np.float32)
    if not np.isfinite(theirs).all():
        raise OvdebugError(f"The weights of block {block} are unknown: {name}, which they lead to, has NaN or Inf.")
    if (error := float(row_errors(ours, theirs).max())) > limit:
        raise OvdebugError(
            f"The weights of block {block} are unknown. Those that follow from its queries and keys give a {name} "
            f"that is {error:.1%} off the device's, where rounding explains {limit:.1%}. The device's attention may be "
            "at fault: try INFERENCE_PRECISION_HINT=f32 and KV_CACHE_PRECISION=f16, or `ovdebug diagnose`."
        )
    return Attention(np.stack(rows), name, error)


def _by_head(values: np.ndarray) -> np.ndarray:
    """Return [heads, rows, columns]. The batch is one, and some models fold it into the heads."""
    return values.reshape(-1, *values.shape[-2:])


def weights_by_head(op: AttentionOp, inputs: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    """Yield a head at a time: all heads of a long prompt would take gigabytes."""
    if op.form == "written out":
        yield from _by_head(inputs["weights"])
        return
    queries, keys = _by_head(inputs["query"]), _by_head(inputs["key"])
    scale = inputs["scale"].item() if "scale" in inputs else queries.shape[-1] ** -0.5
    shape = (*inputs["query"].shape[:-1], keys.shape[1])
    # The op ignores its mask when it is causal.
    mask = np.tri(shape[-2], shape[-1], dtype=np.bool_) if op.is_causal else inputs.get("mask", np.zeros(()))
    for head, index in enumerate(np.ndindex(shape[:-2])):
        scores = queries[head] @ keys[head * len(keys) // len(queries)].T * scale
        own_mask = np.broadcast_to(mask, shape)[index]
        scores = np.where(own_mask, scores, -np.inf) if mask.dtype == bool else scores + own_mask
        # A sink is one more score, whose weight goes to no token.
        sink = np.broadcast_to(inputs.get("sink", -np.inf), (*shape[:-1], 1))[index]
        top = np.maximum(scores.max(axis=-1, keepdims=True), sink)
        shares = np.exp(scores - top)
        yield (shares / (shares.sum(axis=-1, keepdims=True) + np.exp(sink - top))).astype(np.float32)


class _AttentionReplay:
    """Computes any value of a step on the CPU in f32, from the nearest ones that were observed."""

    def __init__(self, graph: Graph, step: ObservedAttention) -> None:
        self._graph, self._step = graph, step
        self._points = {point.port: point for point in group(choose(find_layers(graph), EVERY_LAYER))}
        self._states = {state.name: state for state in find_states(graph) if not state.whole}
        names = {state.variable: name for name, state in self._states.items()}
        reads = (node for node in graph.nodes if node.type == "ReadValue" and node.op.get_variable_id() in names)
        self._past = {Port(node, 0): names[node.op.get_variable_id()] for node in reads}
        # The prompt attends to its keys as they are computed, and a later token to its own as the cache rounds it.
        self._appended = {state.written: name for name, state in self._states.items()} if step.start else {}

    def attention_of(self, block: int) -> AttentionOp:
        if (state := self._states.get(kv_name(block, "value"))) is None:
            blocks = sorted({int(name.split(".")[1]) for name in self._states})
            known = f"0 to {blocks[-1]}" if len(blocks) > 1 and blocks[-1] == len(blocks) - 1 else listing(blocks, 12)
            raise OvdebugError(f"Block {block} has no attention with a KV cache. These have: {known or 'none'}.")
        if (op := find_attention(state)) is None:
            raise OvdebugError(f"Block {block} has neither a fused attention nor a softmax, so no weights are known.")
        return op

    def values(self, ports: Sequence[Port]) -> list[np.ndarray]:
        found = self._observed([port for port in ports if port in self._points])
        missing = [port for port in ports if port not in found]
        found |= zip(missing, self._compute(missing, {}), strict=True)
        return [found[port] for port in ports]

    def next_layer(self, port: Port, values: np.ndarray) -> tuple[str, np.ndarray]:
        """Return the name of the first layer that a value reaches, and what these values would make of it."""
        if port in self._points:
            return self._points[port].layers[0].name, values
        reached = {port}
        for node in self._graph.nodes[port.node.index + 1 :]:
            if node.role == "data" and reached.intersection(node.inputs):
                reached.update(node.outputs)
                if point := next((self._points[one] for one in node.outputs if one in self._points), None):
                    return point.layers[0].name, self._compute([point.port], {port: values})[0]
        raise OvdebugError(f"No layer follows {port.node.name}, so its weights cannot be checked.")

    def _compute(self, outputs: Sequence[Port], given: Mapping[Port, np.ndarray]) -> list[np.ndarray]:
        inputs = {Port(node, 0): name for name, node in self._graph.inputs.items()}
        known = [*inputs, *self._points, *self._past, *self._appended, *given]
        labels = {port: f"{port.node.index}:{port.number}" for port in known}
        model, needed = extract(self._graph, outputs, labels)
        if model.get_sinks():
            raise OvdebugError("This attention depends on a state other than the KV cache, so its weights are unknown.")
        by_label = {label: port for port, label in labels.items()}
        ports = [by_label[label] for label in needed]
        values = self._observed([port for port in ports if port not in given]) | dict(given)
        request = compile_model(model, "CPU", FULL_PRECISION, self._graph.path).create_infer_request()
        for index, port in enumerate(ports):
            request.set_input_tensor(index, to_tensor(values[port], port.element))
        request.infer()
        return [to_numpy(request.get_output_tensor(index)).copy() for index in range(len(outputs))]

    def _observed(self, ports: Sequence[Port]) -> dict[Port, np.ndarray]:
        step, found = self._step, {}
        names = {Port(node, 0): name for name, node in self._graph.inputs.items()}
        names |= {port: _outermost(point) for port, point in self._points.items()}
        for port in ports:
            if port in self._appended:
                found[port] = step.cache(self._appended[port])[:, :, step.start :]
            elif port in self._past and step.start:
                found[port] = step.cache(self._past[port])[:, :, : step.start]
            elif port in self._past:
                _, heads, _, size = port.dims or ()
                found[port] = np.zeros((1, heads or 0, 0, size or 0), np.float32)
        tensors = step.tensors([names[port] for port in ports if port not in found])
        return {port: found[port] if port in found else tensors[names[port]] for port in ports}


def _outermost(point: Point) -> str:
    """Of a point's names, the last has what was assigned under any of them."""
    return point.layers[-1].name
