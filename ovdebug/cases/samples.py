"""What a case keeps of an output that is no language model's logits: its shape, and a bounded sample of its values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovdebug.checks.sampling import spread

_MOST_VALUES = 1 << 15


def sample_of(output: np.ndarray) -> dict[str, Any]:
    flat = output.reshape(-1)
    if flat.dtype.kind in "US":
        return {"shape": [*output.shape], "values": [*map(str, flat[:_MOST_VALUES])]}
    values = flat[spread(flat.size, _MOST_VALUES)]
    if values.dtype.kind not in "iub":
        # The sample must not miss a lone NaN.
        values = np.append(values, flat.max() if flat.size else 0).astype(np.float32)
    return {"shape": [*output.shape], "values": values}


def paired(
    ours: Sequence[Mapping[str, Any]], theirs: Sequence[Mapping[str, Any]]
) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
    """Return the values of two lists of samples. Of two with other shapes, one is empty."""
    pairs = zip(ours, theirs, strict=True)
    actual = [np.asarray(one["values"]) if one["shape"] == other["shape"] else np.empty(0) for one, other in pairs]
    return actual, [np.asarray(one["values"]) for one in theirs]
