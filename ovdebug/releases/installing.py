"""Releases from pip's index, each installed once into the cache."""

import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.files import cache_root
from ovdebug.releases.pip import pip
from ovdebug.releases.release import Number, Release, name_of, number_in, oldest, supported
from ovdebug.scratch import DRAFT, remove_drafts
from ovdebug.text import listing

_RUNTIME = ("openvino",)
_WITH_GENAI = ("openvino", "openvino-tokenizers", "openvino-genai")


def releases_folder() -> Path:
    return cache_root() / "releases" / sys.implementation.cache_tag


def install(number: Number, with_genai: bool, progress: Callable[[str], object]) -> Release:
    """Return a release. Its folder is there whole or not at all. A plain IR needs no GenAI, and takes one with it."""
    supported(number, with_genai)
    whole, bare = (releases_folder() / f"{name_of(number)}{suffix}" for suffix in ("-genai", ""))
    folder = whole if with_genai or whole.is_dir() else bare
    if folder.is_dir():
        return Release(number, str(folder))
    packages = _WITH_GENAI if with_genai else _RUNTIME
    if number not in (known := available(with_genai)):
        hint = " It runs a plain IR, with --input." if with_genai and number in available(False) else ""
        raise OvdebugError(
            f"pip finds no {packages[-1]} {name_of(number)} for this Python.{hint} "
            f"Choose one of {listing([*map(name_of, known)], len(known))}."
        )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        remove_drafts(folder.parent, lambda draft: any(draft.glob("openvino-*.dist-info")))
        scratch = Path(tempfile.mkdtemp(prefix=DRAFT, dir=folder.parent))
    except OSError as error:
        raise OvdebugError(f"Cannot write {folder}: {error.strerror}. Set OVDEBUG_CACHE to another folder.") from error
    try:
        for place, package in enumerate(packages, 1):
            progress(f"Downloading and installing {package} {name_of(number)} ({place} of {len(packages)}, once)")
            # Left to itself, pip pairs some releases of GenAI with an openvino whose library they cannot load.
            wanted = f"{package}=={'.'.join(map(str, number))}.*"
            options = ["--no-deps", "--only-binary=:all:", "--target", str(scratch)]
            pip(["install", *options, wanted], f"install {package} {name_of(number)}")
        if not folder.is_dir():
            scratch.rename(folder)
    except KeyboardInterrupt:
        said = f"The download of {name_of(number)} was interrupted, and nothing of it is kept. Run the command again."
        warnings.warn(said, OvdebugWarning, stacklevel=2)
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return Release(number, str(folder))


def available(with_genai: bool) -> list[Number]:
    """Return the releases that pip can install here, oldest first."""
    package = (_WITH_GENAI if with_genai else _RUNTIME)[-1]
    said = pip(["index", "versions", "--only-binary=:all:", package], f"list the releases of {package}")
    versions = re.findall(r"[^\s,]+", said.partition("Available versions:")[2].partition("\n")[0])
    if not versions:
        raise OvdebugError(f"pip lists no release of {package}. Check its index, or upgrade pip.")
    return sorted({number for number in map(number_in, versions) if number and number >= oldest(with_genai)})
