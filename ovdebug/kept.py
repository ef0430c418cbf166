"""Results that are kept between commands, in a folder of bounded size. The least recently used go first."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.files import cache_root, gigabytes_in

_DEFAULT_LIMIT = 10e9
_ABOUT, _CONTENT = "about.json", "content"
# A draft that is older than this many seconds was left by a process that died.
_ABANDONED = 24 * 3600


@dataclass(frozen=True)
class Label:
    """The key of a result, and how a user knows it: by the reference, and by what that was asked."""

    key: str
    reference: str
    asked: str


@dataclass(frozen=True)
class Kept:
    """`used` is when it last served."""

    label: Label
    size: int
    used: float


def kept_folder() -> Path:
    return cache_root() / "references"


def size_limit() -> float:
    limit = gigabytes_in("OVDEBUG_KEEP")
    return _DEFAULT_LIMIT if limit is None else limit


def fetch(key: str, target: Path) -> list[str] | None:
    """Copy a result to a new folder, where no other process removes it. Return its warnings, or None if it is gone."""
    if not size_limit():
        return None
    entry = kept_folder() / key
    try:
        about = json.loads((entry / _ABOUT).read_bytes())
        shutil.copytree(entry / _CONTENT, target, copy_function=_share)
        if _stamps(target) == about["files"]:
            (entry / _ABOUT).touch()
            return list(about["warnings"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    for folder in (entry, target):
        shutil.rmtree(folder, ignore_errors=True)
    return None


def keep(label: Label, folder: Path, warnings: list[str]) -> None:
    """Keep a folder's files if there is room. A failure only costs the next command time."""
    size, root = folder_size(folder), kept_folder()
    if size > size_limit():
        return
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
        _make_room(size)
        if 2 * size > shutil.disk_usage(root).free:
            return
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
            draft = Path(scratch, "draft")
            shutil.copytree(folder, draft / _CONTENT, copy_function=_share)
            about = asdict(label) | {"warnings": warnings, "files": _stamps(draft / _CONTENT)}
            (draft / _ABOUT).write_text(json.dumps(about), encoding="utf-8")
            draft.rename(root / label.key)


def list_kept() -> list[Kept]:
    """Return what is kept, the most recently used first."""
    found = []
    for folder in kept_folder().glob("[!.]*"):
        try:
            about, used = json.loads((folder / _ABOUT).read_bytes()), (folder / _ABOUT).stat().st_mtime
            found.append(
                Kept(Label(folder.name, str(about["reference"]), str(about["asked"])), folder_size(folder), used)
            )
        except (OSError, ValueError, KeyError, TypeError):
            found.append(Kept(Label(folder.name, "unknown", "a damaged entry"), folder_size(folder), 0.0))
    return sorted(found, key=lambda one: -one.used)


def clear() -> int:
    """Remove all that is kept, and return its bytes."""
    size = folder_size(root := kept_folder())
    try:
        if root.exists():
            shutil.rmtree(root)
    except OSError as error:
        raise OvdebugError(f"Cannot remove {error.filename}: {error.strerror}. End what uses it.") from error
    return size


def folder_size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # Another process may be removing it.
            size += path.stat().st_size if path.is_file() else 0
    return size


def _make_room(size: int) -> None:
    for draft in kept_folder().glob(".partial-*"):
        if time.time() - draft.stat().st_mtime > _ABANDONED:
            shutil.rmtree(draft, ignore_errors=True)
    for one in list_kept():
        size += one.size
        if size > size_limit():
            shutil.rmtree(kept_folder() / one.label.key, ignore_errors=True)


def _stamps(folder: Path) -> dict[str, list[int]]:
    """Return each file's size and the second of its last change, which a copy keeps."""
    return {path.name: [path.stat().st_size, int(path.stat().st_mtime)] for path in folder.iterdir()}


def _share(source: str, target: str) -> None:
    """A hard link takes no space, but needs one drive."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
