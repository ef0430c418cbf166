"""OpenVINO's element types, and the NumPy type that holds each one's true values."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ovdebug.errors import OvdebugError

# The sixteen values of NormalFloat4, in the order of their codes.
NF4_VALUES = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    dtype=np.float32,
)


@dataclass(frozen=True, slots=True)
class ElementType:
    """An element type under its OpenVINO name. `dtype` may be wider than `bits` where NumPy has no equal."""

    name: str
    dtype: np.dtype
    bits: int
    kind: Literal["boolean", "integer", "float", "string"]

    def __str__(self) -> str:
        return self.name

    @property
    def packed(self) -> bool:
        """Whether several values share a byte in an `ov.Tensor`."""
        return 0 < self.bits < 8

    @property
    def standard(self) -> bool:
        """Whether NumPy holds the type without ml_dtypes, so that `.npy` files and `ov.Tensor.data` do too."""
        return not self.packed and self.dtype.type.__module__ == "numpy"

    @property
    def wide(self) -> np.dtype:
        """The smallest type of NumPy's own that holds every value."""
        if self.standard or self.dtype.type.__module__ == "numpy":
            return self.dtype
        return np.dtype(np.float32 if self.kind == "float" else np.int8 if self.name[0] == "i" else np.uint8)

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self.kind == "string":
            raise OvdebugError("Strings have no lowest or highest value. Choose a numeric type.")
        if self.name == "nf4":
            return -1.0, 1.0
        if self.kind == "float":
            info = ml_dtypes.finfo(self.dtype)
            return float(info.min), float(info.max)
        if self.name[0] == "i":
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return 0, 1 if self.kind == "boolean" else 2**self.bits - 1

    def nbytes(self, count: int) -> int:
        """Return the bytes that `count` values take in an `ov.Tensor`."""
        group = 24 if self.bits in (3, 6) else 8
        return -(-count * self.bits // group) * group // 8


# Where two types share a dtype, the first stands for arrays of that dtype.
ELEMENT_TYPES = {
    element.name: element
    for element in (
        ElementType("boolean", np.dtype(np.bool_), 8, "boolean"),
        *(ElementType(f"f{bits}", np.dtype(f"float{bits}"), bits, "float") for bits in (16, 32, 64)),
        *(ElementType(f"i{bits}", np.dtype(f"int{bits}"), bits, "integer") for bits in (8, 16, 32, 64)),
        *(ElementType(f"u{bits}", np.dtype(f"uint{bits}"), bits, "integer") for bits in (8, 16, 32, 64)),
        ElementType("bf16", np.dtype(ml_dtypes.bfloat16), 16, "float"),
        ElementType("f8e4m3", np.dtype(ml_dtypes.float8_e4m3fn), 8, "float"),
        ElementType("f8e5m2", np.dtype(ml_dtypes.float8_e5m2), 8, "float"),
        ElementType("f8e8m0", np.dtype(ml_dtypes.float8_e8m0fnu), 8, "float"),
        ElementType("f4e2m1", np.dtype(ml_dtypes.float4_e2m1fn), 4, "float"),
        ElementType("nf4", np.dtype(np.float32), 4, "float"),
        ElementType("i4", np.dtype(ml_dtypes.int4), 4, "integer"),
        ElementType("u4", np.dtype(ml_dtypes.uint4), 4, "integer"),
        ElementType("u2", np.dtype(ml_dtypes.uint2), 2, "integer"),
        *(ElementType(f"u{bits}", np.dtype(np.uint8), bits, "integer") for bits in (1, 3, 6)),
        ElementType("string", np.dtype(np.str_), 0, "string"),
    )
}
_BY_DTYPE = {element.dtype: element for element in reversed(ELEMENT_TYPES.values())}
_BY_NAME = {dtype.name: element for dtype, element in _BY_DTYPE.items()} | ELEMENT_TYPES


def element_type(spec: Any) -> ElementType:
    """Return the element type for an OpenVINO name ('bf16'), a NumPy name or dtype, or an `ov.Type`."""
    if isinstance(spec, ElementType):
        return spec
    if hasattr(spec, "to_string"):
        spec = spec.to_string()
    # Names never reach np.dtype, to which 'i8' and 'u4' mean 64 and 32 bits.
    if isinstance(spec, str):
        found = _BY_NAME.get(spec.lower().replace("fp", "f"))
    else:
        dtype = np.dtype(spec)
        found = ELEMENT_TYPES["string"] if dtype.kind in "UST" else _BY_DTYPE.get(dtype) or _BY_NAME.get(dtype.name)
        spec = dtype.name
    if found is None:
        raise OvdebugError(f"OpenVINO has no element type {spec!r}. Use one of: {', '.join(ELEMENT_TYPES)}.")
    return found
