"""OpenVINO's element types, and the NumPy type that holds each one's true values."""

from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Literal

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
    dtype_name: str
    bits: int
    kind: Literal["boolean", "integer", "float", "string"]

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> np.dtype:
        return _dtype(self.dtype_name)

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
            info = (np if self.standard else import_module("ml_dtypes")).finfo(self.dtype)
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
        ElementType("boolean", "bool", 8, "boolean"),
        *(ElementType(f"f{bits}", f"float{bits}", bits, "float") for bits in (16, 32, 64)),
        *(ElementType(f"i{bits}", f"int{bits}", bits, "integer") for bits in (8, 16, 32, 64)),
        *(ElementType(f"u{bits}", f"uint{bits}", bits, "integer") for bits in (8, 16, 32, 64)),
        ElementType("bf16", "bfloat16", 16, "float"),
        ElementType("f8e4m3", "float8_e4m3fn", 8, "float"),
        ElementType("f8e5m2", "float8_e5m2", 8, "float"),
        ElementType("f8e8m0", "float8_e8m0fnu", 8, "float"),
        ElementType("f4e2m1", "float4_e2m1fn", 4, "float"),
        ElementType("nf4", "float32", 4, "float"),
        ElementType("i4", "int4", 4, "integer"),
        ElementType("u4", "uint4", 4, "integer"),
        ElementType("u2", "uint2", 2, "integer"),
        *(ElementType(f"u{bits}", "uint8", bits, "integer") for bits in (1, 3, 6)),
        ElementType("string", "str", 0, "string"),
    )
}
_BY_NAME = {element.dtype_name: element for element in reversed(ELEMENT_TYPES.values())} | ELEMENT_TYPES


def element_type(spec: Any) -> ElementType:
    """Return the element type for an OpenVINO name ('bf16'), a NumPy name or dtype, or an `ov.Type`."""
    if isinstance(spec, ElementType):
        return spec
    if not isinstance(spec, np.dtype | str):
        spec = spec.to_string() if hasattr(spec, "to_string") else np.dtype(spec)
    found = _look_up(spec)
    if found is None:
        raise OvdebugError(f"OpenVINO has no element type {str(spec)!r}. Use one of: {', '.join(ELEMENT_TYPES)}.")
    return found


@lru_cache(maxsize=256, typed=True)
def _look_up(spec: np.dtype | str) -> ElementType | None:
    # Names never reach np.dtype, to which 'i8' and 'u4' mean 64 and 32 bits.
    if isinstance(spec, str):
        return _BY_NAME.get(spec.lower().replace("fp", "f"))
    return ELEMENT_TYPES["string"] if spec.kind in "UST" else _BY_NAME.get(spec.name)


@cache
def _dtype(name: str) -> np.dtype:
    # Importing ml_dtypes takes several times as long as importing NumPy, so only a tensor of its types pays for it.
    return np.dtype(getattr(np, "str_" if name == "str" else name, None) or getattr(import_module("ml_dtypes"), name))
