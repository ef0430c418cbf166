"""transformers' caches: what they hold, and whether they work."""

from collections.abc import Iterator
from typing import Any

from ovdebug.checks.logits import logit_error
from ovdebug.checks.precision import F32_AGREEMENT

# Each part's name in a layer of the cache, and in the caches that have a list for each part instead.
_ATTRIBUTES = {
    "key": ("keys", "key_cache"),
    "value": ("values", "value_cache"),
    "conv": ("conv_states", "conv_cache"),
    "recurrent": ("recurrent_states", "ssm_states"),
}


def unsliding_cache(model: Any) -> Any:
    """A sliding window drops the start of a long prompt, which a tap must see. Its mask alone hides that as well."""
    from transformers import DynamicCache, DynamicLayer

    if is_hybrid(model) or not any((cache := DynamicCache(config=model.config)).is_sliding):
        return None
    cache.layers = [
        DynamicLayer() if slides else layer for layer, slides in zip(cache.layers, cache.is_sliding, strict=True)
    ]
    return cache


def held(cache: Any, blocks: int) -> Iterator[tuple[int, str, Any]]:
    """Yield each block's number, the name of a part, and the tensor itself."""
    layers = getattr(cache, "layers", None) or []
    for index in range(blocks):
        for part, names in _ATTRIBUTES.items():
            found = [getattr(layers[index], name, None) for name in names] if index < len(layers) else []
            found += [_item(getattr(cache, name, None), index) for name in names]
            # A layer may have several states of a part, by number.
            found = [_item(one, 0) if isinstance(one, dict) else one for one in found]
            # A block of the other kind has an empty tensor here, or one that stays zero.
            tensors = (one for one in found if one is not None and one.ndim > 2 and one.numel())
            if (tensor := next(tensors, None)) is not None and (part in ("key", "value") or tensor.any()):
                yield index, part, tensor


def fault_of(model: Any) -> str | None:
    """Say how a hybrid's cache fails on a few tokens, if it does. Each has code of its own for a single token."""
    import torch

    if not is_hybrid(model):
        return None
    ids = torch.arange(3, 11)[None] % model.get_input_embeddings().num_embeddings
    with torch.no_grad():
        try:
            cache = model(ids[:, :-1], use_cache=True).past_key_values
            cached = model(ids[:, -1:], position_ids=torch.tensor([[7]]), past_key_values=cache, use_cache=True)
            whole = model(ids, use_cache=False)
        except Exception as error:  # A model's code raises what it likes.
            return f"raises {type(error).__name__}"
    size = logit_error(*(one.logits[0, -1].numpy() for one in (cached, whole))).size
    return f"changes the logits by {size:.1%}" if size > F32_AGREEMENT else None


def is_hybrid(model: Any) -> bool:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return getattr(model, "_is_stateful", False) or bool({"conv", "mamba", "linear_attention"} & {*kinds})


def _item(values: Any, index: int) -> Any:
    if isinstance(values, dict):
        return values.get(index)
    return values[index] if isinstance(values, list) and index < len(values) else None
