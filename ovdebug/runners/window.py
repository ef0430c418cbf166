"""Recording a long prompt: every layer at its two ends, and only the outline of the model in its middle."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ovdebug.graph.ir import Graph, block, upstream
from ovdebug.graph.layers import Layer
from ovdebug.graph.states import find_states
from ovdebug.traces.event import Event, Hook


@dataclass(frozen=True)
class Window:
    """A prompt's `first` and `last` tokens keep every layer. Its middle keeps the `outline` and some `blocks`."""

    first: int
    last: int
    outline: tuple[str, ...]
    blocks: tuple[str, ...] = ()

    def middle(self, prompt_length: int) -> range:
        return range(self.first, max(prompt_length - self.last, self.first))

    def keeps(self, name: str) -> bool:
        return block(name) in self.blocks or name in self.outline

    def applied_to(self, hook: Hook) -> Hook:
        """Return a hook that passes events on without the rows that are not kept."""

        def trim(event: Event) -> None:
            length = len(event.positions or ())
            # A head that ran for the last tokens only may be as wide as the prompt is long.
            shape, middle = event.array.shape, self.middle(length)
            leading = shape[:-1] if shape[-2:-1] == (self.last,) else shape
            if middle and event.kind == "layer" and length in leading and not self.keeps(event.name):
                rows = slice(middle.start, middle.stop)
                event = replace(event, array=np.delete(event.array, rows, leading.index(length)))
            hook(event)

        return trim


def outline(graph: Graph, named: Iterable[Layer], with_cache: bool) -> list[Layer]:
    """Return each block's output and routing, and what comes before and after the blocks, but for the head.

    `with_cache` adds what the cache is made of. The last tokens' attention then reads the reference's keys and values,
    and is not charged with the errors of the projections in the middle.
    """
    layers = [layer for layer in named if layer.kind == "layer" and not layer.shared]
    matrices = [node.index for node in graph.nodes if node.type == "MatMul" and node.role == "data"]
    end = max(max(matrices, default=0) - 1, *(layer.port.node.index for layer in layers if block(layer.name)))
    outer = [layer for layer in layers if not block(layer.name) and layer.port.node.index <= end]
    ports = {layer.port for layer in outer} | {x.port for x in layers if x.chosen or block(x.name) == x.name}
    cut = {layer.port for layer in layers}
    for state in find_states(graph) if with_cache else ():
        feeding = upstream(state.written.node, lambda port: port.node.role == "data" and port not in cut)
        read = [state.written] if state.written in cut else [port for node in feeding for port in node.inputs]
        ports.update(cut.intersection(read))
    return [layer for layer in layers if layer.port in ports]


def names_of(layers: Iterable[Layer]) -> tuple[str, ...]:
    """Return the names under which a reference may have these layers."""
    return tuple(name for layer in layers for name in (layer.name, layer.wrapped) if name)
