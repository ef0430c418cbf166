"""One model of a pipeline: where its taps go, and the events that they become."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.graph.inline import Switchboard
from ovdebug.graph.ir import Graph, Node, Port
from ovdebug.graph.language import SAMPLED, sliceable_head
from ovdebug.graph.layers import Layer, Point, find_layers, group
from ovdebug.graph.xml_model import End, XmlModel
from ovdebug.models.exports import read_json
from ovdebug.models.pipelines import EMBEDDINGS_IR
from ovdebug.runners.emitter import Emitter
from ovdebug.runners.pipelines.batches import PAGED_INPUTS, PaddedTracker, PagedTracker, Slot, Tracker
from ovdebug.runners.request import declared
from ovdebug.tensors.emulation import round_through
from ovdebug.tokens.logits import best_token
from ovdebug.traces.event import Hook, Rows, Run, Tokens

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_BEAMS_UNKNOWN = (
    "Under paged attention, which beam continues which cannot be known, so these events have no sequence. "
    'ATTENTION_BACKEND="SDPA" shows it.'
)
_POSITIONS_FIXED = 'Paged attention hands this model its positions past any tap. Pass ATTENTION_BACKEND="SDPA".'


class TappedModel:
    """Tap 0 sees the inputs. Then come the layers, and last the outputs."""

    def __init__(
        self, graph: Graph, layers: Sequence[Layer], hooks: Sequence[Hook], label: str | None, emulate: str | None
    ) -> None:
        assert graph.path is not None
        self.graph, self.path = graph, graph.path
        self.board = Switchboard()
        self.emitter = Emitter(hooks, Run("pipeline"), label)
        rounded = [layer for layer in find_layers(graph) if layer.port.is_float] if emulate else []
        self.points = self._asked = group(layers, rounded)
        # Worked out once: every tap needs them at every step.
        self._layouts = {point: (point.token_axis, point.is_whole_state) for point in self.points}
        self._emulate = emulate
        self._outputs = {name: group([], [Layer(name, n.inputs[0], "")])[0] for name, n in graph.outputs.items()}
        self._by_token = graph.is_stateful or {"input_ids", "attention_mask"} <= {*graph.inputs}
        # Qwen-VL has a position for each of time, height and width, on an axis before the batch.
        dims = Port(graph.inputs["position_ids"], 0).dims if "position_ids" in graph.inputs else None
        self._sections = dims[0] if dims and len(dims) == 3 else None
        self._ends_steps = label is None or "logits" in graph.outputs
        self.refusal: str | None = None
        self._paged = False
        self._shown: list[str] = []
        self._watched: list[str] = []
        self._read_only: list[str] = []
        self._head: Node | None = None
        # The tokens of this call that have a row of logits. None is for all.
        self._sampled: list[int] | None = None
        self._tracker: Tracker | None = None
        self._slots: list[Slot] = []
        self._width = self.calls = 0
        self._has_padding = False
        # Each sequence's likeliest next token.
        self.best: dict[int, int] = {}
        # A language model that is fed embeddings learns their ids from the model that looked them up.
        self.table: TappedModel | None = None
        self._looked_up: list[int] = []

    def plan(self, paged: bool, slices: bool = False) -> None:
        """Choose the taps for one backend. Paged attention refuses a model that reads the mask or `beam_idx`.

        GenAI computes only the logits that it samples from, unless a tap follows the head. `slices` does that for it.
        """
        graph = self.graph
        self._paged = paged and graph.is_stateful
        # Paged attention replaces the ops that write a hybrid's states, and fails to if a tap is among them.
        self.points = [point for point in self._asked if not (self._paged and point.is_whole_state)]
        shown = [name for name in graph.inputs if not graph.is_stateful or name in _TOKEN_INPUTS]
        # It also replaces whichever op stands before a table of positions.
        self._read_only = ["position_ids"] if self._paged and _looks_positions_up(graph) else []
        self._shown = [name for name in shown if name not in self._read_only]
        if graph.is_stateful and not self._paged and "attention_mask" in graph.inputs:
            self._shown.append("attention_mask")
        self._watched = list(PAGED_INPUTS) if self._paged else ["beam_idx"] if "beam_idx" in graph.inputs else []
        tapped = (point.port for point in self.points)
        self._head = sliceable_head(graph, tapped) if slices and graph.is_stateful else None
        self._watched += [SAMPLED] * (self._paged and self._head is not None)

    @property
    def inputs(self) -> list[str]:
        """What tap 0 gets."""
        return self._shown + self._watched + self._read_only

    def write(self, target: Path, evicts: bool) -> None:
        """Write the tapped XML, as planned."""
        graph, xml = self.graph, XmlModel(self.path)
        # With eviction, each layer has blocks of its own.
        renamed = {"block_indices": "block_indices.0"} if evicts else {}
        watched = {
            name: xml.add_parameter(renamed.get(name, name), "i64" if name == SAMPLED else "i32")
            if self._paged
            else xml.end(Port(graph.inputs[name], 0))
            for name in self._watched
        }
        observed = [*watched.values(), *(xml.end(Port(graph.inputs[name], 0)) for name in self._read_only)]
        xml.tap([xml.end(Port(graph.inputs[name], 0)) for name in self._shown], self.board.key(0), observed=observed)
        ends: dict[Port, End] = {}
        for number, point in enumerate([*self.points, *self._outputs.values()], start=1):
            [ends[point.port]] = xml.tap([ends.get(point.port) or xml.end(point.port)], self.board.key(number))
        if self._head is not None:
            xml.slice_head(self._head, watched.get(SAMPLED))
        xml.write(target)

    @property
    def hides_states(self) -> bool:
        return len(self.points) < len(self._asked)

    def begin(self, run: Run) -> None:
        """Start counting steps anew."""
        self.emitter.run, self.emitter.assigned = run, False
        self.calls, self.best, self._slots, self._looked_up = 0, {}, [], []
        if self._paged:
            self._tracker = PagedTracker()
        elif {"input_ids", "encoder_hidden_states"} <= {*self.graph.inputs}:
            config = read_json(self.path.parent / "generation_config.json")
            self._tracker = PaddedTracker(config.get("decoder_start_token_id"), bool(config.get("is_multilingual")))
        elif self._by_token:
            self._tracker = PaddedTracker()

    def listen(self, tap: int, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        if tap == 0:
            return self._on_inputs(arrays)
        if tap <= len(self.points):
            changed = self._on_layer(self.points[tap - 1], arrays[0])
        else:
            changed = self._on_output(tap - len(self.points) - 1, arrays[0])
        return {} if changed is None else {0: changed}

    def _on_inputs(self, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        inputs = dict(zip(self.inputs, arrays, strict=True))
        self.calls += 1
        self._sampled = inputs[SAMPLED].tolist() if SAMPLED in inputs else None
        self._slots = self._tracker.slots(inputs) if self._tracker else [Slot(Rows(), self.calls - 1, None, 0, 0)]
        if self._tracker:
            self._width = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[1]
        self._has_padding = not self._paged and any(slot.stop - slot.start != self._width for slot in self._slots)
        self._pass_ids_on(inputs)
        if self._paged and any(slot.rows.sequence is None for slot in self._slots):
            self.emitter.warn(_BEAMS_UNKNOWN)
        changes = {}
        for number, name in enumerate(self.inputs):
            if self.graph.is_stateful and name not in _TOKEN_INPUTS:
                continue
            self.emitter.refusal = _POSITIONS_FIXED if name in self._read_only else self.refusal
            whole = declared(inputs[name], self.graph.inputs[name].op.get_element_type())
            axis = 2 if name == "position_ids" and self._sections else None
            for slot in self._each_slot():
                part = self._cut(slot, whole, 1 if whole.ndim == 2 or name == "inputs_embeds" else axis)
                if (values := self.emitter.send("input", name, part.copy(), slot.rows)) is not None:
                    part[...], changes[number] = values, whole
                    if name in ("input_ids", "position_ids") and self._tracker and not axis:
                        field = "token_ids" if name == "input_ids" else "positions"
                        slot.rows = replace(slot.rows, **{field: tuple(values.reshape(-1).tolist())})  # type: ignore[arg-type]
        self.emitter.refusal = self.refusal
        self._note_tokens()
        return changes

    def _pass_ids_on(self, inputs: dict[str, np.ndarray]) -> None:
        if self.path.name == EMBEDDINGS_IR:
            self._looked_up += next(iter(inputs.values())).reshape(-1).tolist()
        elif self.table is not None:
            ids, self.table._looked_up = self.table._looked_up, []
            if ids and len(self._slots) == 1:
                self._slots[0].rows = replace(self._slots[0].rows, token_ids=tuple(ids))

    def _on_layer(self, point: Point, array: np.ndarray) -> np.ndarray | None:
        rounds = self._emulate is not None and array.dtype.kind == "f"
        whole = round_through(array, self._emulate) if self._emulate and rounds else declared(array, point.element)
        if not point.layers:
            return whole if rounds else None
        changed, emitter, (token_axis, is_whole_state) = rounds, self.emitter, self._layouts[point]
        emitter.nan_in_padding = self._nan_in_padding(whole, token_axis) if self._has_padding else 0
        for slot in self._slots:
            emitter.step = slot.step
            part, rows = self._cut(slot, whole, token_axis), slot.rows
            if is_whole_state:
                part, rows = whole[slot.row or 0 :][:1], replace(rows, positions=None, token_ids=None)
            if (values := emitter.send_point(point, part.copy(), rows)) is not None:
                part[...], changed = values, True
        emitter.nan_in_padding = 0
        return whole if changed else None

    def _on_output(self, index: int, array: np.ndarray) -> np.ndarray | None:
        name, point = list(self._outputs.items())[index]
        whole, changed = declared(array, point.element), False
        self.emitter.refusal = None  # An output is not cached, so an edit to it poisons nothing.
        for number, slot in enumerate(self._each_slot()):
            rows = slot.rows
            if name == "logits" and self._tracker:
                part = self._last_logits(number, whole)
                rows = replace(
                    rows, positions=(rows.positions or ())[-1:], token_ids=rows.token_ids and rows.token_ids[-1:]
                )
            else:
                part = self._cut(slot, whole, point.token_axis)
            last = self._ends_steps and index == len(self._outputs) - 1 and slot is self._slots[-1]
            if (values := self.emitter.send("output", name, part.copy(), rows, ends_step=last)) is not None:
                part[...], changed = values, True
            if name == "logits" and rows.sequence is not None:
                self.best[rows.sequence] = best_token(part.reshape(-1, part.shape[-1])[-1])
        return whole if changed else None

    def _nan_in_padding(self, array: np.ndarray, token_axis: int | None) -> int:
        if array.dtype.kind != "f":
            return 0
        shown = sum(np.isnan(self._cut(slot, array, token_axis)).sum() for slot in self._slots)
        return max(int(np.isnan(array).sum() - shown), 0)

    def _each_slot(self) -> Iterator[Slot]:
        for slot in self._slots:
            self.emitter.step = slot.step
            yield slot

    def _cut(self, slot: Slot, array: np.ndarray, token_axis: int | None) -> np.ndarray:
        """Return the slot's part of a value that has a row for each token, and any other value whole."""
        if self._tracker is None or token_axis is None or token_axis >= array.ndim:
            return array
        if token_axis == 2 and len(array) == self._sections:
            return np.moveaxis(self._cut(slot, np.moveaxis(array, 0, 2), 1), 2, 0)
        if self._paged:
            fits = len(array) == self._slots[-1].stop and (token_axis == 0 or array.shape[token_axis] == 1)
        else:
            fits = array.shape[token_axis] == self._width * (len(self._slots) if token_axis == 0 else 1)
        return slot.cut(array, token_axis, self._width) if fits else array

    def _last_logits(self, number: int, logits: np.ndarray) -> np.ndarray:
        if not self._paged:
            return logits[number : number + 1, -1:]
        tokens, last = self._sampled or range(self._slots[-1].stop), self._slots[number].stop - 1
        if len(logits) != len(tokens) or last not in tokens:
            raise OvdebugError(
                f"The scheduler gave {len(logits)} rows of logits for {len(self._slots)} sequences, so they cannot be "
                "told apart. Tap the head as well."
            )
        return logits[tokens.index(last) :][:1]

    def _note_tokens(self) -> None:
        sequences = self.emitter.run.sequences
        for slot in self._slots:
            rows = slot.rows
            if rows.token_ids is None or rows.sequence is None or rows.beam is not None:
                continue
            if slot.step == 0 and rows.sequence == len(sequences):
                sequences.append(Tokens(list(rows.token_ids)))
            elif slot.step and rows.sequence < len(sequences):
                sequences[rows.sequence].tokens += rows.token_ids


def _looks_positions_up(graph: Graph) -> bool:
    """Whether the positions get an offset and then index a table, as OPT's do."""
    readers = Port(graph.inputs["position_ids"], 0).readers if "position_ids" in graph.inputs else []
    return any(reader.type == "Add" and len(reader.data_inputs) == 1 for reader in readers)
