"""Reading text, and writing files whole or not at all, under names that every operating system accepts."""

import ctypes
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path

from platformdirs import user_cache_path

from ovdebug.errors import OvdebugError, OvdebugWarning

StrPath = str | os.PathLike[str]

# Unless long paths are turned on, Windows leaves a folder 12 characters of its 260 for the name of a file.
_LONGEST_FOLDER = 248
_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9_]([a-z0-9_.-]{0,98}[a-z0-9_])?")


def is_remote(path: str) -> bool:
    """Looking at a network path would already send something."""
    return re.match(r"[\\/]{2}", path) is not None


def native_path(path: Path) -> Path:
    """On Windows, some pipelines open only paths within the code page. A folder's short name has only ASCII."""
    if sys.platform != "win32" or str(path).isascii():
        return path
    folder, name = (path, "") if path.is_dir() else (path.parent, path.name)
    short = ctypes.create_unicode_buffer(1 << 15)
    ctypes.windll.kernel32.GetShortPathNameW(str(folder.absolute()), short, len(short))
    return Path(short.value or folder, name)


def cache_root() -> Path:
    """Return where exports and releases are kept: `OVDEBUG_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("OVDEBUG_CACHE") or user_cache_path("ovdebug", appauthor=False)).absolute()


def gigabytes_in(variable: str) -> float | None:
    """Return the bytes that an environment variable gives in GB, if it is set."""
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not (number := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(GB?)?", text, re.IGNORECASE)):
        raise OvdebugError(f"{variable} is {text!r}. Set it to a number of GB, such as 8 or 0.5.")
    return float(number[1]) * 1e9


def advice_on(error: BaseException) -> str | None:
    """Windows says "not found" of a path that is too long, and "access is denied" of a file that is in use."""
    if sys.platform == "win32" and isinstance(error, OSError):
        longest = max(
            len(str(Path(x).absolute())) if isinstance(x, str) else 0 for x in (error.filename, error.filename2)
        )
        if isinstance(error, FileNotFoundError) and longest >= _LONGEST_FOLDER:
            return f"A path has {longest} characters. Choose a shorter one, or turn on Windows' LongPathsEnabled."
        if isinstance(error, PermissionError):
            return "If a program has it open, close that. Or choose another place."
    return None


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Put the file's name and the next step into a failure of the disk."""
    try:
        yield
    except OSError as error:
        advice = advice_on(error) or "Free some space or choose another place."
        raise OvdebugError(f"Cannot write {target}: {error.strerror or error}. {advice}") from error


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only when the block succeeds."""
    target = Path(path)
    scratch = target.parent / f".{uuid.uuid4().hex[:12]}.partial"
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def check_new_folder(folder: Path, purpose: str) -> None:
    """Refuse, before any work is done, a folder that `new_folder` could not make."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise OvdebugError(f"{folder} exists and is not empty. Give a new folder for {purpose}.")
    parent = next(one for one in folder.absolute().parents if one.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise OvdebugError(f"Cannot make {folder}, since nothing can be written in {parent}. Choose another place.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft that becomes `folder`, which may be there but empty, only when the block succeeds."""
    folder = folder.resolve()
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
            if folder.is_dir():
                if taken := [path.name for path in draft.iterdir() if (folder / path.name).exists()]:
                    raise OvdebugError(f"{folder / taken[0]} exists, and is not overwritten. Give a new folder.")
                for path in draft.iterdir():
                    path.rename(folder / path.name)
            else:
                draft.rename(folder)


def make_private_folder(folder: Path) -> None:
    """Make a folder that only its owner may open, or close an empty one to everyone else."""
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        if sys.platform == "win32":
            # S-1-3-4 stands for the owner, and (OI)(CI) passes the right on to what the folder will hold.
            rights = ["/inheritance:r", "/grant:r", "*S-1-3-4:(OI)(CI)F"]
            is_private = not subprocess.run(["icacls", folder, *rights], capture_output=True, check=False).returncode
        else:
            folder.chmod(0o700)
            is_private = not folder.stat().st_mode & 0o077
    except OSError:
        is_private = False
    if not is_private:
        said = f"Other users may read {folder}, since its permissions cannot be set. Choose a folder on your own disk."
        warnings.warn(said, OvdebugWarning, stacklevel=2)


def as_text(stream: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """Decode a file or a pipe as UTF-8, or as the UTF-16 that PowerShell writes. All of users' text comes this way."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def read_text(path: StrPath) -> str:
    try:
        with as_text(Path(path).open("rb")) as file:
            return file.read()
    except OSError as error:
        raise OvdebugError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise OvdebugError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from error


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode())


def link(source: Path, target: Path) -> bool:
    """Give a file a second name, if the system allows. A hard link needs no privilege on Windows, but one drive."""
    for method in (target.hardlink_to, target.symlink_to):
        with suppress(OSError, NotImplementedError):
            method(source)
            return True
    return False


def link_or_copy(source: Path, target: Path) -> None:
    if not link(source, target):
        shutil.copyfile(source, target)


def blocks_of(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb", buffering=0) as file:
            while block := file.read(1 << 18):
                yield block
    except OSError as error:
        raise OvdebugError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def checksum(path: Path) -> int:
    """Return a number that changes with a file's content. A CRC is several times as fast as a secure hash."""
    return reduce(lambda value, block: zlib.crc32(block, value), blocks_of(path), 0)


def file_stem(name: str) -> str:
    """Return a file name for a tensor name. Distinct names stay distinct, also where case is ignored."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:80]}~{digest}"
