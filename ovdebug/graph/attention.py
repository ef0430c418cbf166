"""Where a block's attention is in a graph."""

from dataclasses import dataclass
from typing import Literal

from ovdebug.graph.ir import Node, Port, upstream
from ovdebug.graph.states import State

_FUSED = "ScaledDotProductAttention"
# The inputs of the fused op, of which the last three may be missing.
_FUSED_INPUTS = ("query", "key", "value", "mask", "scale", "sink")


@dataclass(frozen=True, slots=True)
class AttentionOp:
    """The op that mixes a block's cached values, with its inputs by role.

    That is a fused op, or the MatMul of an attention that is written out, whose inputs are "weights" and "value".
    """

    inputs: dict[str, Port]
    output: Port
    form: Literal["fused", "written out"]
    is_causal: bool = False


def find_attention(values: State) -> AttentionOp | None:
    """Return the attention that reads these cached values, if it has a known form."""
    mixers = _first_products(values.written)
    if not mixers:
        return None
    node = min(mixers, key=lambda one: one.index)
    attributes = node.op.get_attributes()
    if node.type == _FUSED:
        inputs = dict(zip(_FUSED_INPUTS, node.inputs, strict=False))
        return AttentionOp(inputs, Port(node, 0), "fused", attributes["causal"])
    weights, value = node.inputs
    behind = upstream(weights.node, lambda port: port.node.role == "data" and port.node.type not in ("MatMul", _FUSED))
    if attributes["transpose_a"] or attributes["transpose_b"] or not any(one.type == "Softmax" for one in behind):
        return None
    return AttentionOp({"weights": weights, "value": value}, Port(node, 0), "written out")


def _first_products(start: Port) -> list[Node]:
    """Return the first op that multiplies matrices on each path from a value."""
    found, seen, pending = [], set(), start.readers
    while pending:
        node = pending.pop()
        if node in seen or node.type == "Assign":
            continue
        seen.add(node)
        if node.type in ("MatMul", _FUSED):
            found.append(node)
        else:
            pending += [reader for port in node.outputs for reader in port.readers]
    return found
