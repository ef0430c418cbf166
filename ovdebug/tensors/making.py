"""Tensors to probe a layer with. Each is an `ov.Tensor` of any element type, ready to be fed or assigned."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.tensors.convert import as_view, is_tensor, to_numpy, to_tensor
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.view import View, describe

Shape = int | Sequence[int]
_WITH_INFINITY = ("f64", "f32", "f16", "bf16", "f8e5m2")


def zeros(shape: Shape, dtype: Any = "f32") -> Any:
    """Return zeros, or empty strings. f8e8m0 has no zero, and is refused."""
    return _filled(shape, "" if element_type(dtype).kind == "string" else 0, dtype)


def ones(shape: Shape, dtype: Any = "f32") -> Any:
    """Return ones."""
    return _filled(shape, 1, dtype)


def lowest(shape: Shape, dtype: Any = "f32") -> Any:
    """Return the type's lowest value: -Inf where it has one."""
    element = element_type(dtype)
    return _filled(shape, -math.inf if element.name in _WITH_INFINITY else element.limits[0], element)


def highest(shape: Shape, dtype: Any = "f32") -> Any:
    """Return the type's highest value: Inf where it has one."""
    element = element_type(dtype)
    return _filled(shape, math.inf if element.name in _WITH_INFINITY else element.limits[1], element)


def ramp(shape: Shape, dtype: Any = "f32", *, start: float | None = None, stop: float | None = None) -> Any:
    """Return values that rise evenly in row-major order, from `start` to `stop`, both included.

    By default they count 0, 1, 2 and so on, more slowly where the type's range would end first.
    """
    element, dims = element_type(dtype), _dims(shape)
    low, high = element.limits
    first = max(low, 0) if start is None else start
    last = min(first + max(math.prod(dims) - 1, 0), high) if stop is None else stop
    values = np.linspace(first, last, math.prod(dims)).reshape(dims)
    return to_tensor(values if element.kind == "float" else np.asarray(np.round(values)), element)


def from_bitmap(bits: Any, dtype: Any = "boolean") -> Any:
    """Return 1 where a bit is set and 0 elsewhere. `bits` is a tensor of 0 and 1, or a row of text such as "1101"."""
    rows = [bits] if isinstance(bits, str) else bits
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, str) for row in rows):
        if set("".join(rows)) - {"0", "1"}:
            raise OvdebugError(f"A bitmap is written with 0 and 1, not as {bits!r}.")
        digits = [[int(digit) for digit in row] for row in rows]
        bits = digits[0] if isinstance(bits, str) else digits
    return to_tensor(to_numpy(to_tensor(bits, "boolean")), dtype)


def from_bytes(data: str | bytes, dtype: Any = "u8", shape: Shape | None = None) -> Any:
    """Return bytes, or a string's UTF-8, read as values of `dtype` in the layout of an `ov.Tensor`."""
    raw, element = np.frombuffer(data.encode() if isinstance(data, str) else data, np.uint8), element_type(dtype)
    if not element.bits:
        raise OvdebugError("Bytes cannot be read as strings. Use `to_tensor` for a string tensor.")
    dims = (raw.size * 8 // element.bits,) if shape is None else _dims(shape)
    if (needed := element.nbytes(math.prod(dims))) != raw.size:
        raise OvdebugError(f"{describe(element, dims)} takes {needed} bytes, but there are {raw.size}.")
    return to_tensor(View.of_bytes(raw, element, dims))


def bf16_to_f32(tree: Any) -> Any:
    """Return nested tuples, lists and dicts with each bf16 tensor as f32, and all else as it was."""
    return _converted(tree, "bf16", "f32")


def f32_to_bf16(tree: Any) -> Any:
    """Return nested tuples, lists and dicts with each f32 tensor rounded to bf16, and all else as it was."""
    return _converted(tree, "f32", "bf16")


def first_scalar(x: Any) -> Any:
    """Return a tensor's first value as a Python number or string."""
    view = as_view(x)
    if not view.size:
        raise OvdebugError(f"{describe(view.element, view.shape)} is empty, so it has no first value.")
    return view.flat(0, 1).astype(view.element.wide).item()


def _dims(shape: Shape) -> tuple[int, ...]:
    dims = (shape,) if isinstance(shape, int) else tuple(map(int, shape))
    if any(size < 0 for size in dims):
        raise OvdebugError(f"The shape {list(dims)} has a negative size.")
    return dims


def _filled(shape: Shape, value: Any, dtype: Any) -> Any:
    return to_tensor(np.full(_dims(shape), value), dtype)


def _converted(tree: Any, source: str, target: str) -> Any:
    if isinstance(tree, Mapping):
        return {key: _converted(item, source, target) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_converted(item, source, target) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if not is_tensor(tree) or as_view(tree).element.name != source:
        return tree
    dtype = element_type(target).dtype
    if hasattr(tree, "bfloat16"):
        return tree.bfloat16() if target == "bf16" else tree.float()
    return tree.astype(dtype) if isinstance(tree, np.ndarray) else to_tensor(to_numpy(tree).astype(dtype))
