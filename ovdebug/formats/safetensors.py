"""safetensors files, mapped and not copied, with bf16 and f8 values in their true types."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ovdebug.errors import OvdebugError
from ovdebug.formats.buffers import MAX_RANK, FileBytes, count_of
from ovdebug.formats.stored import Member, Stored, Wanted
from ovdebug.tensors.elements import ELEMENT_TYPES, ElementType, element_type
from ovdebug.tensors.view import View, describe

_OTHER_CODES = {"boolean": "BOOL", "f8e4m3": "F8_E4M3", "f8e5m2": "F8_E5M2", "f8e8m0": "F8_E8M0"}
_CODES = {name: _OTHER_CODES.get(name, name.upper()) for name, element in ELEMENT_TYPES.items() if element.bits >= 8}
_ELEMENTS = {code: ELEMENT_TYPES[name] for name, code in _CODES.items()}
_METADATA = "__metadata__"
# The library reads no longer header.
_MAX_HEADER_BYTES = 100_000_000
_WRITE_BUFFER_BYTES = 1 << 18
_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Archive:
    """The tensors and the metadata of one file. The file is mapped only while one of its views is in use."""

    def __init__(self, path: Path) -> None:
        try:
            # The library checks the header against the file, but its NumPy loader copies and has no f8.
            with safe_open(path, framework="numpy") as checked:
                self.metadata: dict[str, str] = checked.metadata() or {}
        except SafetensorError as error:
            raise OvdebugError(
                f"it is cut short or its header is damaged ({error}). Copy or write it again."
            ) from error
        self._file = FileBytes(path)

    @property
    def names(self) -> list[str]:
        return list(self._layout[0])

    def place(self, name: str) -> tuple[int, ElementType, tuple[int, ...]]:
        """Return where a tensor's bytes begin in the file, with its type and its shape."""
        header, start = self._layout
        entry = header[name]
        element, shape = _ELEMENTS.get(entry["dtype"]), tuple(entry["shape"])
        if element is None:
            found = describe(entry["dtype"], shape)
            raise OvdebugError(f"{name!r} is {found}, a type that OpenVINO lacks. Save it as F32.")
        if len(shape) > MAX_RANK or 0 in shape:
            count_of(shape)  # The library has checked any other shape against the tensor's bytes.
        return start + entry["data_offsets"][0], element, shape

    def view(self, name: str) -> View:
        offset, element, shape = self.place(name)
        return View(element, shape, np.ndarray(shape, element.dtype, self._file.buffer(), offset))

    @cached_property
    def _layout(self) -> tuple[dict[str, Any], int]:
        """Each tensor's description, and where the first one's values start."""
        content = self._file.buffer()
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        header.pop(_METADATA, None)
        return header, start


def members(path: Path) -> list[Member]:
    archive = Archive(path)
    return [Member(name, partial(_read, archive, name)) for name in archive.names]


def write_all(path: Path, views: Mapping[str, View]) -> None:
    """Write tensors in their own types. Those of less than a byte are widened."""
    arrays = {}
    for name, view in views.items():
        if view.element.kind == "string" or name == _METADATA:
            raise OvdebugError("safetensors holds no strings, and no tensor named __metadata__. Save it as .npz.")
        arrays[name] = view.array().astype(view.element.wide) if view.element.packed else view.array()
    write_arrays(path, arrays)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    """Write arrays of types that safetensors has. A failure of the disk is an OSError.

    The library's writer is slow over the hundreds of small tensors that a step has.
    """
    entries = [f'"{_METADATA}":{_json(metadata)}'] if metadata else []
    # The widest types go first, which aligns every tensor.
    names, end = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)), 0
    for name in names:
        array = arrays[name]
        start, end = end, end + array.nbytes
        entries.append(f'{_described(name, array.dtype, array.shape)},"data_offsets":[{start},{end}]}}')
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise OSError("its names and strings are too long for a safetensors header")
    path.unlink(missing_ok=True)  # Writing over a file would pull the values from under its views.
    with path.open("wb", buffering=_WRITE_BUFFER_BYTES) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_stored(arrays[name]))


@lru_cache(maxsize=4096)
def _described(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> str:
    """Return the start of a tensor's entry in the header. It is the same in most steps of a trace."""
    if (element := element_type(dtype).name) not in _CODES:
        raise OSError(f"safetensors has no type {element}")
    return f'{_json(name)}:{{"dtype":"{_CODES[element]}","shape":{_json(shape)}'


def _stored(array: np.ndarray) -> Any:
    """Return the values as one little-endian buffer."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("<"))
    # Copying a small array is quicker than making a view of it.
    return array.tobytes() if array.nbytes < _WRITE_BUFFER_BYTES else array.ravel().view(np.uint8)


def _read(archive: Archive, name: str, wanted: Wanted) -> Stored:
    return Stored(archive.view(name))
