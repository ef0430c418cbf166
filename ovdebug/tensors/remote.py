"""Bringing a `RemoteTensor` to the host."""

import math
import sys
from typing import Any

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.tensors.elements import ELEMENT_TYPES


def to_host(remote: Any) -> Any:
    """Return an `ov.Tensor` with a copy of the values of a tensor that lives on a device."""
    ov = sys.modules["openvino"]
    shape = ov.Shape(list(remote.get_shape()))
    reason = "no element type has its size"
    # Python cannot ask a RemoteTensor for its type, but `copy_to` refuses every other one.
    for element in ELEMENT_TYPES.values():
        if element.bits and element.nbytes(math.prod(shape)) == remote.get_byte_size():
            host = ov.Tensor(getattr(ov.Type, element.name), shape)
            try:
                remote.copy_to(host)
            except RuntimeError as error:
                reason = native_reason(error)
            else:
                return host
    raise OvdebugError(
        f"Cannot copy this tensor from {remote.get_device_name()}: {reason}. "
        "Copy it into an ov.Tensor of its type with `copy_to`, and give that."
    )
