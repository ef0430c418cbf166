"""The places in a graph that have a name: module outputs and inputs, routers' scores, and states."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ovdebug.checks.judge import is_whole_state
from ovdebug.graph.ir import ROOT, Graph, Node, Port, ancestry, block, upstream, within
from ovdebug.graph.routers import Router, find_routers
from ovdebug.graph.states import find_states
from ovdebug.traces.event import Kind
from ovdebug.traces.patterns import EVERY_LAYER, INPUT_SUFFIX, Patterns, as_patterns, matches, select

_MOVING = ("Gather", "Concat", "Unsqueeze", "Broadcast", "Reshape", "Transpose", "Convert")


@dataclass(frozen=True, slots=True)
class Layer:
    """A named value. `module` computes it. `**` leaves `shared` names out, such as a value's second."""

    name: str
    port: Port
    module: str
    shared: bool = False
    kind: Kind = "layer"
    # Its name with the IR's wrapper, which patterns and traces may have.
    wrapped: str | None = None
    # Of a router's scores: how many experts they choose.
    chosen: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Point:
    """One value with all its chosen names, innermost first: a block's MLP ends where its last projection does."""

    port: Port
    layers: tuple[Layer, ...]
    element: str
    dims: tuple[int | None, ...] | None

    @property
    def token_axis(self) -> int | None:
        """The axis that counts tokens: the second open one, or the first where the batch is folded into it."""
        open_axes = [axis for axis, size in enumerate(self.dims or ()) if size is None]
        return open_axes[min(len(open_axes), 2) - 1] if open_axes and not self.is_whole_state else None

    @property
    def is_whole_state(self) -> bool:
        return any(layer.kind == "state" and is_whole_state(layer.name) for layer in self.layers)

    @property
    def routing(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.chosen), None)


def find_layers(graph: Graph) -> list[Layer]:
    """Return every named value of a graph, in the order of execution."""
    layers = _module_layers(graph) if graph.has_modules else _node_layers(graph)
    layers = _with_routers(layers, find_routers(graph))
    layers = [replace(layer, wrapped=graph.wrapper + layer.name) for layer in layers] if graph.wrapper else layers
    layers += [Layer(state.name, state.written, state.module, kind="state") for state in find_states(graph)]
    return sorted(layers, key=lambda layer: layer.port.node.index)


def choose(layers: Sequence[Layer], patterns: Patterns) -> list[Layer]:
    """Return the layers that the patterns select. A pattern that selects none is an error."""
    wanted = as_patterns(patterns)
    unmatched = (pattern for pattern in wanted if not any(matches(layer.name, [pattern]) for layer in layers))
    if any(layer.wrapped and matches(layer.wrapped, [pattern]) for pattern in unmatched for layer in layers):
        layers = [replace(layer, name=layer.wrapped or layer.name) for layer in layers]
    chosen = set(select(wanted, [layer.name for layer in layers]))
    specific = [pattern for pattern in wanted if pattern not in EVERY_LAYER]
    return [layer for layer in layers if layer.name in chosen and (not layer.shared or matches(layer.name, specific))]


def choose_among(graphs: dict[str | None, Graph], taps: Sequence[str]) -> dict[str | None, list[Layer]]:
    """Apply each pattern to every model, or to one when it starts with `model/`. It must match in at least one."""
    layers = {label: find_layers(graph) if taps else [] for label, graph in graphs.items()}
    if None in layers:
        return {None: choose(layers[None], taps)}
    plain = [layer.name for found in layers.values() for layer in found]
    select(taps, plain + [f"{label}/{layer.name}" for label, found in layers.items() for layer in found])
    chosen: dict[str | None, list[Layer]] = {}
    for label, found in layers.items():
        own = [pattern.removeprefix(f"{label}/") for pattern in taps]
        chosen[label] = choose(
            found, [p for p in own if p in EVERY_LAYER[1:] or any(matches(x.name, [p]) for x in found)]
        )
    return chosen


def group(layers: Iterable[Layer], also: Iterable[Layer] = ()) -> list[Point]:
    """Gather layers by the value that they name. The values of `also` become points without adding a name."""
    by_port: dict[Port, list[Layer]] = {layer.port: [] for layer in also}
    for layer in layers:
        by_port.setdefault(layer.port, []).append(layer)
    points = (Point(port, tuple(names), port.element, port.dims) for port, names in by_port.items())
    return sorted(points, key=lambda point: (point.port.node.index, point.port.number))


