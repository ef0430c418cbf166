"""Plain data on disk: strict JSON, with its arrays in a safetensors file of the same name. Nothing is pickled."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import replacing, write_text
from ovdebug.formats.safetensors import Archive, write_arrays

_TAG = "$"
# From this length on, a list of floats goes to the safetensors file: sound is such a list.
_LONG = 32

# Gives the dataclass of a name in a document, or raises KeyError.
Classes = Callable[[str], type]
Naming = Callable[[type], str]


def qualified(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def write_document(path: Path, value: Any, naming: Naming = qualified) -> None:
    """Write a value. The JSON comes last and at once, so a document is there whole or not at all."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_packed(value, arrays, naming), allow_nan=False)
    if arrays:
        with replacing(path.with_suffix(".safetensors")) as scratch:
            write_arrays(scratch, arrays)
    write_text(path, text)


def read_document(path: Path, classes: Classes) -> Any:
    beside = path.with_suffix(".safetensors")
    try:
        archive = Archive(beside) if beside.is_file() else None
    except OvdebugError as error:
        raise OvdebugError(f"Cannot read {beside}: {error}") from error

    read: dict[str, np.ndarray] = {}

    def unpacked(entry: dict[str, Any]) -> Any:
        match entry.pop(_TAG, None):
            case None:
                return entry
            case "array" | "floats" as tag:
                if archive is None:
                    raise FileNotFoundError(f"{beside.name} is missing")
                if (values := read.get(entry["name"])) is None:
                    values = read[entry["name"]] = np.array(archive.view(entry["name"]).array())
                return values if tag == "array" else values.tolist()
            case "float":
                return float(entry["value"])
            case "tuple" | "set" | "dict" as tag:
                return {"tuple": tuple, "set": set, "dict": dict}[tag](entry["items"])
            case name:
                return classes(name)(**entry)

    return json.loads(path.read_bytes(), object_hook=unpacked)


def digest(value: Any) -> str:
    """Return a key that equal values share."""
    arrays: dict[str, np.ndarray] = {}
    hasher = hashlib.sha256(json.dumps(_packed(value, arrays, qualified), sort_keys=True).encode())
    for array in arrays.values():
        hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()


def _packed(value: Any, arrays: dict[str, np.ndarray], naming: Naming) -> Any:
    def pack(item: Any) -> Any:
        return _packed(item, arrays, naming)

    match value:
        case np.generic():
            return pack(value.item())
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {_TAG: "float", "value": str(value)}
        case list() if len(value) < _LONG or not all(type(item) is float for item in value):
            return [pack(item) for item in value]
        case np.ndarray() | list():
            # An array that a value holds many times is stored once.
            name = next((name for name, known in arrays.items() if known is value), str(len(arrays)))
            arrays[name] = np.asarray(value)
            return {_TAG: "floats" if isinstance(value, list) else "array", "name": name}
        case tuple():
            return {_TAG: "tuple", "items": [pack(item) for item in value]}
        case set() | frozenset():
            return {_TAG: "set", "items": [pack(item) for item in sorted(value)]}
        case dict() if _TAG not in value and all(isinstance(key, str) for key in value):
            return {key: pack(item) for key, item in value.items()}
        case dict():
            return {_TAG: "dict", "items": [[pack(key), pack(item)] for key, item in value.items()]}
    fields = {field.name: pack(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {_TAG: naming(type(value)), **fields}
