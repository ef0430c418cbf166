"""A model's weights, and how they are compressed."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ovdebug.checks.weights import Rounded
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.graph.ir import Graph, Node, Port, upstream
from ovdebug.models.exports import Export, find_export
from ovdebug.models.gguf_names import FROM_GGUF
from ovdebug.tensors.convert import as_view
from ovdebug.tensors.description import Quantisation, TensorType
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.view import View

_VECTOR_NAMES = {"Multiply": "weight", "Add": "bias"}
_WEIGHT_INPUT = {"MatMul": 1, "GroupedMatMul": 1, "Gather": 0}
_WEIGHT_INPUT |= dict.fromkeys(("Convolution", "GroupConvolution", "ConvolutionBackpropData"), 1)


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """The constant operand of a MatMul, an embedding or a convolution: `(stored - zero_point) * scale`, reshaped."""

    name: str
    reader: Node
    port: Port
    stored: Node
    scale: Node | None
    zero_point: Node | None
    # Whether each group's offset was rounded to its zero point after the values were, as GenAI does for GGUF.
    has_rounded_offsets: bool = False

    @cached_property
    def type(self) -> TensorType:
        shape, storage = tuple(map(int, self.port.output.get_shape())), Port(self.stored, 0).element
        return TensorType(shape, storage, self.port.element, self._quantisation(shape) if self.scale else None)

    @property
    def size(self) -> int:
        """How many values it has. Unlike `type`, this decodes no scales."""
        return math.prod(self.port.output.get_shape())

    @property
    def nbytes(self) -> int:
        """The bytes in the file, with scales and zero points."""
        return sum(node.op.get_byte_size() for node in (self.stored, self.scale, self.zero_point) if node)

    @property
    def is_transposed(self) -> bool:
        """Whether it is stored as [inputs, outputs], unlike a torch Linear's."""
        return self.reader.type == "MatMul" and not self.reader.op.get_attributes()["transpose_b"]

    @property
    def is_stack(self) -> bool:
        """Whether it has a matrix for each expert."""
        return self.reader.type in ("MatMul", "GroupedMatMul") and self.type.rank == 3

    @property
    def is_vector(self) -> bool:
        return self.reader.type not in _WEIGHT_INPUT

    def rounded(self) -> Rounded:
        """Return the stored codes, not yet decoded, with their scales and zero points."""
        codes = _view(self.stored)
        parts = (_floats(node) if node else None for node in (self.scale, self.zero_point))
        return Rounded(
            codes, *(x if x is None else x.reshape((1,) * (len(codes.shape) - x.ndim) + x.shape) for x in parts)
        )

    def dequantise(self) -> np.ndarray:
        """Return the values that the model computes with, as f32."""
        values = _view(self.stored).array().astype(np.float32)
        if self.zero_point:
            values -= _floats(self.zero_point)
        if self.scale:
            values *= _floats(self.scale)
        return values.reshape(self.type.shape)

    def steps(self) -> np.ndarray | None:
        """Return the scale of each output and each group of inputs of a quantised matrix, as [outputs, groups]."""
        if self.scale is None or self.type.rank != 2:
            return None
        stored, scales = _view(self.stored).shape, np.abs(_floats(self.scale))
        scales = scales.reshape((1,) * (len(stored) - scales.ndim) + scales.shape)
        outputs = self.type.shape[self.is_transposed]
        by_output = np.moveaxis(scales, -1, 0) if self.is_transposed else scales
        return np.broadcast_to(by_output, (outputs, *by_output.shape[1:])).reshape(outputs, -1)

    def __repr__(self) -> str:
        return f"<Weight {self.name}: {self.type}>"

    def _quantisation(self, shape: tuple[int, ...]) -> Quantisation:
        assert self.scale is not None
        scales, stored = _floats(self.scale), _view(self.stored).shape
        zero_points = _floats(self.zero_point) if self.zero_point else None
        padded = (1,) * (len(stored) - scales.ndim) + scales.shape
        if scales.size == 1:
            return Quantisation("per tensor", scales, zero_points)
        if len(stored) > len(shape):
            inner = max(axis for axis in range(1, len(stored)) if padded[axis] == 1)
            return Quantisation("grouped", scales, zero_points, inner - 1, stored[inner])
        return Quantisation("per axis", scales, zero_points, padded.index(max(padded)))


