"""The rounding and the range of a 16-bit type, on a CPU that computes in f32."""

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.tensors.elements import ELEMENT_TYPES

EMULATED = ("f16", "bf16")


def check_emulated(name: str) -> str:
    if name not in EMULATED:
        raise OvdebugError(f"Cannot emulate {name!r}. Choose {' or '.join(EMULATED)}.")
    return name


def round_through(values: np.ndarray, name: str) -> np.ndarray:
    """Return float values as they would be after being stored in that type: beyond its range they become Inf."""
    with np.errstate(all="ignore"):
        return values.astype(ELEMENT_TYPES[name].dtype).astype(values.dtype)
