"""safetensors files, mapped and not copied, with bf16 and f8 values in their true types."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ovdebug.errors import OvdebugError
from ovdebug.formats.buffers import mapped, view_of
from ovdebug.formats.stored import Member, Stored, Wanted
from ovdebug.tensors.elements import ELEMENT_TYPES, ElementType
from ovdebug.tensors.view import View, describe

_OTHER_NAMES = {"BOOL": "boolean", "F8_E4M3": "f8e4m3", "F8_E5M2": "f8e5m2", "F8_E8M0": "f8e8m0"}


class Archive:
    """The tensors and the metadata of one file."""

    def __init__(self, path: Path) -> None:
        try:
            # The library checks the header against the file, but its NumPy loader copies and has no f8.
            with safe_open(path, framework="numpy") as checked:
                self.metadata: dict[str, str] = checked.metadata() or {}
        except SafetensorError as error:
            raise OvdebugError(
                f"it is cut short or its header is damaged ({error}). Copy or write it again."
            ) from error
        data = mapped(path)
        end = 8 + int.from_bytes(data[:8].tobytes(), "little")
        self._header = json.loads(data[8:end].tobytes())
        self._header.pop("__metadata__", None)
        self._data, self._start = data[end:], end

    @property
    def names(self) -> list[str]:
        return list(self._header)

    def place(self, name: str) -> tuple[int, ElementType, tuple[int, ...]]:
        """Return where a tensor's bytes begin in the file, with its type and its shape."""
        entry = self._header[name]
        element = ELEMENT_TYPES.get(_OTHER_NAMES.get(entry["dtype"], entry["dtype"].lower()))
        if element is None:
            found = describe(entry["dtype"], entry["shape"])
            raise OvdebugError(f"{name!r} is {found}, a type that OpenVINO lacks. Save it as F32.")
        return self._start + entry["data_offsets"][0], element, tuple(entry["shape"])

    def view(self, name: str) -> View:
        return view_of(self._data[slice(*self._header[name]["data_offsets"])], *self.place(name)[1:])


def members(path: Path) -> list[Member]:
    archive = Archive(path)
    return [Member(name, partial(_read, archive, name)) for name in archive.names]


def write_all(path: Path, views: Mapping[str, View]) -> None:
    """Write tensors in their own types. Those of less than a byte are widened."""
    arrays = {}
    for name, view in views.items():
        if view.element.kind == "string" or name == "__metadata__":
            raise OvdebugError("safetensors holds no strings, and no tensor named __metadata__. Save it as .npz.")
        arrays[name] = view.array().astype(view.element.wide) if view.element.packed else view.array()
    write_arrays(path, arrays)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    """Write arrays of types that safetensors has. A failure of the disk is an OSError."""
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _read(archive: Archive, name: str, wanted: Wanted) -> Stored:
    return Stored(archive.view(name))