def _with_routers(layers: list[Layer], routers: Sequence[Router]) -> list[Layer]:
    """What lies between a router and the sum of its experts is not as the original has it, so `**` leaves it out."""
    inside, mixtures = {node for router in routers for node in router.within}, {one.mixture for one in routers}
    ends = {layer.port for layer in layers if layer.name in mixtures}
    layers = [replace(x, shared=True) if x.port.node in inside and x.port not in ends else x for x in layers]
    return layers + [Layer(x.name, x.scores, x.scores.node.module or x.mixture, chosen=x.chosen) for x in routers]


def _module_layers(graph: Graph) -> list[Layer]:
    exits: dict[str, list[Port]] = {}
    entries: dict[str, list[Port]] = {}
    owned = [node for node in graph.nodes if node.role == "data" and node.module is not None]
    for node in owned:
        for port in node.outputs:
            readers = [reader for reader in port.readers if reader.type != "Assign"]
            if not readers or not port.is_float or node.blurred:
                continue
            for module in ancestry(node.module or ROOT):
                if any(not within(reader.module, module) for reader in readers):
                    exits.setdefault(module, []).append(port)
            for reader in readers:
                if reader.module and not within(node.module, reader.module):
                    entries.setdefault(reader.module, []).append(port)
    parents = {parent for module in exits for parent in ancestry(module)[1:]}
    layers = []
    for module in sorted(exits, key=lambda path: -path.count(".")):
        if _is_container(module, exits):
            continue
        # What else leaves a parent is a value that tracing shared among blocks, such as the rotary table.
        ports = exits[module][-1:] if module in parents else sorted(exits[module], key=_call_order)
        layers += [Layer(f"{module}:{i}" if i else module, port, module) for i, port in enumerate(ports)]
    named = {layer.port for layer in layers}
    for module, ports in entries.items():
        if module in exits and module not in parents and len(set(ports)) == 1 and _alike(ports[0], exits[module][0]):
            shared = ports[0] in named
            owner = next((p for p in ancestry(module)[1:] if not _is_container(p, exits)), ROOT)
            layers.append(
                Layer(module + INPUT_SUFFIX, ports[0], owner if shared else ports[0].node.module or ROOT, shared)
            )
            named.add(ports[0])
    return layers


def _is_container(module: str, modules: dict[str, list[Port]]) -> bool:
    """A list of blocks is in every path, but is never called."""
    return f"{module}.0" in modules or f"{module}.1" in modules


def _alike(entry: Port, exit: Port) -> bool:
    """Export may move a parent's transpose into a module, whose input is then not the one that PyTorch saw."""
    open_axes = [[size is None for size in port.dims or ()] for port in (entry, exit)]
    return len(open_axes[0]) != 4 or len(open_axes[1]) != 4 or open_axes[0] == open_axes[1]


def _call_order(port: Port) -> tuple[int, int, int]:
    """Tables for several kinds of block are made in no fixed order, so they count as the blocks come."""
    blocks = [] if block(port.node.module or "") else [block(reader.module or "") for reader in port.readers]
    first = min((int(one.rpartition(".")[2]) for one in blocks if one), default=0)
    inside = upstream(port.node, lambda source: source.node.role == "data" and source.node.module == port.node.module)
    return first, next((node.call_number for node in inside if node.call_number is not None), 0), port.node.index


def _node_layers(graph: Graph) -> list[Layer]:
    layers: dict[str, Layer] = {}
    fragile = inside_attention(graph)
    for node in filter(computes, graph.nodes):
        for port in node.outputs:
            name = f"{node.name}:{port.number}" if port.number else node.name
            name = f"{name}@{node.index}" if name in layers else name
            layers[name] = Layer(name, port, node.name, shared=node in fragile)
            for alias in sorted(port.output.get_names()):
                layers.setdefault(alias, Layer(alias, port, node.name, shared=True))
    return list(layers.values())


def inside_attention(graph: Graph) -> set[Node]:
    """Return the ops that only move the KV cache or make the mask. Some graphs run only while those stay fused."""
    found: set[Node] = set()
    mask = {graph.inputs.get("attention_mask")} if graph.is_stateful else set()
    for node in graph.nodes:
        sources = {port.node for port in node.data_inputs}
        if node.type == "ReadValue" or (node.type in _MOVING and (sources & found) - mask):
            found.add(node)
        elif sources and sources <= mask:
            mask.add(node)
    return found | {node for node in mask if node}


def outer_modules(graph: Graph) -> list[Layer]:
    """Return each block's own modules. A tap within one could keep a plugin's rewriting from finding its ops."""
    own = (
        x
        for x in find_layers(graph)
        if x.kind == "layer" and not (x.shared or x.chosen or x.name.endswith(INPUT_SUFFIX))
    )
    return [x for x in own if not block(x.name) or x.name.removeprefix(block(x.name)).count(".") <= 1]


def computes(node: Node) -> bool:
    return node.role == "data" and node.type not in ("Parameter", "Result", "ReadValue", "Assign")
