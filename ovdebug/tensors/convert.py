"""To and from `ov.Tensor`. No other module touches its `.data`, which shows bf16 as f16 and packed types as bytes."""

import sys
from typing import Any

import numpy as np

from ovdebug import telemetry
from ovdebug.errors import OvdebugError
from ovdebug.tensors.casting import cast
from ovdebug.tensors.elements import ElementType, element_type
from ovdebug.tensors.packing import pack
from ovdebug.tensors.remote import to_host
from ovdebug.tensors.view import View, describe

# f32 and i32, in which a tap sees nearly everything, are never the disguise of another type.
_LABELLED_TRULY = "fi"


def as_view(x: Any) -> View:
    """Return a view of an `ov.Tensor`, a `RemoteTensor`, a NumPy array, a torch tensor, a list or a number."""
    if isinstance(x, View):
        return x
    if isinstance(x, np.ndarray) and x.dtype != object:
        return View.of_array(np.asarray(x))
    if _is(x, "openvino", "RemoteTensor"):
        return _view_of_tensor(to_host(x))
    if _is(x, "openvino", "Tensor"):
        return _view_of_tensor(x)
    if _is(x, "torch", "Tensor"):
        return View.of_array(_torch_array(x.detach().cpu()))
    try:
        array = np.asarray(x.tolist() if isinstance(x, np.ndarray) else x)
    except ValueError as error:
        raise OvdebugError("The rows of this list differ in length, so it is no tensor. Pad them alike.") from error
    if array.dtype == object:
        raise OvdebugError(
            f"Cannot read this {type(x).__name__} as a tensor. "
            "Give an ov.Tensor, a NumPy array, a torch tensor or a list of numbers or strings."
        )
    return View.of_array(array)


def to_numpy(x: Any) -> np.ndarray:
    """Return a tensor's true values in its logical shape. Host memory is shared unless it must be decoded."""
    return as_view(x).array()


def to_tensor(x: Any, dtype: Any = None) -> Any:
    """Return an `ov.Tensor` that owns a copy of the values, in their own element type or in `dtype`."""
    telemetry.opt_out()
    import openvino as ov

    view = as_view(x)
    element = view.element if dtype is None else element_type(dtype)
    tensor = ov.Tensor(getattr(ov.Type, element.name), ov.Shape(list(view.shape)))
    _store(tensor, element, cast(view.array(), element))
    return tensor


def assign(target: Any, values: Any) -> None:
    """Write values of the same shape into a live tensor or array, converting them to its type."""
    host = to_host(target) if _is(target, "openvino", "RemoteTensor") else target
    if not is_tensor(host):
        raise OvdebugError(f"Cannot assign into a {type(target).__name__}. Give an ov.Tensor or a NumPy array.")
    view = as_view(host)
    array = conform(values, view.element, view.shape)
    if isinstance(host, np.ndarray):
        if not host.flags.writeable:
            raise OvdebugError("Cannot assign into a read-only array. Give a copy, or use `event.assign` in a hook.")
        if host.dtype.kind in "US" and array.size and np.any(array.astype(host.dtype).astype(str) != array):
            raise OvdebugError(f"These strings do not fit an array of {host.dtype}. Use a wider one.")
        host[...] = array
    elif _is(host, "torch", "Tensor"):
        source = sys.modules["torch"].from_numpy(array.astype(view.element.wide))
        host.detach().copy_(source)
    else:
        _store(host, view.element, array)
        if host is not target:
            target.copy_from(host)


def conform(values: Any, element: ElementType, shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` as an array that can stand in for a tensor of this type and shape."""
    view = as_view(values)
    if view.shape != shape:
        raise OvdebugError(
            f"Cannot assign {describe(view.element, view.shape)} to {describe(element, shape)}. "
            "Values are never broadcast: give the same shape."
        )
    return cast(view.array(), element)


def pass_through(source: Any, target: Any) -> np.ndarray:
    """Copy an `ov.Tensor` into another of its type, which takes its shape. Return a further copy of the values."""
    source.copy_to(target)
    data = source.data
    return (data if data.dtype.char in _LABELLED_TRULY else to_numpy(source)).copy()


def is_tensor(x: Any) -> bool:
    """Whether this is an array or a tensor of some library, and not a container or a number."""
    kinds = ("openvino", "Tensor"), ("openvino", "RemoteTensor"), ("torch", "Tensor")
    return isinstance(x, np.ndarray) or any(_is(x, *kind) for kind in kinds)


def raw_array(tensor: Any) -> np.ndarray:
    """Return an `ov.Tensor`'s memory as OpenVINO labels it, for copying into arrays that OpenVINO made."""
    return tensor.data


def _is(x: Any, module: str, name: str) -> bool:
    # An object cannot come from a library that is not loaded, so neither is imported here.
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name))


def _view_of_tensor(tensor: Any) -> View:
    element, shape = element_type(tensor.element_type), tuple(tensor.shape)
    if 0 in shape:
        return View(element, shape, np.empty(shape, element.dtype))
    if element.kind == "string":
        return View(element, shape, tensor.bytes_data.reshape(shape))
    if element.packed:
        return View.of_bytes(tensor.data.reshape(-1).view(np.uint8), element, shape)
    return View(element, shape, tensor.data.view(element.dtype))


def _store(tensor: Any, element: ElementType, values: np.ndarray) -> None:
    if values.size == 0:
        return
    if element.kind == "string":
        tensor.bytes_data = np.strings.encode(values.reshape(-1), "utf-8")
    elif element.packed:
        tensor.data.reshape(-1).view(np.uint8)[...] = pack(values, element)
    else:
        tensor.data.view(element.dtype)[...] = values


def _torch_array(tensor: Any) -> np.ndarray:
    element = element_type(str(tensor.dtype).removeprefix("torch."))
    if element.standard:
        return tensor.numpy()
    return tensor.view(getattr(sys.modules["torch"], f"int{element.bits}")).numpy().view(element.dtype)
