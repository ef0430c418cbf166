"""Results that are kept between commands, in a folder of bounded size. The least recently used go first.

The folder may hold the user's files too. Only what an entry's about.json lists is ever removed.

How each change is noticed:
- A file of the model or of the reference, down to two levels of sub-folders: Its size, time and content. Each command
  reads the files once for a CRC-32, unless `OVDEBUG_KEEP=0`.
- A Hugging Face id: Its revision, which the hub gives, or without a network its cache. A file edited inside that cache
  is not noticed: copy the snapshot, and give the folder.
- ovdebug or a library: Its files, or its version.
- The day: Only where a chat template holds the date.

An export of a Hugging Face id is also made once for each revision. Those of older revisions stay until you delete them.

`ovdebug cache` lists the results with their prompts and sizes, beside the folders of exports and releases. What is kept
holds your prompts, replies and activations, in a folder of your own. `ovdebug cache --clear` removes it, and
`OVDEBUG_KEEP=0` keeps nothing.

`OVDEBUG_CACHE` may be a folder that holds your files too. Each result has an `about.json` that names its folder and
lists its files, and only those are removed or count against the limit. `ovdebug cache` names whatever else is in
`references`, such as a result whose `about.json` is damaged. An unfinished folder that a killed process left is removed
after a day.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.files import cache_root, gigabytes_in
from ovdebug.scratch import DRAFT, remove_drafts

_DEFAULT_LIMIT = 10e9
_ABOUT, _CONTENT = "about.json", "content"
_FIELDS = {"key": str, "reference": str, "asked": str, "warnings": list, "files": dict}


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
    entry = kept_folder() / key
    if not size_limit() or target.exists() or (about := _about(entry)) is None:
        return None
    with suppress(OSError):
        shutil.copytree(entry / _CONTENT, target, copy_function=_share)
        if _stamps(target) == about["files"]:
            os.utime(entry / _ABOUT)
            return about["warnings"]
    shutil.rmtree(target, ignore_errors=True)
    with suppress(OSError):
        _remove(entry)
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
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=root) as scratch:
            draft = Path(scratch, "draft")
            shutil.copytree(folder, draft / _CONTENT, copy_function=_share)
            about = asdict(label) | {"warnings": warnings, "files": _stamps(draft / _CONTENT)}
            (draft / _ABOUT).write_text(json.dumps(about), encoding="utf-8")
            draft.rename(root / label.key)


def list_kept() -> list[Kept]:
    """Return what is kept, the most recently used first."""
    found = []
    for entry in kept_folder().glob("[!.]*"):
        if about := _about(entry):
            with suppress(OSError):  # Another process may be removing it.
                size = sum(path.stat().st_size for path in _own_files(entry))
                label = Label(entry.name, about["reference"], about["asked"])
                found.append(Kept(label, size, (entry / _ABOUT).stat().st_mtime))
    return sorted(found, key=lambda one: -one.used)


def list_unknown() -> list[Path]:
    """Return what else is in the folder. It is neither counted nor removed."""
    return [path for path in sorted(kept_folder().glob("[!.]*")) if not _about(path)]


def clear() -> int:
    """Remove all that is kept, and return its bytes."""
    entries = list_kept()
    remove_drafts(kept_folder(), _is_draft)
    try:
        for one in entries:
            _remove(kept_folder() / one.label.key)
    except OSError as error:
        raise OvdebugError(f"Cannot remove {error.filename}: {error.strerror}. End what uses it.") from error
    return sum(one.size for one in entries)


def folder_size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # Another process may be removing it.
            size += path.stat().st_size if path.is_file() else 0
    return size


def _make_room(size: int) -> None:
    remove_drafts(kept_folder(), _is_draft)
    for one in list_kept():
        size += one.size
        if size > size_limit():
            with suppress(OSError):
                _remove(kept_folder() / one.label.key)


def _about(entry: Path) -> dict[str, Any] | None:
    """Return what `keep` wrote about a folder of this very name, or None for any other path."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        about = json.loads((entry / _ABOUT).read_bytes())
        is_ours = all(isinstance(about[name], kind) for name, kind in _FIELDS.items()) and about["key"] == entry.name
        if is_ours and (entry / _CONTENT).resolve() == entry.parent.resolve() / entry.name / _CONTENT:
            return about
    return None


def _own_files(entry: Path) -> list[Path]:
    """about.json comes last, so that an entry whose removal fails half way is still known as one."""
    if (about := _about(entry)) is None:
        return []
    return [*(path for name, path in _files(entry / _CONTENT).items() if name in about["files"]), entry / _ABOUT]


def _remove(entry: Path) -> None:
    files = _own_files(entry)
    for path in files:
        path.unlink(missing_ok=True)
    folders = {folder for path in files for folder in path.parents if folder.is_relative_to(entry)}
    for folder in sorted(folders | {entry / _CONTENT} if files else (), reverse=True):
        with suppress(OSError):  # It stays if someone has put a file there.
            folder.rmdir()


def _is_draft(folder: Path) -> bool:
    inside = {path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*"))}
    return inside - {f"draft/{_ABOUT}"} == {"draft", f"draft/{_CONTENT}"}


def _files(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def _stamps(folder: Path) -> dict[str, list[int]]:
    """Return each file's size and the second of its last change, which a copy keeps."""
    return {name: [path.stat().st_size, int(path.stat().st_mtime)] for name, path in _files(folder).items()}


def _share(source: str, target: str) -> None:
    """A hard link takes no space, but needs one drive."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
