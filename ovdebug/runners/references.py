"""Running a model as a reference: an export on the CPU at full precision, or its source in f32."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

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


def open_reference(reference: Export | Source, taps: Patterns, hook: Hook) -> Stepper | SourceStepper:
    """Return a language model's stepper. It is greedy; its runs record the settings that the model comes with."""
    if isinstance(reference, Source):
        return SourceStepper(Transformers.to_run(reference.name), taps, hook)
    stepper = Stepper(reference, "CPU", taps=taps, hooks=hook, **FULL_PRECISION)
    limits = {key: getattr(stepper.config, key) for key in ("max_new_tokens", "max_length")}
    stepper.run.generation |= non_greedy(stepper.config) | limits
    return stepper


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
