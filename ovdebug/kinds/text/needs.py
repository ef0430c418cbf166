"""How much of a prompt's layers is recorded, and whether memory and disk suffice, known before anything runs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ovdebug.checks.precision import bits
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.layers import Layer, choose, find_layers
from ovdebug.graph.states import find_states
from ovdebug.graph.weights import find_weights, narrowest_weights
from ovdebug.kinds import room
from ovdebug.references.reference import Reference
from ovdebug.runners.pytorch.language import STREAMED_ABOVE
from ovdebug.runners.sizes import bytes_per_token, free_space
from ovdebug.runners.window import Window, names_of, outline
from ovdebug.text import counted
from ovdebug.traces.patterns import EVERY_LAYER

# The tokens at the two ends of a long prompt, whose every layer is recorded. The first ones hold a model's huge values.
FIRST, LAST = 16, 32
# A prompt is long from so many tokens on, unless all its layers take few bytes anyway.
_LONG = 128
SMALL_TRACE = 64e6
# A prompt whose layers would take more bytes in one pass of the probe is read in pieces.
_PASS_BYTES = 1 << 30
# More of the middle at once would take memory, and be no faster.
MIDDLE_PIECE = 128
# Eager attention holds its scores, their masked copy and their softmax, and an MLP about as many of its widest value.
_COPIES = 3
# Where both sides together take no more, neither makes way for the other.
_ROOMY = 4e9


@dataclass(frozen=True, eq=False)
class Needs:
    """What diagnosing a language model takes, from the shapes in its IR."""

    graph: Graph

    @cached_property
    def piece(self) -> int:
        """How many tokens a pass of the probe may read."""
        return max(_PASS_BYTES // max(self._pass_bytes, 1), 16)

    @cached_property
    def blocks(self) -> int | None:
        return len({block(layer.name) for layer in self._layers} - {""}) or None

    def window(self, tokens: int, blocks: Sequence[str] = ()) -> Window | None:
        """Return what to record of a prompt, with these blocks whole. None is for every layer of every token."""
        is_short = tokens <= _LONG or tokens * self._token_bytes <= SMALL_TRACE
        if is_short or not (self.graph.has_modules and self.blocks):
            return None
        return Window(FIRST, LAST, names_of(self._outline(bool(blocks))), tuple(blocks))

    def is_costly(self, tokens: int) -> bool:
        """Whether each further reading of a prompt takes long: it is long, and the model is large."""
        return self._bytes_in_f32 > STREAMED_ABOVE and self.window(tokens) is not None

    def trace(self, tokens: int, steps: int, blocks: Sequence[str] = ()) -> int:
        """Return the bytes of a reference's trace."""
        if (window := self.window(tokens, blocks)) is None:
            return (tokens + steps) * self._token_bytes
        opened = [layer for layer in self._layers if block(layer.name) in blocks]
        outlined = bytes_per_token(layer.port for layer in {*self._outline(bool(blocks)), *opened})
        return len(window.middle(tokens)) * outlined + (FIRST + LAST + steps) * self._token_bytes

    def scratch(self, tokens: int, steps: int, blocks: Sequence[str] = ()) -> int:
        """An experiment stores the own errors beside the trace."""
        return 2 * self.trace(tokens, steps, blocks)

    def memory(self, tokens: int, reference: Reference | None) -> float:
        """Return the bytes that the larger side holds. Mapped files are left out: the system reads them again."""
        rows = min(tokens, self.piece, MIDDLE_PIECE if self.window(tokens) else tokens)
        cache, widest = tokens * self._cache_bytes, tokens * _COPIES * self._widest_bytes
        sides = [self._weight_bytes + 2 * cache + max(rows * self._pass_bytes, widest)]
        if reference is not None and self.is_rounded and self.window(tokens):
            # One block at a time has the reference's weights: as they are read, in the graph, and laid out anew.
            sides.append(3 * self._block_bytes_in_f32)
        if reference and not (reference.export or reference.trace):
            weights = self._bytes_in_f32 if self._bytes_in_f32 <= STREAMED_ABOVE else 0
            sides.append(weights + cache + widest + _COPIES * 4 * self._heads * tokens**2)
        return room.PROCESSES + max(sides)

    def require(self, tokens: int, steps: int, reference: Reference, lab: Lab) -> None:
        """Refuse what does not fit, and say what would. Else say what a large job takes."""
        memory, free = self.memory(tokens, reference), room.free_memory()
        if memory > free:
            ways = _shorter(tokens, lambda length: self.memory(length, reference) <= free)
            if self.memory(tokens, None) <= free:
                ways.append("give the model's own folder as --reference, which still checks the device and GenAI")
            elif bits(narrowest_weights(self.graph)) > 4 and self._weight_bytes > memory / 2:
                ways.append("export the model with int4 weights")
            room.require_memory(f"{counted(tokens, 'token')} of this model", memory, ways)
        lab.is_roomy = 2 * memory <= min(free, _ROOMY) and self.window(tokens) is None
        room.announce(lab, memory, 0 if reference.trace else self.require_scratch(tokens, steps, lab.scratch))

    def require_scratch(self, tokens: int, steps: int, scratch: Path, blocks: Sequence[str] = ()) -> int:
        if (needed := self.scratch(tokens, steps, blocks)) > (free := free_space(scratch)):
            ways = _shorter(tokens, lambda length: self.scratch(length, steps, blocks) <= free)
            ways += ["compare fewer steps with -n"] * (self.scratch(tokens, 1, blocks) <= free)
            room.require_scratch(counted(tokens, "token"), needed, scratch, ways)
        return needed

    def _outline(self, is_opened: bool) -> list[Layer]:
        """Where nothing is rounded and nothing is off, the model makes the reference's cache by itself."""
        return self._outlines[is_opened or self.is_rounded]

    @cached_property
    def _outlines(self) -> dict[bool, list[Layer]]:
        return {with_cache: outline(self.graph, self._named, with_cache) for with_cache in (False, True)}

    @cached_property
    def is_rounded(self) -> bool:
        return bits(narrowest_weights(self.graph)) < 32

    @cached_property
    def _named(self) -> list[Layer]:
        return find_layers(self.graph)

    @cached_property
    def _layers(self) -> list[Layer]:
        return choose(self._named, EVERY_LAYER)

    @cached_property
    def _token_bytes(self) -> int:
        return bytes_per_token([*(layer.port for layer in self._layers), *self.graph.outputs["logits"].inputs])

    @cached_property
    def _pass_bytes(self) -> int:
        return room.PASS_COPIES * bytes_per_token({layer.port for layer in self._layers})

    @cached_property
    def _widest_bytes(self) -> int:
        return max((bytes_per_token([layer.port]) for layer in self._layers if block(layer.name)), default=0)

    @cached_property
    def _cache_bytes(self) -> int:
        return bytes_per_token(state.written for state in find_states(self.graph) if not state.whole)

    @cached_property
    def _weight_bytes(self) -> int:
        return room.weight_bytes(self.graph)

    @cached_property
    def _bytes_in_f32(self) -> int:
        return room.bytes_in_f32(self.graph)

    @cached_property
    def _block_bytes_in_f32(self) -> int:
        sizes = Counter[str]()
        for weight in find_weights(self.graph).values():
            sizes[block(weight.name)] += 4 * weight.size * bool(block(weight.name))
        return max(sizes.values(), default=0)

    @cached_property
    def _heads(self) -> int:
        queries = [node.inputs[0] for node in self.graph.nodes if node.type == "ScaledDotProductAttention"]
        queries += [state.written for state in find_states(self.graph) if not state.whole]
        return max((port.dims[1] or 1 for port in queries if port.dims and len(port.dims) == 4), default=1)


def _shorter(tokens: int, fits: Callable[[int], bool]) -> list[str]:
    most = bisect_left(range(1, tokens), True, key=lambda length: not fits(length))
    return [f"shorten the prompt to {counted(most, 'token')}"] if most else []
