"""How large a recording will be, known before it starts."""

import math
import shutil
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.graph.ir import Graph, Port
from ovdebug.graph.language import require_language_model
from ovdebug.graph.layers import choose, find_layers
from ovdebug.text import byte_size
from ovdebug.traces.patterns import Patterns


class NoRoom(OvdebugError):
    """Memory or disk would not suffice."""


@dataclass(frozen=True, slots=True)
class TraceSize:
    """The bytes of the prompt's step, and of all steps if no stop token comes first."""

    prompt: int
    most: int

    def checked(self, folder: Path) -> str:
        """Refuse a folder that has no room even for the prompt; else say what the trace will take."""
        free = free_space(folder)
        if self.prompt > free:
            raise NoRoom(
                f"The trace needs {byte_size(self.prompt)} for the prompt alone, but {folder} has {byte_size(free)} "
                "free. Tap fewer layers, shorten the prompt, or choose another place."
            )
        return f"The trace will take up to {byte_size(self.most)}; {byte_size(free)} are free."


def free_space(folder: Path) -> int:
    """Return the bytes that are free where a folder is, or will be."""
    return shutil.disk_usage(next(path for path in folder.absolute().parents if path.exists())).free


def bytes_per_token(ports: Iterable[Port]) -> int:
    """Return what one token's values take in f32."""
    return 4 * sum(math.prod(size or 1 for size in port.dims or ()) for port in ports)


def estimate_trace(
    graph: Graph, taps: Patterns, prompt_length: int, max_steps: int, steps: Container[int] | None = None
) -> TraceSize:
    """Estimate a language model's trace from the shapes in its IR."""
    require_language_model(graph)
    token = bytes_per_token(layer.port for layer in choose(find_layers(graph), taps))
    logits = bytes_per_token(graph.outputs["logits"].inputs)
    first = prompt_length * token + logits
    first *= steps is None or 0 in steps
    later = max_steps - 1 if steps is None else sum(step in steps for step in range(1, min(max_steps, 1 << 20)))
    return TraceSize(first, first + later * (token + logits))
