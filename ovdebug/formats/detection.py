"""Which reader takes a file. Its first bytes decide where they can, because suffixes are shared and misapplied."""

import re
import stat
from pathlib import Path

from ovdebug.errors import OvdebugError

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".bin", ".raw", ".ieb", ".json", ".txt", ".csv", ".tsv")

_BY_SUFFIX = {
    ".npy": "npy.read",
    ".npz": "npz.members",
    ".safetensors": "safetensors.members",
    ".pt": "pytorch.members",
    ".pth": "pytorch.members",
}
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def reader_name(path: Path, may_be_empty: bool = False) -> str:
    """Return `module.function`, which is imported only then. A `members` function lists several tensors."""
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
    if suffix in (".bin", ".raw"):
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
