"""Running a model as a reference: an export on the CPU at full precision, or its source in f32."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from ovdebug.graph.ir import Graph
from ovdebug.graph.language import slice_head, sliceable_head
from ovdebug.models.exports import Export
from ovdebug.models.references import Source
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.plain import infer
from ovdebug.runners.prompts import non_greedy
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.pytorch.plain import infer_source
from ovdebug.runners.pytorch.stepper import SourceStepper
from ovdebug.runners.stepper import Stepper
from ovdebug.traces.event import Hook
from ovdebug.traces.patterns import Patterns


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


def infer_reference(
    reference: Export | Source,
    inputs: Mapping[str, np.ndarray],
    outputs: Collection[str],
    taps: Patterns,
    hooks: Iterable[Hook],
) -> None:
    """Run any model once. `outputs` are the names of those that are wanted of it."""
    if isinstance(reference, Source):
        infer_source(reference.name, inputs, outputs, taps, hooks)
    else:
        infer(reference, inputs, taps=taps, hooks=hooks, **FULL_PRECISION)
