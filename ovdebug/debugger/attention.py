"""The last step's attention weights, shown against the tokens.

A fused kernel stores no weights. So the IR's own ops compute the block's queries, keys, mask and scale again, on the
CPU in f32, from the step's tensors and cache. That covers grouped heads, sliding windows, ALiBi and sinks, and whatever
was assigned. The weights must then give the block's attention output as the device computed it, within the limit of the
run's precision. Otherwise they are refused, and the device's attention is a suspect.

In f32 they are within 1e-5 of transformers' eager `output_attentions`, on SmolLM2 and on tiny models of 20
architectures. They are the export's weights: Gemma 2's export leaves out the cap on the scores, and so do they.
"""

from collections.abc import Collection

import numpy as np

from ovdebug.checks.precision import PRECISION, cache_types, noise, quantises_activations, token_limit, unit
from ovdebug.debugger.timeline import Timeline
from ovdebug.errors import OvdebugError
from ovdebug.report.tables import table
from ovdebug.runners.attention import Attention, ObservedAttention, attention_weights
from ovdebug.text import counted, joined

_PER_HEAD, _LISTED, _BAR = 3, 40, 40
# A weight below this would be shown as 0.0%.
_VISIBLE = 0.0005
# Weights that were rounded to bf16 can fall this far short of one without a sink.
_SUM_ROUNDING = unit("bf16")


def attention_of(timeline: Timeline, block: int, queries: slice = slice(None)) -> Attention:
    """Return a block's weights at the last step."""

    def tensors(names: Collection[str]) -> dict[str, np.ndarray]:
        return {name: view.array() for name, view in timeline.tensors(names).items()}

    positions, run, xml = timeline.positions, timeline.stepper.run, timeline.stepper.graph.path
    assert xml is not None
    types = [run.properties.get(PRECISION), run.emulate]
    types += ["i8"] if quantises_activations(run.properties, run.weights) else []
    limit = token_limit(noise(types, cache_types(run.properties)))
    step = ObservedAttention(positions.start, len(positions), tensors, timeline.computed, timeline.computed)
    return attention_weights(xml, block, step, limit, queries)


def attention_text(timeline: Timeline, block: int, head: int | None, position: int | None) -> str:
    """Show what the token at a position attends to: each head's heaviest tokens, or all of one head's."""
    positions, labels = timeline.positions, _labels(timeline)
    position = positions[-1] if position is None else position
    if position not in positions:
        read = f"position {positions[0]}" if len(positions) == 1 else f"positions {positions[0]} to {positions[-1]}"
        raise OvdebugError(f"Step {timeline.last.index} read {read}, not {position}. Go to the step that read it.")
    query = position - positions.start
    found = attention_of(timeline, block, slice(query, query + 1))
    weights = found.weights[:, 0]
    if head is not None and head >= len(weights):
        raise OvdebugError(f"Block {block} has no head {head}. It has {len(weights)}, counted from 0.")
    whose = f"block {block}" if head is None else f"block {block}, head {head}"
    lines = [f"step {timeline.last.index} {whose}: what {labels[position]} at position {position} attends to"]
    lines += [_all_heads(weights, labels)] if head is None else _one_head(weights[head], labels)
    shown = weights if head is None else weights[head]
    if (sunk := 1 - shown.sum(axis=-1).mean()) > _SUM_ROUNDING:
        lines.append(f"{sunk:.1%}{' on average' * (head is None)} goes to the sink, which is no token.")
    lines.append(f"Checked: the weights give {found.checked_at} within {found.error:.2g} (relative L2).")
    return "\n".join(lines)


def _labels(timeline: Timeline) -> list[str]:
    """Return the token at each position so far."""
    label = timeline.stepper.vocabulary.label
    prompt, reply = timeline.fed[0], [label(ids[0]) for ids in timeline.fed[1:]]
    length = timeline.positions.stop - len(reply)
    # Where a picture's embeddings stand among the prompt's tokens is known to GenAI alone.
    return ([*map(label, prompt)] if len(prompt) == length else ["(prompt)"] * length) + reply


def _all_heads(weights: np.ndarray, labels: list[str]) -> str:
    count = min(_PER_HEAD, weights.shape[1])
    rows: list[list[object]] = [["head", *["weight", "pos", "token"] * count]]
    for head, row in enumerate(weights):
        heaviest = np.argsort(-row, kind="stable")[:count]
        rows.append([head, *(cell for at in heaviest for cell in (_percent(row[at]), at, labels[at]))])
    return table(rows, ">" + ">><" * count)


def _one_head(weights: np.ndarray, labels: list[str]) -> list[str]:
    shown = sorted(at for at in np.argsort(-weights, kind="stable")[:_LISTED] if weights[at] >= _VISIBLE)
    rows: list[list[object]] = [["pos", "token", "weight", ""]]
    rows += [[at, labels[at], _percent(weights[at]), "#" * round(_BAR * weights[at])] for at in shown]
    lines = [table(rows, "><>")]
    rest, parts = np.delete(weights, shown), []
    if lighter := int((rest > 0).sum()):
        parts.append(f"{counted(lighter, 'lighter token')} with {_percent(rest.sum())} in all")
    if hidden := len(rest) - lighter:
        parts.append(f"{counted(hidden, 'token')} with no weight at all")
    if parts:
        lines.append(f"Not listed: {joined(parts)}.")
    return lines


def _percent(weight: float) -> str:
    """A plain 0 is a token that the mask hides, or whose weight is too small for f32."""
    return f"{weight:.1%}" if weight else "0"
