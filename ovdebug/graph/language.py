"""The parts that every exported language model has: its inputs, its head and its cache."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovdebug.errors import OvdebugError
from ovdebug.graph.ir import Graph, Node, Port
from ovdebug.graph.states import find_states
from ovdebug.text import listing

STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "beam_idx", "token_type_ids")
# The inputs that grow with the tokens, each with the axis that counts them.
TOKEN_AXES = dict.fromkeys(("input_ids", "attention_mask", "position_ids", "token_type_ids", "cache_position"), -1) | {
    "inputs_embeds": 1
}
# A copy with fixed shapes has at least so many tokens.
SHORTEST_COPY = 64
# Under paged attention, GenAI lists here the tokens whose logits it needs.
SAMPLED = "sampled_tokens_indices"
# What may stand between the head's MatMul and the logits for GenAI to compute the last token only.
_SLICEABLE_TAILS: tuple[list[str], ...] = ([], ["Add"], ["Multiply", "Tanh", "Divide"])


def require_language_model(graph: Graph) -> None:
    """Refuse an IR that cannot be run token by token."""
    is_generator, unfed = "input_ids" in graph.inputs and "logits" in graph.outputs, {*graph.inputs} - {*STEP_INPUTS}
    if is_generator and graph.is_stateful and unfed == {"cache_position"}:
        raise OvdebugError(
            f"GenAI cannot run {graph.path}: it takes cache_position, as plain Mamba does, and LLMPipeline does not "
            "feed that. Run it with optimum-intel's OVModelForCausalLM."
        )
    if not is_generator or unfed:
        raise OvdebugError(
            f"{graph.path} is not a text-generation model: it takes {listing(list(graph.inputs))} and gives "
            f"{listing(list(graph.outputs))}. Run it with `--input NAME=FILE`, or give its whole folder."
        )
    if not graph.is_stateful:
        raise OvdebugError(f"{graph.path} keeps no KV cache. Export it with `--task text-generation-with-past`.")


def reads_positions(graph: Graph) -> bool:
    """Whether `position_ids` is an input that some op takes."""
    return "position_ids" in graph.inputs and bool(Port(graph.inputs["position_ids"], 0).readers)


def vocabulary_size(graph: Graph) -> int | None:
    """Return how many logits a token gets, where the IR says."""
    return (graph.outputs["logits"].inputs[0].dims or (None,))[-1]


def language_inputs(ids: Sequence[int], start: int) -> dict[str, np.ndarray]:
    """Return every input that a model may need to append these tokens to `start` cached ones."""
    end = start + len(ids)
    return {
        "input_ids": np.array([ids], np.int64),
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(start, end, dtype=np.int64)[None],
        "token_type_ids": np.zeros((1, len(ids)), np.int64),
        "beam_idx": np.zeros(1, np.int32),
    }


def fed_length(feed: Mapping[str, np.ndarray]) -> int:
    """Return how many tokens a pass appends, as ids or as embeddings."""
    return feed["inputs_embeds" if "inputs_embeds" in feed else "input_ids"].shape[1]


def one_more(feed: Mapping[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
    """Return the inputs that append the last token of a pass once more, to `length` cached ones."""
    following = {"attention_mask": np.ones((1, length + 1), np.int64)}
    following |= {name: feed[name][:, -1:] for name in ("input_ids", "inputs_embeds", "token_type_ids") if name in feed}
    following |= {name: feed[name][..., -1:] + 1 for name in ("position_ids", "cache_position") if name in feed}
    return {name: following.get(name, values) for name, values in feed.items()}


def sliceable_head(graph: Graph, tapped: Iterable[Port]) -> Node | None:
    """Return the head's MatMul, where GenAI would slice its input and nothing from there to the logits is tapped."""
    path = [graph.outputs["logits"].inputs[0].node] if "logits" in graph.outputs else []
    while path and path[-1].type != "MatMul" and path[-1].inputs and len(path) < 4:
        path.append(path[-1].inputs[0].node)
    if not path or path[-1].type != "MatMul" or [node.type for node in path[:-1]] not in _SLICEABLE_TAILS:
        return None
    is_tapped = any(port.node in path for port in tapped)
    return path[-1] if len(path[-1].inputs[0].dims or ()) == 3 and not is_tapped else None


def slice_head(head: Node, rows: int = 1) -> None:
    """Compute logits for the last tokens only. For one, this is GenAI's own slice."""
    start, stop, step = (-1, -2, -1) if rows == 1 else (-rows, np.iinfo(np.int32).max, 1)
    last = ops.slice(head.op.input_value(0), *(np.array([value]) for value in (start, stop, step, 1)))
    head.op.input(0).replace_source_output(last.output(0))


def fixed_copy(graph: Graph, shapes: Mapping[str, Sequence[int]], tokens: int) -> Any:
    """Return a model without a cache, whose inputs have these shapes, or else one row of so many tokens."""
    is_decoder = graph.is_stateful and "logits" in graph.outputs
    model = without_cache(graph, ops.parameter([1], ov.Type.i32)) if is_decoder else graph.model
    for index, (name, node) in enumerate(graph.inputs.items()):
        dims = Port(node, 0).dims or ()
        guessed = [
            size or (tokens if axis and axis == len(dims) - 1 - (dims[-1] is not None) else 1)
            for axis, size in enumerate(dims)
        ]
        model.get_parameters()[index].set_partial_shape(ov.PartialShape([*shapes.get(name, guessed)]))
    model.validate_nodes_and_infer_types()
    return model


def without_cache(graph: Graph, last: Any) -> Any:
    """Return the model as one that reads a whole sequence at once, and gives the logits of the row `last`."""
    writes = {state.written for state in find_states(graph) if not state.whole}
    for node in graph.nodes:
        if node.type == "ReadValue" and not node.inputs:
            raise OvdebugError(f"{graph.path} has state that is not a KV cache, so it has no static-shape copy.")
        if node.type == "ReadValue" or (node.type == "Concat" and node.inputs[-1] in writes and len(node.inputs) == 2):
            source = node.op.input_value(len(node.inputs) - 1)
            for target in node.op.output(0).get_target_inputs():
                target.replace_source_output(source)
    result = graph.outputs["logits"].op
    result.input(0).replace_source_output(ops.gather(result.input_value(0), last, np.int32(1)).output(0))
    return ov.Model(graph.model.get_results(), [*graph.model.get_parameters(), last])
