"""What `run --check` compares with: stored tensors as they are, and a model after recording it."""

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.models.exports import is_export
from ovdebug.report.console import progress
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.plain import infer
from ovdebug.runners.pytorch.language import Transformers, is_source
from ovdebug.runners.stepper import Stepper
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.recorder import record
from ovdebug.traces.trace import Trace


def open_reference(
    name: str,
    scratch: Path,
    given: str | Mapping[str, np.ndarray],
    max_new_tokens: int,
    chat_template: bool,
    taps: Sequence[str],
) -> Trace:
    """Return a reference as a trace. A model is run on the prompt or the inputs `given`, and freed."""
    path = Path(name)
    exported = is_export(path)
    if not exported and not is_source(name):
        return Trace(path)
    with progress() as doing, record(scratch) as hook:
        doing(f"Running the reference {name}")
        if not isinstance(given, str):
            if not exported:
                raise OvdebugError(f"{name} is a model for prompts. With --input, check against an IR or files.")
            infer(name, given, taps=taps, hooks=hook, **FULL_PRECISION)
        elif exported:
            with Stepper(name, taps=taps or EVERY_LAYER, hooks=hook, **FULL_PRECISION) as stepper:
                list(stepper.start(given, chat_template=chat_template).generate(max_new_tokens))
            del stepper
        else:
            layers = taps or EVERY_LAYER
            Transformers(name).generate(given, max_new_tokens, taps=layers, hooks=[hook], chat_template=chat_template)
    gc.collect()
    return Trace(scratch)
