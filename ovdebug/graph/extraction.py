"""Cutting some values' ops out of a model."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ovdebug.graph.ir import Graph, Node, Port, upstream
from ovdebug.graph.layers import computes, inside_attention

# What ovdebug adds to a model has a name that starts so.
OURS = "ovdebug."


@dataclass(frozen=True)
class Part:
    """Some ops of a model and the values of theirs that are wanted, by label.

    Constants, shapes, the mask and the KV cache come along as the ops need them. Any other value is an input.
    """

    ops: tuple[str, ...]
    ends: tuple[str, ...]


class Parts:
    """The ops that a part can be made of, under labels that hold in any process and in an edited copy."""

    def __init__(self, graph: Graph) -> None:
        self.graph, fixed, seen = graph, inside_attention(graph), Counter[str]()
        self.labels: dict[Node, str] = {}
        for node in graph.nodes:
            if computes(node) and node not in fixed and not node.name.startswith(OURS):
                self.labels[node] = f"{node.name}#{seen[node.name]}" if seen[node.name] else node.name
                seen[node.name] += 1
        self.nodes = {label: node for node, label in self.labels.items()}
        self.values = {port: f"{self.labels[node]}:{port.number}" for node in self.labels for port in node.outputs}
        self.values |= {Port(node, 0): name for name, node in graph.inputs.items()}
        self.ports = {label: port for port, label in self.values.items()}

    def of(self, nodes: Iterable[Node], ends: Iterable[Port]) -> Part:
        ordered = sorted(nodes, key=lambda node: node.index)
        return Part(tuple(self.labels[node] for node in ordered), tuple(self.values[port] for port in ends))

    def behind(self, ends: Iterable[Port], stop: Collection[Port] = ()) -> list[Node]:
        """Return the ops that these values are computed by, from the ones in `stop` on."""
        found = {n for end in ends for n in upstream(end.node, lambda p: p.node.role == "data" and p not in stop)}
        return [node for node in self.labels if node in found]

    def inputs(self, part: Part) -> list[Port]:
        cut = self._outside(part)
        needed = _needed(self.graph, [self.ports[label] for label in part.ends], cut)[0]
        return list(dict.fromkeys(port for node in needed for port in node.inputs if port in cut))

    def build(self, part: Part) -> tuple[Any, list[str]]:
        """Return a part as a model, and the label of each of its inputs. The graph's own model is used up."""
        cut = {port: self.values[port] for port in self._outside(part) if port.node in self.labels}
        return extract(self.graph, [self.ports[label] for label in part.ends], cut)

    def _outside(self, part: Part) -> set[Port]:
        inside = {self.nodes[label] for label in part.ops}
        return {port for port in self.values if port.node not in inside}


def extract(graph: Graph, outputs: Sequence[Port], cut: dict[Port, str]) -> tuple[Any, list[str]]:
    """Return a model that computes `outputs` from the named values in `cut`, and the name of each of its inputs.

    It keeps the part of the KV cache that those ops read. The graph's own model is used up.
    """
    nodes, sinks = _needed(graph, outputs, cut)
    inputs = {name: node.op for name, node in graph.inputs.items() if node in nodes}
    for node in nodes:
        for number, port in enumerate(node.inputs):
            if port in cut:
                if cut[port] not in inputs:
                    inputs[cut[port]] = ops.parameter(port.output.get_partial_shape(), port.output.get_element_type())
                node.op.input(number).replace_source_output(inputs[cut[port]].output(0))
    # The GPU plugin crashes on a cache of which only the shape is read, so that is an output too, after the others.
    unread = [sink.inputs[0] for sink in sinks if not any(one in nodes for one in {*sink.inputs[0].readers} - {sink})]
    results = [ops.result(port.output) for port in (*outputs, *unread)]
    return ov.Model(results, [sink.op for sink in sinks], list(inputs.values()), "module"), list(inputs)


def _needed(graph: Graph, outputs: Sequence[Port], cut: Collection[Port]) -> tuple[dict[Node, None], list[Node]]:
    """Return the nodes behind these values, and those among them that write a state."""
    writers = {node.op.get_variable_id(): node for node in graph.nodes if node.type == "Assign"}
    roots, sinks = [port.node for port in outputs], []
    nodes: dict[Node, None] = {}
    for root in roots:
        for node in upstream(root, lambda port: port not in cut and port.node not in nodes):
            if node not in nodes and node.type == "ReadValue" and (sink := writers.get(node.op.get_variable_id())):
                roots.append(sink)
                sinks.append(sink)
            nodes[node] = None
    return nodes, sinks
