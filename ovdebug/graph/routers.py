"""The routers of a mixture of experts: where a token's experts are chosen, and what lies up to their sum."""

from collections import Counter
from dataclasses import dataclass

from ovdebug.graph.ir import Graph, Node, Port, ancestry, block, upstream, within
from ovdebug.traces.patterns import routing_name

_SUMS = ("ReduceSum", "ScatterElementsUpdate", "ScatterNDUpdate")


@dataclass(frozen=True, eq=False)
class Router:
    """Each token goes to the `chosen` experts with the highest `scores`. `mixture` is the module that holds them all.

    The values `within` have a row for each expert or for each choice, in an order that is the exporter's own.
    """

    name: str
    scores: Port
    chosen: int
    mixture: str
    within: frozenset[Node]


def find_routers(graph: Graph) -> list[Router]:
    """A router is a TopK of a fixed size, in a block of a language model, whose indices are read."""
    routers, calls = [], Counter[str]()
    for node in graph.nodes if graph.is_stateful else ():
        if node.type != "TopK" or node.role != "data" or not (where := block(node.module or "")):
            continue
        scores, chosen = node.inputs[0], (Port(node, 0).dims or (None,))[-1]
        if not (scores.is_float and chosen and node.inputs[1].node.role == "constant"):
            continue
        calls[where] += 1
        if Port(node, 1).readers and (experts := (scores.dims or (None,))[-1]):
            mixture = next((path for path in reversed(ancestry(node.module or "")) if len(path) > len(where)), where)
            inside = _chosen_by(node, mixture) | _stacked(graph, mixture, experts)
            routers.append(Router(routing_name(where, calls[where] - 1), scores, chosen, mixture, frozenset(inside)))
    return routers


def _chosen_by(choice: Node, mixture: str) -> set[Node]:
    """Return the ops from a choice up to the sum of the experts, which has the width of the router's input again."""
    product = next((n for n in upstream(choice, lambda port: port.node.role == "data") if n.type == "MatMul"), None)
    width = (product.inputs[0].dims or (None,))[-1] if product else None
    found, pending = {choice}, [choice]
    while pending:
        for reader in (reader for port in pending.pop().outputs for reader in port.readers):
            is_sum = reader.type in _SUMS and (Port(reader, 0).dims or (None,))[-1] == width
            if reader not in found and within(reader.module, mixture) and not is_sum:
                found.add(reader)
                pending.append(reader)
    return found


def _stacked(graph: Graph, mixture: str, experts: int) -> set[Node]:
    """Return the ops that run every expert on every token."""
    own = (node for node in graph.nodes if node.role == "data" and within(node.module, mixture))
    return {node for node in own if len(dims := Port(node, 0).dims or ()) > 2 and dims[0] == experts}
