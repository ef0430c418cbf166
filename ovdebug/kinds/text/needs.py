"""How much of a prompt's layers is recorded, and whether memory and disk suffice, known before anything runs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ovdebug.checks.precision import bits
from ovdebug.files import gigabytes_in
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.layers import Layer, choose, find_layers
from ovdebug.graph.states import find_states
from ovdebug.graph.weights import Weight, find_weights, narrowest_weights
from ovdebug.models.references import Reference, Source
from ovdebug.runners.pytorch.language import STREAMED_ABOVE
from ovdebug.runners.sizes import NoRoom, bytes_per_token, free_space
from ovdebug.runners.window import Window, names_of, outline
from ovdebug.text import byte_size, counted
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

# The tokens at the two ends of a long prompt, whose every layer is recorded. The first ones hold a model's huge values.
FIRST, LAST = 16, 32
# A prompt is long from so many tokens on, unless all its layers take few bytes anyway.
_LONG = 128
SMALL_TRACE = 64e6
# A pass of the probe holds every layer of the tokens that it reads: its own values and the reference's, each in the
# plugin and outside. A prompt that would take more bytes is read in pieces.
_PASS_COPIES = 4
_PASS_BYTES = 1 << 30
# More of the middle at once would take memory, and be no faster.
MIDDLE_PIECE = 128
# What this process and a worker hold before any model: Python, OpenVINO, a tokenizer and torch.
_PROCESSES = 0.8e9
# Eager attention holds its scores, their masked copy and their softmax, and an MLP about as many of its widest value.
_COPIES = 3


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
        if isinstance(reference, Source):
            weights = self._bytes_in_f32 if self._bytes_in_f32 <= STREAMED_ABOVE else 0
            sides.append(weights + cache + widest + _COPIES * 4 * self._heads * tokens**2)
        return _PROCESSES + max(sides)

    def require(self, tokens: int, steps: int, reference: Reference, scratch: Path) -> str:
        """Refuse what does not fit, and say what would. Else return what it takes."""
        memory, free = self.memory(tokens, reference), free_memory()
        if memory > free:
            ways = _shorter(tokens, lambda length: self.memory(length, reference) <= free)
            if self.memory(tokens, None) <= free:
                ways.append("give the model's own folder as --reference, which still checks the device and GenAI")
            elif bits(narrowest_weights(self.graph)) > 4 and self._weight_bytes > memory / 2:
                ways.append("export the model with int4 weights")
            raise NoRoom(
                f"Diagnosing {counted(tokens, 'token')} of this model needs about {byte_size(memory)} of "
                f"memory, and {byte_size(free)} are available. {_sentence([*ways, 'close other programs'])} "
                f"To try it anyway, set OVDEBUG_MEMORY={memory / 1e9 + 1:.0f}."
            )
        if isinstance(reference, Trace):
            return f"This needs about {byte_size(memory)} of memory"
        disk = self.require_scratch(tokens, steps, scratch)
        return f"This needs about {byte_size(memory)} of memory and {byte_size(disk)} of scratch space"

    def require_scratch(self, tokens: int, steps: int, scratch: Path, blocks: Sequence[str] = ()) -> int:
        needed, free = self.scratch(tokens, steps, blocks), free_space(scratch)
        if needed <= free:
            return needed
        ways = ["point TMPDIR or TEMP at a larger disk"]
        ways += _shorter(tokens, lambda length: self.scratch(length, steps, blocks) <= free)
        ways += ["compare fewer steps with -n"] * (self.scratch(tokens, 1, blocks) <= free)
        raise NoRoom(
            f"Diagnosing {counted(tokens, 'token')} needs up to {byte_size(needed)} of scratch space, and "
            f"{scratch.parent} has {byte_size(free)} free. {_sentence(ways)}"
        )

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
        return _PASS_COPIES * bytes_per_token({layer.port for layer in self._layers})

    @cached_property
    def _widest_bytes(self) -> int:
        return max((bytes_per_token([layer.port]) for layer in self._layers if block(layer.name)), default=0)

    @cached_property
    def _cache_bytes(self) -> int:
        return bytes_per_token(state.written for state in find_states(self.graph) if not state.whole)

    @cached_property
    def _weights(self) -> list[Weight]:
        return list(find_weights(self.graph).values())

    @cached_property
    def _weight_bytes(self) -> int:
        """The CPU plugin lays each matrix out anew, and reads a table where it is."""
        return sum(weight.nbytes for weight in self._weights if weight.reader.type != "Gather")

    @cached_property
    def _bytes_in_f32(self) -> int:
        return 4 * sum({weight.stored: weight.size for weight in self._weights}.values())

    @cached_property
    def _block_bytes_in_f32(self) -> int:
        sizes = Counter[str]()
        for weight in self._weights:
            sizes[block(weight.name)] += 4 * weight.size * bool(block(weight.name))
        return max(sizes.values(), default=0)

    @cached_property
    def _heads(self) -> int:
        queries = [node.inputs[0] for node in self.graph.nodes if node.type == "ScaledDotProductAttention"]
        queries += [state.written for state in find_states(self.graph) if not state.whole]
        return max((port.dims[1] or 1 for port in queries if port.dims and len(port.dims) == 4), default=1)


def free_memory() -> float:
    import psutil  # A worker under another interpreter imports this module too, and may lack it.

    given = gigabytes_in("OVDEBUG_MEMORY")
    return psutil.virtual_memory().available if given is None else given


def _shorter(tokens: int, fits: Callable[[int], bool]) -> list[str]:
    most = bisect_left(range(1, tokens), True, key=lambda length: not fits(length))
    return [f"shorten the prompt to {counted(most, 'token')}"] if most else []


def _sentence(ways: Sequence[str]) -> str:
    text = ", or ".join(ways)
    return f"{text[0].upper()}{text[1:]}."
