"""Which kernels a compiled model runs, and which of the IR's ops each stands for."""

from dataclasses import dataclass
from typing import Any

# These are in the runtime graph, and compute nothing.
_IDLE = ("Input", "Output", "Result", "Const", "Data", "MutableData")
_NO_KERNEL = ("undef", "unknown")


@dataclass(frozen=True)
class Kernel:
    """`name` is None where the plugin only gives the op a view of its input."""

    name: str | None
    ops: tuple[str, ...]


def executed_kernels(compiled: Any) -> list[Kernel]:
    """Ask after an inference: with open shapes, kernels are chosen by then. The NPU does not tell."""
    try:
        nodes = compiled.get_runtime_model().get_ordered_ops()
    except RuntimeError:
        return []
    kernels = []
    for node in nodes:
        facts = {key: value.astype(str) for key, value in node.get_rt_info().items()}
        if facts.get("layerType") not in _IDLE and (name := facts.get("primitiveType")):
            ops = facts.get("originalLayersNames") or node.get_friendly_name()
            kernels.append(Kernel(None if name.startswith(_NO_KERNEL) else name, tuple(ops.split(","))))
    return kernels
