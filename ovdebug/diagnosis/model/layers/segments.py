"""What lies between a value and the values before it that the reference replaces: whose ops, and how precise."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ovdebug.diagnosis.findings import Op
from ovdebug.graph.ir import Graph, Node, Port, block, common_module, upstream
from ovdebug.graph.layers import Point
from ovdebug.graph.scaling import scaling_ports
from ovdebug.graph.weights import Weight, find_vectors, find_weights, narrowest_float

# These only move values, and export moves them between modules.
_LAYOUT = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Convert")


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """The ops that a point's own error comes from."""

    # The innermost module that holds them all.
    module: str
    quantised: tuple[Weight, ...]
    # The point that a lone quantised matrix multiplies, where the reference has it.
    operand: Point | None
    has_weights: bool
    # The narrowest float type among its constants.
    constants: str
    reads_cache: bool
    is_rotary: bool
    spans_blocks: bool
    # Whether it holds a FakeQuantize, which cuts off what lies outside its calibrated range.
    clips: bool
    ops: tuple[Op, ...]
    # The points that it starts from, and those of them whose factor per channel reaches its matrix or its end.
    sources: tuple[Point, ...]
    scaled_by: tuple[Point, ...]
    # The names of its matrices, norms and biases.
    weights: tuple[str, ...]
    # Whether it only multiplies value by value, as a gate does.
    is_product: bool
    # Where it sums experts: the name of the scores that chose them, and how many they choose.
    router: tuple[str, int] | None


def find_segments(graph: Graph, points: Collection[Point]) -> dict[Point, Segment]:
    """Return the segment of each point, given that all of these points are replaced."""
    by_port = {point.port: point for point in points}
    weights = {weight.reader: weight for weight in find_weights(graph).values()}
    vectors = {weight.reader: weight.name for weight in find_vectors(graph).values()}
    fed: set[Node] = set()
    for node in graph.nodes:
        if node.role == "data" and any(port in by_port or port.node in fed for port in node.inputs):
            fed.add(node)
    return {point: _segment(point, by_port, weights, vectors, fed, graph.has_modules) for point in points}


def _is_of_shapes(port: Port) -> bool:
    return port.node.role == "shape" and port.is_float


def _segment(
    point: Point,
    cut: Mapping[Port, Point],
    weights: Mapping[Node, Weight],
    vectors: Mapping[Node, str],
    fed: set[Node],
    has_modules: bool,
) -> Segment:
    nodes = list(upstream(point.port.node, lambda port: port.node.role == "data" and port not in cut))
    # The mask is computed from the inputs alone, far from the attention that it serves: it does not widen the blame.
    own = [node for node in nodes if node in fed and node.type not in _LAYOUT and not node.blurred]
    # Nor does what the router makes of its scores.
    choosers = (cut.get(node.inputs[0]) for node in nodes if node.type == "TopK")
    router = next((one.routing for one in choosers if one and one.routing), None)
    chooser = next((node.module for node in nodes if router and node.inputs[:1] == [router.port]), None)
    modules = [node.module for node in own if node.module is not None and (node.module != chooser or node in weights)]
    # A folded op belongs to a sibling of the module that it was given to.
    modules += [(node.module or "").rpartition(".")[0] for node in nodes if node.folded]
    tables = (table for node in nodes for table in upstream(node, _is_of_shapes) if table is not node)
    read = [weights[node] for node in dict.fromkeys([*nodes, *tables]) if node in weights]
    quantised = tuple(weight for weight in read if weight.type.quantisation)
    operand = None
    if (
        len(quantised) == 1
        and quantised[0].reader.type == "MatMul"
        and quantised[0].reader.module == point.layers[0].module
        and not (point.routing and any(node.type in ("Softmax", "Sigmoid") for node in nodes))
    ):
        port = quantised[0].reader.inputs[0]
        while port not in cut and port.node.type in ("Reshape", "Convert"):
            port = port.node.inputs[0]
        operand = cut.get(port)
    floats = [
        narrowest_float(n) for n in nodes if not (n in weights and weights[n].type.quantisation) and n.type != "Select"
    ]
    types = {node.type for node in nodes}
    start = read[0].reader.inputs[0] if len(read) == 1 and read[0].reader.type == "MatMul" else point.port
    reached = scaling_ports(start, lambda port: port in cut and port != point.port)
    return Segment(
        common_module([point.layers[0].module, *modules]) if has_modules else point.layers[0].module,
        quantised,
        operand,
        bool(read),
        next((name for name in floats if name not in ("f32", "f64")), "f32"),
        "ReadValue" in types,
        bool(types & {"Sin", "Cos"}),
        len({block(weight.reader.module or "") for weight in read}) > 1,
        "FakeQuantize" in types,
        () if has_modules else tuple(Op(node.name, node.type) for node in reversed(nodes) if node.type != "Parameter"),
        tuple({cut[port]: None for node in nodes for port in node.inputs if port in cut}),
        tuple(cut[port] for port in reached if port in cut and port != point.port),
        (*(weight.name for weight in read), *(vectors[node] for node in nodes if node in vectors)),
        types <= {"Multiply", "Convert"},
        (router.name, router.chosen) if router else None,
    )
