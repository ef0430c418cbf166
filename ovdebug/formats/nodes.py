"""Naming the tensors that a plugin dumped, so that they pair across plugins and with our traces.

A dump knows only its node's name. It gets a module's path where that node is known to end the module, and where the
plugin is not thought to have folded the next operation into it. Every other tensor keeps its node's name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# `__module.<path>/aten::<operation>/<node>`, as it reads in a file name.
_EXPORTED = re.compile(r"__module\.(.+?)_(?:aten|prim|ov_ext)__(.+)")
_BLOCK = re.compile(r".+\.\d+")
_LINEAR_KINDS = ("fullyconnected", "matmul", "gemm")
_LINEAR_ENDS = ("linear_MatMul", "linear_Add")
_ACTIVATIONS = ("silu_Swish", "gelu_Gelu", "relu_Relu")
# What follows a linear module, by its usual names. A plugin can fold that into the module's node.
_BEFORE_RESHAPE = ("q_proj", "k_proj", "v_proj", "qkv_proj", "query", "key", "value", "lm_head")
_BEFORE_ACTIVATION = ("gate_proj", "fc1")
_BEFORE_ELEMENTWISE = {"up_proj": "mul_Multiply", "o_proj": "add_Add", "out_proj": "add_Add"}
_BEFORE_ELEMENTWISE |= dict.fromkeys(("down_proj", "fc2"), "add_Add_1")


@dataclass(frozen=True, slots=True)
class DumpedPort:
    """One dumped input or output of a node. `graph` tells apart nodes of the same name."""

    path: Path
    plugin: str
    step: int
    kind: str
    node: str
    port: str
    graph: str
    order: int = 0

    @property
    def name(self) -> str:
        return node_key(self.node) + ("" if self.port == "out0" else f":{self.port}")


def node_key(name: str) -> str:
    """Return what both plugins' file names keep of a node's name."""
    return re.sub(r"[\\/ :-]", "_", name)


def name_ports(ports: Sequence[DumpedPort]) -> list[str]:
    """Return a distinct name for each port of one iteration."""
    modules: dict[str, set[str]] = defaultdict(set)
    for port in ports:
        if match := _EXPORTED.fullmatch(node_key(port.node)):
            modules[match[1]].add(match[2])
    # Such a node's consumer reads integers where the module reads floats.
    quantised = any(port.kind.lower().replace("_", "") == "dynamicquantize" for port in ports)
    names = [_module_name(port, modules, quantised) or port.name for port in ports]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{port.graph}_{port.kind}_{port.name}"
        for name, port in zip(names, ports, strict=True)
    ]


def _module_name(port: DumpedPort, modules: dict[str, set[str]], quantised: bool) -> str | None:
    match = _EXPORTED.fullmatch(node_key(port.node))
    if match is None:
        return None
    module, operation = match.groups()
    kind = port.kind.lower().replace("_", "")
    is_linear = operation in _LINEAR_ENDS and kind.startswith(_LINEAR_KINDS)
    is_norm = kind in ("rms", "rmsnorm") and operation == "mul_Multiply_1" and module.endswith("norm")
    if port.port == "in0":
        return f"{module}:input" if is_norm or (is_linear and not quantised) else None
    if port.port != "out0":
        return None
    if operation in _LINEAR_ENDS:
        has_bias_node = operation == "linear_MatMul" and "linear_Add" in modules[module]
        ends = (is_linear or kind in ("add", "eltwise")) and not has_bias_node and _stands_alone(port, module, modules)
    elif operation in _ACTIVATIONS:
        # An activation in a module of its own, and not one step of a larger module.
        ends = "act" in module.rpartition(".")[2] and _has_run(port, module, modules, "mul_Multiply")
    elif operation == "add_Add_1":
        ends = bool(_BLOCK.fullmatch(module)) and modules[module] <= {"add_Add", "add_Add_1"}
    else:
        ends = is_norm or (operation == "embedding_Gather" and modules[module] <= {operation, "embedding_Convert"})
    return module if ends else None


def _stands_alone(port: DumpedPort, module: str, modules: dict[str, set[str]]) -> bool:
    parent, _, leaf = module.rpartition(".")
    if leaf in _BEFORE_ACTIVATION:
        siblings = (operations for other, operations in modules.items() if other.startswith(f"{parent}."))
        return any(operations.intersection(_ACTIVATIONS) for operations in siblings)
    if leaf in _BEFORE_ELEMENTWISE:
        return _has_run(port, module, modules, _BEFORE_ELEMENTWISE[leaf])
    return leaf in _BEFORE_RESHAPE


def _has_run(port: DumpedPort, module: str, modules: dict[str, set[str]], follower: str) -> bool:
    """Whether an operation on two tensors stayed a node of its own. Only the GPU plugin folds those in."""
    block = _BLOCK.match(module)
    if port.plugin != "GPU" or block is None:
        return True
    if any(follower in modules.get(owner, ()) for owner in (block[0], module.rpartition(".")[0])):
        return True
    # A dump of whole blocks has their norms, so there a missing node was folded in. Chosen layers say nothing.
    return not any(other.startswith(f"{block[0]}.") and other.endswith("norm") for other in modules)
