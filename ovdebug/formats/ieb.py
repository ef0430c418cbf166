"""Dumps of OpenVINO's CPU plugin (`OV_CPU_BLOB_DUMP_DIR`). Its text and its binary files both end in .ieb."""

import re
import struct
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.formats import text
from ovdebug.formats.buffers import count_of, mapped, require_bytes, reshaped, view_of
from ovdebug.formats.nodes import DumpedPort
from ovdebug.formats.stored import Rounding, Stored, UndecodableError, Wanted
from ovdebug.tensors.casting import cast
from ovdebug.tensors.elements import ELEMENT_TYPES, ElementType, element_type
from ovdebug.tensors.view import View

HEADER = re.compile(r"(\w+) (\d)D shape: ((?:\d{1,18} )*)\((\d{1,18})\) by address")
_BINARY = struct.Struct("<4s2sBB7I4x2Q16x")
_STEM = re.compile(r"#(\d+)_([^_]*)_(.+?)(?:_iter(\d+))?_((?:in|out|blb)\d+)")
# The type is stored as the number of an enum, which lost its first entry in 2025 while the format kept its version.
_CODES = {
    **{1: "boolean", 2: "bf16", 3: "f16", 4: "f32", 5: "f64", 6: "i4", 7: "i8", 8: "i16", 9: "i32", 10: "i64"},
    **{14: "u4", 16: "u8", 17: "u16", 18: "u32", 19: "u64"},
}
_SIBLINGS = 500


@dataclass(frozen=True, slots=True)
class _Header:
    code: int
    shape: tuple[int, ...]
    offset: int
    size: int

    def readings(self) -> dict[int, ElementType]:
        """Return the types that fit the size of the data, by how far their numbering is from the current one."""
        named = {shift: ELEMENT_TYPES[name] for shift in (0, 1) if (name := _CODES.get(self.code - shift))}
        count = count_of(self.shape)
        return {shift: element for shift, element in named.items() if count * element.dtype.itemsize == self.size}


def read_binary(path: Path, wanted: Wanted) -> Stored:
    header = _header(path)
    data = mapped(path)[header.offset :]
    require_bytes(data, header.size, "the data in its header")
    return Stored(view_of(data, _element(path, header, wanted), header.shape))


def read_text(path: Path, wanted: Wanted) -> Stored:
    line, _, rest = text.head(path).partition("\n")
    match = HEADER.match(line)
    shape = [int(size) for size in match[3].split()] if match else []
    if match is None or len(shape) != int(match[2]) or count_of(shape) != int(match[4]):
        raise OvdebugError("it does not start like a dump of the CPU plugin, text or binary. Copy or dump it again.")
    element = element_type(match[1])
    if count_of(shape) and not rest.strip():
        raise UndecodableError(
            "it has a header and no values, as for a type that the plugin cannot print. "
            "Dump it with OV_CPU_BLOB_DUMP_FORMAT=BIN."
        )
    values = text.read_column(path)
    text.require_count(values, count_of(shape))
    view = reshaped(View(element, values.shape, cast(values.array(), element)), shape)
    # Six digits single out a value of 16 bits, so only wider ones have lost any.
    return Stored(view, rounding=Rounding(digits=6) if element.kind == "float" and element.bits > 16 else None)


def port_of(path: Path) -> DumpedPort | None:
    """Return what a file's name says of its tensor, or None if this plugin did not name it."""
    match = _STEM.fullmatch(path.stem) if path.suffix.lower() == ".ieb" else None
    if match is None:
        return None
    order, kind, node, step, port = match.group(1, 2, 3, 4, 5)
    return DumpedPort(
        path, "CPU", step=int(step or 0), kind=kind, node=node, port=port, graph=f"#{order}", order=int(order)
    )


def _header(path: Path) -> _Header:
    with path.open("rb") as file:
        start = file.read(_BINARY.size)
    if len(start) < _BINARY.size:
        raise OvdebugError("it is cut short within its header. Copy or dump it again.")
    magic, version, code, rank, *sizes, offset, size = _BINARY.unpack(start)
    if magic != b"IEB0" or version != b"\0\1" or rank > len(sizes) or offset < _BINARY.size:
        raise OvdebugError("its header is not that of .ieb version 0.1. Dump it again, as text.")
    return _Header(code, tuple(sizes[:rank]), offset, size)


def _element(path: Path, header: _Header, wanted: Wanted) -> ElementType:
    readings = header.readings()
    if not readings:
        raise OvdebugError(
            f"no known type has the code {header.code} and fills the shape {list(header.shape)} with "
            f"{header.size:,} bytes. Dump it again, as text."
        )
    if len(readings) > 1 and header.size:
        if wanted.element is not None and wanted.element in readings.values():
            return wanted.element
        shift = _numbering(path.parent)
        if shift is None:
            first, second = readings.values()
            raise OvdebugError(
                f"its type code {header.code} means {first} in recent builds of OpenVINO and {second} in those up to "
                f"early 2025, and no other .ieb file beside it tells which. Give --dtype {first} or --dtype {second}, "
                "or dump an input too."
            )
        readings = {shift: readings[shift]}
    element = next(iter(readings.values()))
    if element.packed:
        raise UndecodableError(f"the plugin does not dump {element} values in a known order. Choose another port.")
    return element


def _numbering(folder: Path) -> int | None:
    """Return the numbering of types that the other dumps of a folder agree on."""
    shifts: set[int] = set()
    for sibling in islice(folder.glob("*.[iI][eE][bB]"), _SIBLINGS):
        try:
            readings = _header(sibling).readings()
        except (OSError, OvdebugError):
            continue
        if len(readings) == 1:
            shifts.update(readings)
    return shifts.pop() if len(shifts) == 1 else None
