"""Running any transformers model once, on the inputs of its IR."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.runners.pytorch.language import first_line, loading, trust
from ovdebug.runners.pytorch.modules import watch_module
from ovdebug.text import listing
from ovdebug.traces.event import Hook
from ovdebug.traces.patterns import Patterns


def infer_original(
    name: str, inputs: Mapping[str, np.ndarray], outputs: Collection[str], taps: Patterns, hooks: Iterable[Hook]
) -> None:
    """Give the hooks the events of the model that the checkpoint was saved as, or of its base if that was exported."""
    with loading(name) as options:
        import torch
        import transformers

        saved_as = transformers.AutoConfig.from_pretrained(name, **trust()).architectures or ["AutoModel"]
        model = getattr(transformers, saved_as[0]).from_pretrained(name, **options).eval()
    if "last_hidden_state" in outputs:
        model = model.base_model
    # Only a language model's pipeline reorders a cache, so the original has no such input.
    given = {key: values for key, values in inputs.items() if key != "beam_idx"}
    tensors = {key: torch.tensor(x if x.dtype.kind in "iub" else x.astype(np.float32)) for key, x in given.items()}
    with torch.no_grad(), watch_module(model, *hooks, taps=taps):
        try:
            model(**tensors)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise OvdebugError(
                f"{name} does not run on {listing(list(tensors))}: {first_line(error)}. "
                "Give the original model that this IR was exported from, or another IR."
            ) from error
