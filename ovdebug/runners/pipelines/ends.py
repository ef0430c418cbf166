"""A pipeline with a tap on the inputs and outputs of each of its IRs, which sees and replaces whole tensors."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ovdebug.graph.inline import Switchboard
from ovdebug.graph.ir import Graph, Port
from ovdebug.graph.language import fed_length
from ovdebug.graph.xml_model import XmlModel
from ovdebug.models.exports import Export, part_name
from ovdebug.models.pipelines import OMNI
from ovdebug.releases import genai
from ovdebug.runners.pipelines import building, shadow
from ovdebug.runners.request import declared

_VISUAL = "visual_pos_masks"


@dataclass(frozen=True, eq=False)
class Pass:
    """One inference of one of a pipeline's models. Of a decoder's logits, it has the last token's."""

    model: str
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    outputs: dict[str, np.ndarray] = field(default_factory=dict)


def of_model(passes: Sequence[Pass], model: str) -> list[Pass]:
    return [one for one in passes if one.model == model]


def numbered(passes: Sequence[Pass]) -> dict[tuple[str, int], Pass]:
    """Return the passes in order, each under its model and its count among that model's."""
    counts: Counter[str] = Counter()
    return {(one.model, (counts.update([one.model]) or counts[one.model]) - 1): one for one in passes}


def episodes(passes: Sequence[Pass], stateful: bool) -> list[list[Pass]]:
    """Group one model's passes by the sequence that they add to."""
    found: list[list[Pass]] = []
    for one in passes:
        if not (stateful and found) or _starts_anew(one, passes[0]):
            found.append([])
        found[-1].append(one)
    return found


def _starts_anew(one: Pass, first: Pass) -> bool:
    """Whisper starts anew with its first token. SpeechT5 is fed all of its frames again at each step."""
    if "speaker_embeddings" in one.inputs:
        return fed_length(one.inputs) == 1
    ids, start = (side.inputs.get("input_ids") for side in (one, first))
    return fed_length(one.inputs) > 1 or (ids is not None and start is not None and bool(ids[0, 0] == start[0, 0]))


class Ends:
    """`passes` grows as the pipeline runs. What `given` has for a pass takes the place of values of the same shape."""

    def __init__(self, export: Export) -> None:
        self.passes: list[Pass] = []
        self.given: dict[tuple[str, int], Pass] = {}
        self._export = export
        self._only: str | None = None
        self._graphs = {part_name(xml): Graph.read(xml) for xml in export.irs}
        self._boards = {name: Switchboard() for name in self._graphs}

    @contextmanager
    def pipeline(
        self, kind: str, properties: Mapping[str, Any], construct: building.Constructor | None = None
    ) -> Iterator[Any]:
        """Yield the pipeline, on the CPU and with SDPA."""
        construct = construct or partial(building.construct, getattr(genai, kind), kind, "CPU")
        building.register_tap()
        copy = shadow.shadow_of(self._export.loadable)
        try:
            for name, graph in self._graphs.items():
                assert graph.path is not None
                xml, board = XmlModel(graph.path), self._boards[name]
                ends = {x: xml.end(Port(node, 0)) for x, node in graph.inputs.items()}
                if kind == OMNI and _VISUAL in ends:
                    # With SDPA, GenAI gives a prompt without a picture one column of it, and so gets no logits.
                    ends[_VISUAL] = xml.widen(ends[_VISUAL], ends["position_ids"])
                changed, watched = ([ends[x] for x in some] for some in _inputs(graph))
                xml.tap(changed, board.key(0), observed=watched)
                for number, node in enumerate(graph.outputs.values(), start=1):
                    xml.tap([xml.end(node.inputs[0])], board.key(number))
                xml.write(copy / graph.path.relative_to(self._export.folder))
            yield construct(copy, building.tapped_properties(kind, "SDPA", properties, False)[0])
        finally:
            shadow.remove(copy)

    @contextmanager
    def listening(self) -> Iterator[None]:
        for name, board in self._boards.items():
            board.listener = self._listener(name)
        try:
            yield
        finally:
            for board in self._boards.values():
                board.listener = None
                if (error := board.take_error()) is not None:
                    raise error

    @contextmanager
    def only(self, model: str) -> Iterator[None]:
        """Neither note nor change the passes of the other models."""
        self._only = model
        try:
            yield
        finally:
            self._only = None

    def _listener(self, model: str) -> Callable[[int, list[np.ndarray]], dict[int, np.ndarray]]:
        def listen(tap: int, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
            if self._only not in (None, model):
                return {}
            return self._on_output(model, tap - 1, *arrays) if tap else self._on_inputs(model, arrays)

        return listen

    def _on_inputs(self, model: str, arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        graph, earlier, inputs = self._graphs[model], of_model(self.passes, model), {}
        for name, array in zip(chain(*_inputs(graph)), arrays, strict=True):
            values = declared(array, graph.inputs[name].op.get_element_type())
            # A decoder gets the encoder's whole output at every step. One copy serves them all.
            before = earlier[-1].inputs[name] if earlier else None
            inputs[name] = before if before is not None and np.array_equal(before, values) else values
        self.passes.append(Pass(model, inputs))
        given = self.given.get((model, len(earlier)), Pass(model)).inputs
        return {
            number: given[name]
            for number, (name, values) in enumerate(inputs.items())
            if name in given and given[name].shape == values.shape
        }

    def _on_output(self, model: str, index: int, values: np.ndarray) -> dict[int, np.ndarray]:
        graph, own = self._graphs[model], of_model(self.passes, model)
        name = list(graph.outputs)[index]
        kept = values[:, -1:] if graph.is_stateful and name == "logits" else values
        own[-1].outputs[name] = kept.copy()
        given = self.given.get((model, len(own) - 1), Pass(model)).outputs.get(name)
        if given is None or given.shape != kept.shape:
            return {}
        kept[...] = given
        return {0: values}


def _inputs(graph: Graph) -> tuple[list[str], list[str]]:
    """Return the inputs that pass through the tap, and those that it only sees.

    The plugin fuses attention with its cache only if `beam_idx` and an encoder's states reach it directly. Where a
    decoder reads its mask's shape, the plugin reads that of the tap's first output, so the mask comes first.
    """
    watched = [name for name in graph.inputs if name == "encoder_hidden_states" and graph.is_stateful]
    changed = [name for name in graph.inputs if name not in ("beam_idx", *watched)]
    return sorted(changed, key=lambda name: not (graph.is_stateful and name.endswith("attention_mask"))), watched
