"""Dumps of the NPU plugin's NPUW: raw bytes, with their type and shape in a .txt file beside them."""

import re
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.formats.buffers import mapped, view_of
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.tensors.elements import element_type

_SIDECAR = re.compile(rb"(?:\xef\xbb\xbf)?\s*(boolean|(?:[fiu]|bf|nf)\d\w*) +\[([\d, ]{0,200})\]\s*")
# A type and a shape take fewer bytes. A longer .txt is something else, and is not read.
_LONGEST_SIDECAR = 256
_ITERATION = re.compile(r"(.+)_iter_(\d+)(_(?:input|output)_\d+.*)")


def sidecar_of(path: Path) -> re.Match[bytes] | None:
    """Return the type and the shape that describe `path`, which is either file of the pair."""
    for sidecar in (path.with_suffix(".txt"), path.with_suffix(".TXT")):
        if sidecar.is_file() and sidecar.stat().st_size < _LONGEST_SIDECAR:
            return _SIDECAR.fullmatch(sidecar.read_bytes())
    return None


def read(path: Path, wanted: Wanted) -> Stored:
    sidecar = sidecar_of(path)
    data = path if path.suffix.lower() == ".bin" else path.with_suffix(".bin")
    if sidecar is None or not data.is_file():
        raise OvdebugError(f"it only describes {data.name}, which is missing. Copy both files.")
    shape = [int(size) for size in re.findall(rb"\d+", sidecar[2])]
    return Stored(view_of(mapped(data), element_type(sidecar[1].decode()), shape))


def is_index(path: Path) -> bool:
    """Whether this is a list of a subgraph's files, and no tensor."""
    return path.name.endswith(("_ilist.txt", "_olist.txt"))


def place(path: Path) -> tuple[int, str] | None:
    """Return the iteration in a file's name, and the name without it."""
    match = _ITERATION.fullmatch(path.stem)
    return (int(match[2]), match[1] + match[3]) if match else None
