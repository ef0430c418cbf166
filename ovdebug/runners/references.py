"""Running a model as a reference: an export on the CPU at full precision, or its original in f32."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ovdebug.graph.ir import Graph
from ovdebug.graph.language import slice_head, sliceable_head
from ovdebug.models.exports import Export
from ovdebug.models.references import OriginalModel
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.plain import infer_in_turn
from ovdebug.runners.prompts import shipped_settings
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.pytorch.plain import infer_original
from ovdebug.runners.pytorch.stepper import OriginalStepper
from ovdebug.runners.stepper import Stepper
from ovdebug.traces.event import Hook
from ovdebug.traces.patterns import Patterns


class _ExportStepper(Stepper):
    def __init__(self, export: Export, taps: Patterns, hook: Hook, head_rows: int) -> None:
        self._head_rows = head_rows
        super().__init__(export, "CPU", taps=taps, hooks=hook, **FULL_PRECISION)
        self.run.generation |= shipped_settings(self.config)

    def _edit(self, graph: Graph) -> None:
        if self._head_rows and (head := sliceable_head(graph, ())):
            slice_head(head, self._head_rows)


def open_reference(
    reference: Export | OriginalModel, taps: Patterns, hook: Hook, head_rows: int = 0
) -> Stepper | OriginalStepper:
    """Return a language model's stepper. It is greedy; its runs record the settings that the model comes with.

    A tapped head runs for a prompt's last `head_rows` tokens. Zero is for all.
    """
    if isinstance(reference, OriginalModel):
        return OriginalStepper(Transformers.to_run(reference.name), taps, hook, head_rows)
    return _ExportStepper(reference, taps, hook, head_rows)


def open_rounded(name: str, export: Export, names: Sequence[str], hook: Hook) -> OriginalStepper:
    """Return the stepper of an original model that has these weights of its export."""
    from ovdebug.runners.pytorch.rounding import take_weights

    original = Transformers(name, streamed=True)
    take_weights(original.model, Graph.read(export.xml), names)
    return OriginalStepper(original, (), hook)


def infer_reference(
    reference: Export | OriginalModel,
    feeds: Sequence[Mapping[str, np.ndarray]],
    outputs: Collection[str],
    taps: Patterns,
    hooks: Sequence[Hook],
) -> None:
    """Run any model on each of the inputs, and an original on the first. `outputs` names those that are wanted."""
    if isinstance(reference, OriginalModel):
        infer_original(reference.name, feeds[0], outputs, taps, hooks)
    else:
        infer_in_turn(reference, feeds, "CPU", taps, hooks, False, None, FULL_PRECISION)
