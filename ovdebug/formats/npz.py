"""NumPy's .npz archives. A member that is not compressed is mapped like a .npy file."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.formats import npy
from ovdebug.formats.buffers import mapped, require_parsable
from ovdebug.formats.stored import Member, Stored, Wanted
from ovdebug.tensors.view import View

# A member's own header: the signature, then the lengths of the name and of the extra field that precede its data.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_PIECE = 1 << 20


def members(path: Path) -> list[Member]:
    with _opened(path) as archive:
        infos = archive.infolist()
    if any(info.filename.endswith("/data.pkl") for info in infos):
        from ovdebug.formats import pytorch

        return pytorch.members(path)
    arrays = (info for info in infos if info.filename.endswith(".npy"))
    return [Member(info.filename.removesuffix(".npy"), partial(_read, path, info)) for info in arrays]


def write_all(path: Path, views: Mapping[str, View]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, view in views.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.encode(file, view)


def _read(path: Path, info: zipfile.ZipInfo, wanted: Wanted) -> Stored:
    # Opening the member checks its header, also where its data is then mapped.
    with _opened(path) as archive, archive.open(info) as file:
        if info.compress_type == zipfile.ZIP_STORED and info.file_size > _PIECE:
            data = mapped(path)
            _, *lengths = _LOCAL_HEADER.unpack_from(data.data, info.header_offset)
            data = data[info.header_offset + _LOCAL_HEADER.size + sum(lengths) :][: info.file_size]
        else:
            require_parsable(info.file_size, "compressed data")
            inflated = bytearray()
            while piece := file.read(_PIECE):
                inflated += piece
            data = np.frombuffer(inflated, np.uint8)
    return npy.decode(data, wanted)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise OvdebugError(f"its zip archive is cut short or damaged ({error}). Copy or save it again.") from error
