"""Running a model as a reference: an export on the CPU at full precision, or its source in f32."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdebug.graph.ir import Graph
from ovdebug.graph.language import language_inputs, slice_head, sliceable_head
from ovdebug.graph.states import is_hybrid
from ovdebug.graph.weights import narrowest_weights
from ovdebug.models.exports import Export
from ovdebug.models.references import Source
from ovdebug.runners.devices import FULL_PRECISION, compile_model
from ovdebug.runners.plain import infer_in_turn
from ovdebug.runners.prompts import non_greedy
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.pytorch.plain import infer_source
from ovdebug.runners.pytorch.stepper import SourceStepper
from ovdebug.runners.stepper import Stepper
from ovdebug.traces.event import Event, Hook, Run, Tokens
from ovdebug.traces.patterns import Patterns

_BY_LENGTH = ("longrope", "su", "dynamic")
# The logits of so many tokens take 300 MB with a large vocabulary.
_FEW_ROWS, _ROWS = 64, 512


class _ExportStepper(Stepper):
    def __init__(self, export: Export, taps: Patterns, hook: Hook, head_rows: int) -> None:
        self._head_rows = head_rows
        super().__init__(export, "CPU", taps=taps, hooks=hook, **FULL_PRECISION)
        limits = {key: getattr(self.config, key) for key in ("max_new_tokens", "max_length")}
        self.run.generation |= non_greedy(self.config) | limits

    def _edit(self, graph: Graph) -> None:
        if self._head_rows and (head := sliceable_head(graph, ())):
            slice_head(head, self._head_rows)


def open_reference(
    reference: Export | Source, taps: Patterns, hook: Hook, head_rows: int = 0
) -> Stepper | SourceStepper:
    """Return a language model's stepper. It is greedy; its runs record the settings that the model comes with.

    A tapped head runs for a prompt's last `head_rows` tokens. Zero is for all.
    """
    if isinstance(reference, Source):
        return SourceStepper(Transformers.to_run(reference.name), taps, hook, head_rows)
    return _ExportStepper(reference, taps, hook, head_rows)


def can_read_at_once(export: Export) -> bool:
    """Whether one pass over several tokens gives what single steps do. Some rotary tables change with its length."""
    config = export.text_config
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rotary.get("rope_type", rotary.get("type")) not in _BY_LENGTH and not is_hybrid(Graph.read(export.xml))


@dataclass(frozen=True, eq=False)
class OnePass:
    """An export on the CPU in f32, whose head runs for a pass's last `rows` tokens."""

    export: Export
    graph: Graph
    compiled: Any
    rows: int

    @classmethod
    def of(cls, export: Export, rows: int, edited: Graph | None = None) -> "OnePass":
        graph = edited or Graph.read(export.xml)
        if head := sliceable_head(graph, ()):
            slice_head(head, rows)
        return cls(export, graph, compile_model(graph.model, "CPU", FULL_PRECISION, export.name), rows)


def rows_for(tokens: Sequence[int]) -> int:
    """Return one of a few sizes, so that one build serves replies of about the same length."""
    return _FEW_ROWS if len(tokens) <= _FEW_ROWS else _ROWS


def read_at_once(model: OnePass, ids: list[int], tokens: list[int], hook: Hook) -> None:
    """Emit the logits before each token of a reply, without decoding: in one pass, or a long reply in a few."""
    export, graph, fed = model.export, model.graph, [*ids, *tokens[:-1]]
    run = Run("stepper", 0, export.name, "CPU", properties=dict(FULL_PRECISION), sequences=[Tokens(ids, tokens)])
    run.text, run.weights = export.tokenizer.decode(tokens), narrowest_weights(graph)
    request = model.compiled.create_infer_request()
    step, cached, rows = 0, 0, model.rows
    while step < len(tokens):
        count = min(rows, len(tokens) - step)
        inputs = language_inputs(fed[cached : len(ids) + step + count - 1], cached)
        logits = request.infer({name: inputs[name] for name in graph.inputs})["logits"][:, -count:]
        if count > 1 and np.isnan(logits).any():
            # Attention spreads a later token's NaN to those before it.
            request.reset_state()
            cached, rows = 0, 1
            continue
        for row in range(count):
            hook(Event("output", "logits", step + row, logits[:, row : row + 1].copy(), run, ends_step=True))
        cached, step = len(ids) + step + count - 1, step + count


def infer_reference(
    reference: Export | Source,
    feeds: Sequence[Mapping[str, np.ndarray]],
    outputs: Collection[str],
    taps: Patterns,
    hooks: Sequence[Hook],
) -> None:
    """Run any model on each of the inputs, and a source on the first. `outputs` names those that are wanted of it."""
    if isinstance(reference, Source):
        infer_source(reference.name, feeds[0], outputs, taps, hooks)
    else:
        infer_in_turn(reference, feeds, "CPU", taps, hooks, False, None, FULL_PRECISION)
