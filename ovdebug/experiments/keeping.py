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
_FILE = "result.json"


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
    if label.key in lab.fetched:
        return lab.fetched[label.key]
    if folder := fetch(lab, label.key, doing):
        result = read_document(folder / _FILE, ours)
    else:
        folder, earlier = lab.scratch / f"new-{label.key}", len(lab.warnings)
        result = lab.compute(doing, job, *arguments)
        if kept.size_limit():
            write_document(folder / _FILE, result)
            kept.keep(label, folder, lab.warnings[earlier:])
    shutil.rmtree(folder, ignore_errors=True)
    lab.fetched[label.key] = result
    return result