def find_weights(graph: Graph) -> dict[str, Weight]:
    """Return the weights by module path. A module's further weights are PATH:1, PATH:2."""
    found: dict[str, Weight] = {}
    for node in graph.nodes:
        # An encoder's table of positions is read by the input's length alone.
        is_table = node.role == "shape" and node.type == "Gather"
        if not is_table and (node.role != "data" or node.type not in _WEIGHT_INPUT):
            continue
        port = node.inputs[_WEIGHT_INPUT[node.type]]
        if port.node.role == "constant" and port.is_float and (parts := _decompression(port.node)):
            base = (node.module if graph.has_modules else None) or node.name
            name = next(name for i in range(len(found) + 1) if (name := f"{base}:{i}" if i else base) not in found)
            is_offset = (
                graph.model.has_rt_info([FROM_GGUF]) and parts[2] is not None and bool(np.ptp(_floats(parts[2])))
            )
            found[name] = Weight(name, node, port, *parts, is_offset)
    return found


def find_vectors(graph: Graph) -> dict[str, Weight]:
    """Return the constants that multiply each channel or add to it, as PATH.weight and PATH.bias."""
    found: dict[str, Weight] = {}
    for node in graph.nodes:
        if node.role != "data" or node.type not in _VECTOR_NAMES or len(node.data_inputs) != 1:
            continue
        port = next(port for port in node.inputs if port.node.role != "data")
        stored, dims = _before(port.node, "Convert", "Reshape", "Unsqueeze"), port.dims or ()
        if stored.type == "Constant" and port.is_float and sum(size != 1 for size in dims) == 1 and None not in dims:
            base = f"{(node.module if graph.has_modules else None) or node.name}.{_VECTOR_NAMES[node.type]}"
            name = next(name for i in range(len(found) + 1) if (name := f"{base}:{i}" if i else base) not in found)
            found[name] = Weight(name, node, port, stored, None, None)
    return found


def weights(model: Export | StrPath, weights: str | None = None) -> dict[str, Weight]:
    """Return a model's matrices and embeddings by module path. Each has a `type`, and `dequantise()`."""
    graph = Graph.read(find_export(model, weights).xml)
    if not (found := find_weights(graph)):
        raise OvdebugError(f"{graph.path} has no MatMul, embedding or convolution with constant weights.")
    return found


def compressed_with(graph: Graph, method: str) -> bool:
    """Whether NNCF says that it used a method, such as "gptq"."""
    path = ["nncf", "weight_compression", method]
    return graph.model.has_rt_info(path) and str(graph.model.get_rt_info(path).value) == "True"


def narrowest_weights(graph: Graph) -> str | None:
    """Return the narrowest type that a weight is stored in."""
    types = {Port(weight.stored, 0).element for weight in find_weights(graph).values()}
    return min(sorted(types), key=lambda name: element_type(name).bits, default=None)


def narrowest_float(node: Node) -> str:
    """Return the narrowest float type among the constants that an op reads directly."""
    constants = (n for n in upstream(node, lambda port: port.node.role != "data") if n.type == "Constant")
    types = [Port(constant, 0).element for constant in constants if Port(constant, 0).is_float]
    return min(types, key=lambda name: (element_type(name).bits, name != "bf16"), default="f32")


def _decompression(node: Node) -> tuple[Node, Node | None, Node | None] | None:
    """Match Reshape(Multiply(Subtract(stored, zero point), scale)), of which every op may be absent."""
    node, operands = _before(node, "Convert", "Reshape"), []
    for kind in ("Multiply", "Subtract"):
        operand = None
        if node.type == kind:
            first, second = (_before(port.node, "Convert") for port in node.inputs)
            swap = kind == "Multiply" and _size(second) > _size(first)
            node, operand = (second, first) if swap else (first, second)
        operands.append(operand)
    scale, zero_point = operands
    return (node, scale, zero_point) if all(n is None or n.type == "Constant" for n in (node, *operands)) else None


def _before(node: Node, *kinds: str) -> Node:
    while node.type in kinds:
        node = node.inputs[0].node
    return node


def _size(node: Node) -> int:
    return math.prod(size or 0 for size in Port(node, 0).dims or ())


def _view(constant: Node) -> View:
    # The tensor claims to be writable, but maps the file read-only: it never leaves this module uncopied.
    return as_view(constant.op.get_tensor_view())


def _floats(constant: Node) -> np.ndarray:
    return _view(constant).array().astype(np.float32)
