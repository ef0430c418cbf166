"""Which of a model's layers a reference has values for. Any other tap would only change how a run rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ovdebug.files import file_stem
from ovdebug.formats.nodes import node_key
from ovdebug.graph.ir import Graph
from ovdebug.graph.layers import Layer, choose_among, find_layers
from ovdebug.traces.coverage import only_fed
from ovdebug.traces.diff import rename
from ovdebug.traces.event import Event, Hook, finish
from ovdebug.traces.patterns import EVERY_LAYER, KV_PREFIX
from ovdebug.traces.trace import Trace

_TAPPED_KINDS = ("layer", "state")


class HeldLayers:
    """The layers of a trace or a folder, at any step of any run. `names` maps a model's names to the reference's."""

    def __init__(self, reference: Trace, names: Mapping[str, str]) -> None:
        self._reference, self._names = reference, names
        runs = [reference, *(reference.at(number) for number in range(1, reference.runs))]
        # A recording of one model has the same layers at every step, and reading a long one's lists takes seconds.
        is_uniform = reference.recorded and not any("/" in name for name in reference.names(reference.steps[0]))
        self._held = {
            entry.name.partition("#")[0] if reference.recorded else entry.name
            for run in runs
            for step in (run.steps[:1] if is_uniform else run.steps)
            for entry in run.entries(step).values()
            if entry.kind in _TAPPED_KINDS
        }

    def __contains__(self, name: str) -> bool:
        theirs = rename(name, self._names)
        spellings = {theirs} if self._reference.recorded else {theirs, file_stem(theirs), node_key(theirs)}
        return not self._held.isdisjoint(spellings)

    def taps(self, graphs: Mapping[str | None, Graph], beyond: Sequence[str]) -> list[str]:
        """Return the taps for an export's models, without those that the patterns `beyond` select already."""
        chosen = choose_among(dict(graphs), beyond)
        taps = []
        for label, graph in graphs.items():
            prefix, tapped = f"{label}/" if label else "", {layer.name for layer in chosen[label]}
            tapped |= {*graph.inputs, *graph.outputs}
            taps += [prefix + name for name in self._among(find_layers(graph), prefix) if name not in tapped]
        return taps

    @property
    def original_taps(self) -> list[str]:
        """A file's name does not always tell its module, but tapping changes nothing in torch. See `HeldEvents`."""
        if only_fed(self._held - {"logits"}):
            return []
        has_states = any(name.startswith(KV_PREFIX) for name in (*self._held, *self._names))
        return [*EVERY_LAYER, *([f"{KV_PREFIX}**"] if has_states else [])]

    def _among(self, layers: list[Layer], prefix: str) -> list[str]:
        # torch names one value once for each module that reads it.
        is_of_torch = self._reference.recorded and not self._reference.run.build
        layers = [layer for layer in layers if not (layer.shared and is_of_torch)]
        if any(layer.wrapped and prefix + layer.wrapped in self for layer in layers):
            layers = [replace(layer, name=layer.wrapped or layer.name) for layer in layers]
        return [layer.name for layer in layers if prefix + layer.name in self]


class HeldEvents:
    """A hook that gives other hooks the inputs, the outputs, and those layers that a reference holds."""

    def __init__(self, held: HeldLayers, hooks: Sequence[Hook]) -> None:
        self._held, self._hooks = held, hooks

    def __call__(self, event: Event) -> None:
        if event.kind not in _TAPPED_KINDS or event.name in self._held:
            for hook in self._hooks:
                hook(event)

    def finish(self) -> None:
        finish(self._hooks)
