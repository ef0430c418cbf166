"""Which values pass a factor per channel on to which. AWQ moves scales along such paths."""

from collections.abc import Callable, Iterator

from ovdebug.graph.ir import Node, Port

_PASSING = (
    *("Multiply", "Convert", "Reshape", "Transpose", "Unsqueeze", "Squeeze", "Broadcast", "Concat"),
    *("Slice", "StridedSlice", "Split", "VariadicSplit"),
)
_VALUES = 2


def scaling_inputs(node: Node) -> list[Port]:
    """Return the inputs whose factors come out of this op again. A bias is taken to be scaled with its matrix."""
    if node.type == "ScaledDotProductAttention":
        return [node.inputs[_VALUES]]
    is_bias = node.type == "Add" and len(node.data_inputs) == 1
    return list(node.data_inputs) if node.type in _PASSING or is_bias else []


def scaling_ports(start: Port, stop: Callable[[Port], bool] = lambda _: False) -> Iterator[Port]:
    """Yield a value and those whose factors reach it, as far as the ones that `stop` accepts."""
    seen, pending = {start}, [start]
    while pending:
        yield (port := pending.pop())
        if not stop(port):
            pending += (fresh := [one for one in scaling_inputs(port.node) if one not in seen])
            seen.update(fresh)
