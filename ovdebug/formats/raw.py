"""Bytes without a header, laid out like an `ov.Tensor`: what benchmark_app takes and `ndarray.tofile` writes."""

from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.formats.buffers import count_of, mapped, view_of
from ovdebug.formats.stored import Stored, UntypedError, Wanted
from ovdebug.tensors.packing import pack
from ovdebug.tensors.view import View, describe


def read(path: Path, wanted: Wanted) -> Stored:
    """Map the file as flat values of the given type, or of the type of the tensor that it is compared with."""
    element = wanted.element or (wanted.like.element if wanted.like is not None else None)
    if element is None:
        raise UntypedError("raw bytes record no type and no shape. Give them, as in --dtype f32 --shape 1,5,576.")
    data, shape = mapped(path), wanted.likely_shape
    if shape is None or -1 in shape:
        count = data.size * 8 // (element.bits or 8)
        if element.bits and element.nbytes(count) != data.size:
            raise OvdebugError(f"its {data.size:,} bytes are no whole number of {element} values. Check the type.")
    else:
        count = count_of(shape)
        if element.bits and element.nbytes(count) != data.size:
            each = data.size / count if count else 0
            other = f"has values of {each:.0f} bytes" if each in (1, 2, 4, 8) else "is another tensor"
            raise OvdebugError(
                f"it has {data.size:,} bytes, but {describe(element, shape)} takes {element.nbytes(count):,}. "
                f"It is cut short or {other}: check --dtype and --shape."
            )
    return Stored(view_of(data, element, (count,)), has_shape=False, has_type=False)


def write(path: Path, view: View) -> None:
    """Write the values in their own type, packed where they are smaller than a byte."""
    if view.element.kind == "string":
        raise OvdebugError("raw bytes cannot hold strings. Save them as .npy.")
    with path.open("wb") as file:
        for chunk in view.chunks():
            file.write(pack(chunk, view.element).data)
