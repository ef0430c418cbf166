"""NumPy's .npy files."""

import io
import sys
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from ovdebug.errors import OvdebugError, ignoring
from ovdebug.formats.buffers import count_of, mapped, require_bytes, view_of
from ovdebug.formats.stored import Stored, UntypedError, Wanted
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.view import View, describe

_HEADER_BYTES = 1 << 14


def read(path: Path, wanted: Wanted) -> Stored:
    """Map a .npy file of any version, byte order or axis order."""
    return decode(mapped(path), wanted)


def decode(data: np.ndarray, wanted: Wanted) -> Stored:
    """Return the tensor in the bytes of a whole .npy file, without copying it."""
    header = io.BytesIO(data[:_HEADER_BYTES].tobytes())
    shape, fortran, dtype = _read_header(header)
    if dtype.hasobject:
        raise OvdebugError(
            "it holds pickled Python objects, which ovdebug never loads because they can run code. "
            "Save each tensor as a plain numeric array."
        )
    data = data[header.tell() :]
    stored_shape = shape[::-1] if fortran else shape
    if dtype.kind == "V" and dtype.names is None and dtype.itemsize in (1, 2):
        view = _unnamed(data, dtype.itemsize, stored_shape, wanted)
    else:
        element = element_type(dtype)
        require_bytes(data, count_of(shape) * dtype.itemsize, describe(element, shape))
        if not dtype.itemsize or (
            dtype.kind == "U" and data.view(f"{dtype.byteorder}u4").max(initial=0) > sys.maxunicode
        ):
            raise OvdebugError("its strings are damaged. Save it again with numpy.save.")
        view = View(element, stored_shape, data.view(dtype).reshape(stored_shape))
    return Stored(View(view.element, shape, view.storage.T) if fortran else view)


def write(path: Path, view: View) -> None:
    with path.open("wb") as file:
        encode(file, view)


def encode(file: IO[bytes], view: View) -> None:
    """Write version 1, C order, little-endian, as GenAI's C++ `from_npy` needs. bf16 and the like are widened."""
    if view.element.kind == "string":
        strings = np.array(view.array().tolist(), dtype=str).reshape(view.shape)
        np.lib.format.write_array(file, strings, version=(1, 0))
        return
    dtype = view.element.wide.newbyteorder("<")
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": view.shape})
    for chunk in view.chunks():
        file.write(chunk.astype(dtype, copy=False).tobytes())


def _read_header(header: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        major, _ = np.lib.format.read_magic(header)
        if major not in (1, 2, 3):
            raise ValueError(f"its version is {major}")
        with ignoring():  # The header is Python source, of which Python has opinions.
            # Version 3 differs from 2 only in the names of fields, which no tensor has.
            parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = parse(header)
    except (ValueError, TypeError, IndexError, SyntaxError, TokenError, RecursionError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise OvdebugError(f"its .npy header is cut short or damaged ({cause}). Copy or save it again.") from error
    return tuple(map(int, shape)), fortran, dtype


def _unnamed(data: np.ndarray, itemsize: int, shape: tuple[int, ...], wanted: Wanted) -> View:
    """numpy.save writes bf16 and f8 arrays as bytes without a type."""
    lent = wanted.like.element if wanted.like is not None and not wanted.like.element.standard else None
    element = wanted.element or lent
    if element is None or element.bits != 8 * itemsize:
        usual = "bf16" if itemsize == 2 else "f8e4m3"
        raise UntypedError(f"numpy.save left out the type of its {itemsize}-byte values. Give it: --dtype {usual}.")
    return view_of(data, element, shape)
