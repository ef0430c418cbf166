"""What a language model carries from step to step: its KV cache, and the states of recurrent and convolution layers."""

import re
from dataclasses import dataclass

from ovdebug.graph.ir import ROOT, Graph, Node, Port, block, upstream
from ovdebug.traces.patterns import KV_PARTS, kv_name

_BY_BLOCK = re.compile(r"past_key_values\.(\d+)\.(?:decoder\.)?(key|value)")
# A hybrid counts each kind of state by itself, so these numbers are not those of the blocks.
_BY_KIND = re.compile(r"cache_params\.past\.(key|value|conv|ssm)\.(\d+)")
_PARTS = {"ssm": "recurrent"}


@dataclass(frozen=True, slots=True)
class State:
    """`written` is what a pass adds to it. A `whole` state has no token axis, and each pass replaces it."""

    name: str
    variable: str
    written: Port
    module: str
    whole: bool


def find_states(graph: Graph) -> list[State]:
    states = []
    for node in graph.nodes:
        if node.type != "Assign" or not (known := _place(variable := node.op.get_variable_id())):
            continue
        number, part, counts_blocks = known
        if (written := _appended(node) if part in KV_PARTS else node.inputs[0]) is None:
            continue
        module = written.node.module or ROOT
        if not counts_blocks and block(module):
            number = int(block(module).rpartition(".")[2])
        states.append(State(kv_name(number, part), variable, written, module, part not in KV_PARTS))
    return states


def is_hybrid(graph: Graph) -> bool:
    """Whether some layers keep a state that is no KV cache."""
    return any(state.whole for state in find_states(graph))


def is_cache(variable: str) -> bool:
    """Whether a variable holds keys or values."""
    return (known := _place(variable)) is not None and known[1] in KV_PARTS


def _place(variable: str) -> tuple[int, str, bool] | None:
    if match := _BY_BLOCK.match(variable):
        return int(match[1]), match[2], True
    return (int(match[2]), _PARTS.get(match[1], match[1]), False) if (match := _BY_KIND.match(variable)) else None


def _appended(assign: Node) -> Port | None:
    join = next((n for n in upstream(assign, lambda port: port.node.role == "data") if n.type == "Concat"), None)
    return join.inputs[1] if join is not None and len(join.inputs) == 2 else None
