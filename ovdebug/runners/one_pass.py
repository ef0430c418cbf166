"""An export on the CPU in f32 that reads a prompt and its reply at once, so that no logits come from decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino.opset13 as ops

from ovdebug.graph.ir import Graph
from ovdebug.graph.language import language_inputs, slice_head, sliceable_head
from ovdebug.graph.states import is_hybrid
from ovdebug.graph.weights import narrowest_weights
from ovdebug.models.exports import Export
from ovdebug.runners.devices import FULL_PRECISION, compile_model
from ovdebug.runners.probe import float_points, key
from ovdebug.runners.prompts import shipped_settings
from ovdebug.runners.sizes import bytes_per_token
from ovdebug.tokens.logits import best_token
from ovdebug.traces.event import PEAK, Event, Hook, Run, Tokens

_BY_LENGTH = ("longrope", "su", "dynamic")
# The logits of so many tokens take 300 MB with a large vocabulary.
_FEW_ROWS, _ROWS = 64, 512
_WATCHED_BYTES = 1 << 28


def can_read_at_once(export: Export, graph: Graph | None = None) -> bool:
    """Whether one pass over several tokens gives what single steps do. Some rotary tables change with its length."""
    config = export.text_config
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    is_by_length = rotary.get("rope_type", rotary.get("type")) in _BY_LENGTH
    return not is_by_length and not is_hybrid(graph or Graph.read(export.xml))


def rows_for(tokens: Sequence[int]) -> int:
    """Return one of a few sizes, so that one build serves replies of about the same length."""
    return _FEW_ROWS if len(tokens) <= _FEW_ROWS else _ROWS


@dataclass(eq=False)
class OnePass:
    """Its head runs for a pass's last `rows` tokens.

    To note its largest value, the `watched` layers are outputs too. A pass then has at most a `piece` of the tokens.
    """

    export: Export
    graph: Graph
    compiled: Any
    rows: int
    watched: list[str]
    piece: int
    _peaks: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def of(cls, export: Export, rows: int, edited: Graph | None = None, with_peak: bool = False) -> "OnePass":
        graph = edited or Graph.read(export.xml)
        points = [one for one in float_points(graph) if one.token_axis is not None] if with_peak else []
        if head := sliceable_head(graph, ()):
            slice_head(head, rows)
            points = [one for one in points if one.port.node.index < head.index]
        graph.model.add_results([ops.result(one.port.output) for one in points])
        piece = max(_WATCHED_BYTES // (bytes_per_token(x.port for x in points) or 1), _FEW_ROWS) if points else 0
        compiled = compile_model(graph.model, "CPU", FULL_PRECISION, export.name)
        return cls(export, graph, compiled, min(rows, piece or rows), [*map(key, points)], piece)

    def read(self, ids: list[int], tokens: list[int], hook: Hook, prompt: str | None = None) -> None:
        """Emit the logits before each token of a reply."""
        self._peaks.clear()
        self._emit(ids, tokens, self._logits(ids, tokens), hook, prompt)

    def reply(self, ids: list[int], guess: list[int], limit: int, hook: Hook, prompt: str | None) -> None:
        """The same for its own greedy reply. Where the `guess` is that reply, one pass does it."""
        self._peaks.clear()
        stops, tokens, rows = self.export.generation_config().stop_token_ids, list[int](), list[np.ndarray]()
        for row, guessed in zip(self._logits(ids, guess[:limit]), guess, strict=False):
            rows.append(row)
            tokens.append(best_token(row[0, 0]))
            if tokens[-1] != guessed or guessed in stops:
                break
        request, cached = self.compiled.create_infer_request(), 0
        while len(tokens) < limit and not {*tokens[-1:]} & stops:
            logits, cached = self._infer(request, [*ids, *tokens][cached:], cached), len(ids) + len(tokens)
            tokens.append(best_token(logits[0, -1]))
        self._emit(ids, tokens, iter(rows) if len(rows) == len(tokens) else self._logits(ids, tokens), hook, prompt)

    def _emit(
        self, ids: list[int], tokens: list[int], rows: Iterator[np.ndarray], hook: Hook, prompt: str | None
    ) -> None:
        export = self.export
        run = Run("stepper", 0, export.name, "CPU", properties=dict(FULL_PRECISION), sequences=[Tokens(ids, tokens)])
        run.prompt, run.text, run.weights = prompt, export.tokenizer.decode(tokens), narrowest_weights(self.graph)
        run.generation = shipped_settings(export.generation_config())
        for step, row in enumerate(rows):
            if self._peaks:
                peaks = np.nan_to_num(np.max(self._peaks, axis=0), nan=np.finfo(np.float32).max)
                run.generation[PEAK] = self.watched[int(peaks.argmax())], float(peaks.max())
            hook(Event("output", "logits", step, row, run, ends_step=True))

    def _logits(self, ids: list[int], tokens: list[int]) -> Iterator[np.ndarray]:
        """A long reply takes a few passes."""
        request, fed = self.compiled.create_infer_request(), [*ids, *tokens[:-1]]
        step, cached, rows = 0, 0, self.rows
        while step < len(tokens):
            count = min(rows, len(tokens) - step)
            logits = self._infer(request, fed[cached : len(ids) + step + count - 1], cached)[:, -count:]
            if count > 1 and np.isnan(logits).any():
                # Attention spreads a later token's NaN to those before it.
                request.reset_state()
                cached, rows = 0, 1
                continue
            yield from (logits[:, row : row + 1].copy() for row in range(count))
            cached, step = len(ids) + step + count - 1, step + count

    def _infer(self, request: Any, ids: list[int], cached: int) -> np.ndarray:
        """Return the logits of the last `rows` tokens."""
        for stop in reversed(range(len(ids), 0, -(self.piece or len(ids)))):
            start = max(stop - (self.piece or len(ids)), 0)
            inputs = language_inputs(ids[start:stop], cached + start)
            results = request.infer({name: inputs[name] for name in self.graph.inputs}, share_outputs=True)
            layers = results.to_tuple()[len(results) - len(self.watched) :]
            self._peaks += (
                [np.array([max(one.max(initial=0), -one.min(initial=0)) for one in layers])] if layers else []
            )
        return results["logits"].copy()
