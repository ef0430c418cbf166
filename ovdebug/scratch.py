"""Removing scratch folders whose files may still be mapped. Windows refuses that, and so does NFS."""

import gc
import os
import shutil
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ovdebug.files import StrPath

_MAPPINGS = Path("/proc/self/maps")
# The file that marks a folder as one that nobody needs, and how long its own process has to remove it.
_MARK = ".discarded"
_ABANDONED_SECONDS = 3600
_OLDEST_GENERATION = 2
# How the name of an unfinished folder in the cache begins, and after how long its process must have died.
DRAFT = ".ovdebug-draft-"
_DRAFT_SECONDS = 24 * 3600

_waiting: set[Path] = set()


def discard(folder: StrPath) -> None:
    """Remove a folder now, or else once this process has let go of its files. Its name must not be used again."""
    path = Path(folder).resolve()
    _waiting.add(path)
    remove_released()
    _mark(path)


def remove_released() -> None:
    """Remove the discarded folders in which nothing is mapped any more."""
    for folder in _waiting.copy():
        if not _is_mapped(folder):
            _remove(folder)
    # Python drops what a callback raises, Ctrl-C included, so there is one only while a folder waits.
    others = [callback for callback in gc.callbacks if callback is not _after_collection]
    gc.callbacks[:] = [*others, _after_collection] if _waiting else others


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove the folders that an earlier process discarded, but was killed or still had mapped as it ended."""
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            if not folder.is_symlink() and time.time() - (folder / _MARK).stat().st_mtime > _ABANDONED_SECONDS:
                discard(folder)


def remove_drafts(parent: Path, is_ours: Callable[[Path], bool] = lambda _: False) -> None:
    """Remove the drafts of processes that died. Version 0.1 gave them a name that needs `is_ours` as proof."""
    for folder in (*parent.glob(f"{DRAFT}*"), *filter(is_ours, parent.glob(".partial-????????"))):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _DRAFT_SECONDS:
                shutil.rmtree(folder)


def _is_mapped(folder: Path) -> bool:
    """Only Linux lists the mappings. Windows tells by refusing, which `_remove` sees."""
    return _MAPPINGS.exists() and os.fsencode(f" {folder}/") in _MAPPINGS.read_bytes()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        _waiting.discard(folder)


def _mark(folder: Path) -> None:
    with suppress(OSError):  # As a rule the folder is gone.
        (folder / _MARK).touch()


def _after_collection(phase: str, facts: dict[str, int]) -> None:
    if phase == "stop" and facts["generation"] == _OLDEST_GENERATION:
        remove_released()


def _at_exit() -> None:
    """A global variable may hold its mapping to the very end, so this last try does not wait for it."""
    if _waiting:
        gc.collect()
    with suppress(ValueError):
        gc.callbacks.remove(_after_collection)
    for folder in _waiting.copy():
        _remove(folder)
        _mark(folder)


# Unlike `atexit`, this runs after the finalizers of later objects, which may discard more.
weakref.finalize(discard, _at_exit)
