"""An adapter's products beside an IR's matrices, without GenAI."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import openvino.opset13 as ops

from ovdebug.graph.ir import Graph, Node
from ovdebug.graph.originals import Originals
from ovdebug.graph.weights import Weight, find_weights
from ovdebug.models.adapters import LowRank


def fitting(graph: Graph, products: Mapping[str, LowRank]) -> dict[str, Weight]:
    """Return the matrix that each product belongs to, by name and shape. Some files join a path with underscores."""
    matrices = {name.replace(".", "_"): x for name, x in find_weights(graph).items() if x.reader.type == "MatMul"}
    found = {}
    for module, product in products.items():
        flat = f"_{module.replace('.', '_')}"
        for name, weight in matrices.items():
            shape = weight.type.shape[:: -1 if weight.is_transposed else 1]
            is_named = flat.endswith(f"_{name}") or f"_{name}".endswith(flat)
            if is_named and shape == (*product.up.shape[:1], *product.down.shape[1:]):
                found[module] = weight
    return found


def add_products(graph: Graph, scaled: Iterable[tuple[Weight, LowRank, float]]) -> Graph:
    """Return the graph in which each of these matrices has its product, times the factor, added to its output."""
    ends: dict[Node, Any] = {}
    for weight, product, factor in scaled:
        before = ends.get(weight.reader, weight.reader.op).output(0)
        readers = before.get_target_inputs()
        narrow = ops.matmul(weight.reader.op.input_value(0), product.down, False, True)
        ends[weight.reader] = ops.add(before, ops.matmul(narrow, product.up * np.float32(factor), False, True))
        names = before.get_names()
        before.get_tensor().set_names(set())
        ends[weight.reader].output(0).get_tensor().set_names(names)
        for reader in readers:
            reader.replace_source_output(ends[weight.reader].output(0))
    graph.model.validate_nodes_and_infer_types()
    return Graph(graph.model, graph.path)


def merged_scale(pairs: Iterable[tuple[Weight, LowRank]], originals: Originals) -> tuple[float, float]:
    """Return the factor with which a reference's matrices hold these products, and that factor's standard error."""
    along, size, errors, count = 0.0, 0.0, 0.0, 0
    for weight, product in pairs:
        if (original := originals.of(weight)) is None or original.values.shape != weight.type.shape:
            continue
        difference, delta = original.values.astype(np.float32) - weight.dequantise(), product.up @ product.down
        delta = delta.T if weight.is_transposed else delta
        along, size = along + float(np.vdot(difference, delta)), size + float(np.vdot(delta, delta))
        errors, count = errors + float(np.vdot(difference, difference)), count + delta.size
    if not size:
        return 0.0, 1.0
    return along / size, (max(errors - along**2 / size, 0) / count / size) ** 0.5
