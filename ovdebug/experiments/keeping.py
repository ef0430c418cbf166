"""Jobs whose results outlive the lab."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ovdebug import kept
from ovdebug.experiments.documents import read_document, write_document
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.worker import ours

Result = TypeVar("Result")
_FILE, _OWN = "result.json", "files"


def fetch(lab: Lab, key: str, doing: str) -> Path | None:
    """Return a folder with the result that an earlier command has kept, and repeat that one's warnings."""
    folder = lab.scratch / f"kept-{key}"
    if (warned := kept.fetch(key, folder)) is None:
        return None
    lab.announce(f"{doing} (kept from an earlier run)")
    lab.warnings += warned
    return folder


def compute_once(lab: Lab, label: kept.Label, doing: str, job: Callable[..., Result], *arguments: Any) -> Result:
    """Return what an earlier command has kept under this label, or else run the job and keep that."""
    if label.key not in lab.fetched:
        lab.fetched[label.key], folder = _once(lab, label, doing, lambda _: lab.compute(doing, job, *arguments))
        shutil.rmtree(folder, ignore_errors=True)
    return lab.fetched[label.key]


def record_once(
    lab: Lab, label: kept.Label, doing: str, job: Callable[..., Result], *arguments: Any
) -> tuple[Result, Path]:
    """The same for a job that writes files too, in the folder that is its last argument. Return that folder as well."""
    if label.key not in lab.fetched:
        lab.fetched[label.key] = _once(
            lab, label, doing, lambda new: lab.compute(doing, job, *arguments, str(new / _OWN))
        )
    result, folder = lab.fetched[label.key]
    return result, folder / _OWN


def _once(lab: Lab, label: kept.Label, doing: str, compute: Callable[[Path], Result]) -> tuple[Result, Path]:
    if folder := fetch(lab, label.key, doing):
        return read_document(folder / _FILE, ours), folder
    folder, earlier = lab.scratch / f"new-{label.key}", len(lab.warnings)
    result = compute(folder)
    if kept.size_limit():
        write_document(folder / _FILE, result)
        kept.keep(label, folder, lab.warnings[earlier:])
    return result, folder
