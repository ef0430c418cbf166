"""Cutting one value's ops out of a model."""

from collections.abc import Mapping
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ovdebug.graph.ir import Graph, Node, Port, upstream


def extract(graph: Graph, output: Port, cut: Mapping[Port, str]) -> tuple[Any, list[str]]:
    """Return a model that computes `output` from the named values in `cut`, and the name of each of its inputs.

    It keeps the part of the KV cache that those ops read. The graph's own model is used up.
    """
    sinks = {node.op.get_variable_id(): node for node in graph.nodes if node.type == "Assign"}
    roots = [output.node]
    nodes: dict[Node, None] = {}
    for root in roots:
        for node in upstream(root, lambda port: port not in cut):
            if node not in nodes and node.type == "ReadValue":
                roots.append(sinks[node.op.get_variable_id()])
            nodes[node] = None
    inputs = {name: node.op for name, node in graph.inputs.items() if node in nodes}
    for node in nodes:
        for number, port in enumerate(node.inputs):
            if port in cut:
                if cut[port] not in inputs:
                    inputs[cut[port]] = ops.parameter(port.output.get_partial_shape(), port.output.get_element_type())
                node.op.input(number).replace_source_output(inputs[cut[port]].output(0))
    kept = [root.op for root in roots[1:]]
    return ov.Model([ops.result(output.output)], kept, list(inputs.values()), "module"), list(inputs)
