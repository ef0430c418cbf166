"""Reading several tokens of a reply in one pass, and telling their values apart afterwards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ovdebug.runners.pytorch.caches import is_hybrid

_LIMITS = ("original_max_position_embeddings", "max_position_embeddings")


def reads_alike_at_once(model: Any, length: int) -> bool:
    """Whether a pass over several tokens gives what single steps do, in a sequence of this length.

    A hybrid's states cannot be taken back, and some rotary tables change once a pass reaches past a limit.
    """
    config = model.config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    limits = [limit for key in _LIMITS for limit in (getattr(config, key, None), rotary.get(key)) if limit]
    return not is_hybrid(model) and length <= min(limits, default=length)


def by_token(values: np.ndarray, count: int, earlier: Sequence[int] | None) -> list[np.ndarray] | None:
    """Return a value's part for each of `count` tokens, or None where it has no row for each.

    `earlier` is its shape in a pass over another number of tokens, which shows the axis that counts them.
    """
    if earlier is None or len(earlier) != values.ndim:
        return None
    changed = [axis for axis, size in enumerate(values.shape) if size != earlier[axis]]
    if not changed:
        return [values] * count
    if len(changed) > 1 or values.shape[changed[0]] != count:
        return None
    return [np.ascontiguousarray(part) for part in np.split(values, count, changed[0])]
