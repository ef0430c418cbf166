"""Putting values into another element type, refusing what it cannot hold."""

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.tensors.elements import NF4_VALUES, ElementType, element_type
from ovdebug.tensors.packing import nf4_codes


def cast(values: np.ndarray, element: ElementType) -> np.ndarray:
    """Return `values` in the element's dtype. Floats are rounded; nothing is wrapped, truncated or overflowed."""
    source = element_type(values.dtype)
    if source is element:
        return values
    if "string" in (source.kind, element.kind):
        raise OvdebugError(f"Cannot store {source} values as {element}. Give values of the same kind.")
    wide = values.astype(source.wide, copy=False)
    with np.errstate(all="ignore"):
        result, lost = _as_float(wide, element) if element.kind == "float" else _as_integer(wide, element)
    if lost.any():
        index = np.unravel_index(lost.argmax(), lost.shape)
        low, high = element.limits
        holds = f"{low:g} to {high:g}" if element.kind == "float" else f"whole numbers from {low} to {high}"
        raise OvdebugError(
            f"The value {wide[index]} at {[int(i) for i in index]} does not fit {element}, which holds {holds}. "
            "Check that these are the right values, or use a wider type."
        )
    return result


def _as_float(values: np.ndarray, element: ElementType) -> tuple[np.ndarray, np.ndarray]:
    result = np.asarray(NF4_VALUES[nf4_codes(values)]) if element.name == "nf4" else values.astype(element.dtype)
    rounded = result.astype(element.wide, copy=False)
    lost = (np.isnan(rounded) != np.isnan(values)) | (np.isinf(rounded) != np.isinf(values))
    if element.packed:  # These saturate without a sign of it.
        lost |= np.abs(values) > element.limits[1] * 1.001
    return result, np.asarray(lost)


def _as_integer(values: np.ndarray, element: ElementType) -> tuple[np.ndarray, np.ndarray]:
    low, high = element.limits
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
        fits = (values >= low) & (values < float(high + 1)) & (values == np.floor(values))
    else:
        values = values.view(np.uint8) if values.dtype.kind == "b" else values
        fits = (values >= low) & (values <= high)
    return values.astype(element.wide).astype(element.dtype, copy=False), np.asarray(~fits)
