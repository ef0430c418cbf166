"""Whether memory and disk suffice for a diagnosis of any kind, known before anything runs.

The estimate counts what the processes own, and not mapped files, which the system can read again. It is for the CPU,
where the IR's layers are judged whatever the device. It can be a little too low, so a job that barely fits may still
run out. The scratch space is that of one reference: a further one, such as the IR in f32 for its own run in 16 bits, is
checked when its turn comes. In a chat, a later turn is estimated once the earlier replies are known. Of another
pipeline, the weights are counted first, and each IR's layers once its inputs are known. Layers whose size depends on
values are not counted.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ovdebug.experiments.lab import Lab
from ovdebug.files import gigabytes_in
from ovdebug.graph.ir import Graph
from ovdebug.graph.weights import find_weights
from ovdebug.runners.probe import float_points
from ovdebug.runners.sizes import NoRoom, free_space
from ovdebug.text import byte_size

# What this process and a worker hold before any model: Python, OpenVINO, a tokenizer and torch.
PROCESSES = 0.8e9
# A pass of the probe holds every layer: its own values and the reference's, each in the plugin and outside.
PASS_COPIES = 4
# From so many bytes of memory or of disk on, a user is told before.
_LARGE = 2e9


def weight_bytes(graph: Graph) -> int:
    """The CPU plugin lays each matrix out anew, and reads a table where it is."""
    return sum(weight.nbytes for weight in find_weights(graph).values() if weight.reader.type != "Gather")


def bytes_in_f32(graph: Graph) -> int:
    return 4 * sum({weight.stored: weight.size for weight in find_weights(graph).values()}.values())


def require_for_models(lab: Lab, irs: Sequence[Path], with_original: bool) -> None:
    """A pipeline holds all its models at once, and so does the original, in f32."""
    measure = bytes_in_f32 if with_original else weight_bytes
    memory = PROCESSES + sum(measure(Graph.read(xml)) for xml in irs)
    require_memory("this model", memory, ["leave --reference out, which still checks the device"] * with_original)
    announce(lab, memory, 0)


def require_for_layers(lab: Lab, xml: Path, inputs: Mapping[str, np.ndarray], passes: int) -> None:
    """Count the layers whose size follows from the inputs' shapes."""
    graph = Graph.read(xml)
    ports, weights = [point.port for point in float_points(graph)], weight_bytes(graph)
    with suppress(RuntimeError):  # Running it says what is wrong with the inputs.
        graph.model.reshape({graph.inputs[x].op.output(0): [*inputs[x].shape] for x in graph.inputs if x in inputs})
    shapes = [port.output.get_partial_shape() for port in ports]
    layers = sum(4 * math.prod(shape.to_shape()) for shape in shapes if shape.is_static)
    memory, disk = PROCESSES + weights + PASS_COPIES * layers, 2 * layers * passes
    require_memory(f"{xml.name} on these inputs", memory, ["give smaller inputs"])
    require_scratch(f"{xml.name} on these inputs", disk, lab.scratch, ["give smaller inputs"])
    announce(lab, memory, disk)


def require_memory(what: str, needed: float, ways: Sequence[str]) -> None:
    if needed > (free := free_memory()):
        raise NoRoom(
            f"Diagnosing {what} needs about {byte_size(needed)} of memory, and {byte_size(free)} are available. "
            f"{_sentence([*ways, 'close other programs'])} To try it anyway, set OVDEBUG_MEMORY={needed / 1e9 + 1:.0f}."
        )


def require_scratch(what: str, needed: float, scratch: Path, ways: Sequence[str]) -> None:
    if needed > (free := free_space(scratch)):
        raise NoRoom(
            f"Diagnosing {what} needs up to {byte_size(needed)} of scratch space, and {scratch.parent} has "
            f"{byte_size(free)} free. {_sentence(['point TMPDIR or TEMP at a larger disk', *ways])}"
        )


def announce(lab: Lab, memory: float, disk: float) -> None:
    if max(memory, disk) > _LARGE:
        space = f" and up to {byte_size(disk)} of scratch space" if disk else ""
        lab.announce(f"This needs about {byte_size(memory)} of memory{space}")


def free_memory() -> float:
    import psutil  # A worker under another interpreter imports this module too, and may lack it.

    given = gigabytes_in("OVDEBUG_MEMORY")
    return psutil.virtual_memory().available if given is None else given


def _sentence(ways: Sequence[str]) -> str:
    text = ", or ".join(ways)
    return f"{text[0].upper()}{text[1:]}."
