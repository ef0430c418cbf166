"""Which reader takes a file. Its first bytes decide where they can, because suffixes are shared and misapplied."""

import re
import stat
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.files import as_text
from ovdebug.tensors.elements import ELEMENT_TYPES

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".bin", ".raw", ".ieb", ".json", ".txt", ".csv", ".tsv")

_BY_SUFFIX = {
    ".npy": "npy.read",
    ".npz": "npz.members",
    ".safetensors": "safetensors.members",
    ".pt": "pytorch.members",
    ".pth": "pytorch.members",
}
_RAW_SUFFIXES = (".bin", ".raw", *(f".{name}" for name in ELEMENT_TYPES))
_CONTROL = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def reader_name(path: Path, may_be_empty: bool = False, typed: bool = False) -> str:
    """Return `module.function`, which is imported only then. A `members` function lists several tensors.

    `typed` says that the user has given a type, which makes raw values of bytes that are in no format.
    """
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        raise OvdebugError(f"it is a {'folder' if stat.S_ISDIR(mode) else 'pipe or a device'}. Give a tensor file.")
    with path.open("rb") as file:
        start = file.read(256)
    refuse_pointer(start)
    suffix = path.suffix.lower()
    if start.startswith(b"\x93NUMPY"):
        return "npy.read"
    if suffix in (".bin", ".raw") and (name := _described_bytes(path)):
        return name
    if not start and (not may_be_empty or suffix in _BY_SUFFIX):
        raise OvdebugError("it is empty. Copy or write it again.")
    if suffix in _RAW_SUFFIXES or (typed and not start.startswith(b"IEB0") and is_raw(path)):
        return "npz.members" if start.startswith(b"PK\3\4") and _is_zip(path) else "raw.read"
    if start.startswith(b"PK\3\4") and suffix in (".xlsx", ".ods"):
        raise OvdebugError("it is a spreadsheet. Save it as CSV.")
    if start.startswith(b"PK\3\4") and suffix not in (".pt", ".pth"):
        return "npz.members"
    if _PICKLE.match(start) and suffix not in (".pt", ".pth", ".safetensors"):
        raise OvdebugError(
            "it is a pickle, which ovdebug never loads because it can run code. Save the tensor with numpy.save."
        )
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    return "ieb.read_binary" if start.startswith(b"IEB0") else _text_reader(path, suffix)


def is_raw(path: Path) -> bool:
    """Whether a file is named as raw values, or has no known suffix and is not text."""
    suffix = path.suffix.lower()
    if suffix in _RAW_SUFFIXES or suffix in (*SUFFIXES, ".pkl", ".pickle", ".xlsx", ".ods"):
        return suffix in _RAW_SUFFIXES
    with as_text(path.open("rb"), errors="replace") as file:
        # Small whole numbers in 16 bits look like UTF-16 that lacks its BOM.
        if file.encoding.endswith(("-le", "-be")):
            return True
        start = file.read(256)
    return bool(_CONTROL.search(start)) or 2 * sum(map(str.isascii, start)) < len(start)


def refuse_pointer(start: bytes) -> None:
    """Refuse what a clone holds in place of a large file."""
    if start.startswith(b"version https://git-lfs"):
        raise OvdebugError("it is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def _described_bytes(path: Path) -> str | None:
    from ovdebug.formats import gpu, llamacpp, npuw

    if gpu.BINARY_NAME.fullmatch(path.stem):
        return "gpu.read_binary"
    if npuw.sidecar_of(path):
        return "npuw.read"
    return "llamacpp.read" if path.name.startswith(llamacpp.PREFIX) and path.stat().st_size else None


def _text_reader(path: Path, suffix: str) -> str:
    from ovdebug.formats import gpu, ieb, npuw, text

    start = text.head(path)
    if suffix == ".json" and re.match(r'[\s\[]*\{\s*["}]', start):
        return "json_files.members"
    if gpu.HEADER.match(start):
        return "gpu.read_text"
    if suffix == ".ieb" or ieb.HEADER.match(start):
        return "ieb.read_text"
    return "npuw.read" if suffix == ".txt" and npuw.sidecar_of(path) else "text.read"


def _is_zip(path: Path) -> bool:
    import zipfile

    return zipfile.is_zipfile(path)
