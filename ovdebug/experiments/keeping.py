"""Jobs whose results outlive the lab."""

import shutil
from collections.abc import Callable
from typing import Any, TypeVar

from ovdebug import kept
from ovdebug.experiments.documents import read_document, write_document
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.worker import ours

Result = TypeVar("Result")
_FILE = "result.json"


def compute_once(lab: Lab, label: kept.Label, doing: str, job: Callable[..., Result], *arguments: Any) -> Result:
    """Return what an earlier command has kept under this label, or else run the job and keep that."""
    if label.key in lab.fetched:
        return lab.fetched[label.key]
    folder, earlier = lab.scratch / f"kept-{label.key}", len(lab.warnings)
    if (warned := kept.fetch(label.key, folder)) is not None:
        lab.announce(f"{doing} (kept from an earlier run)")
        lab.warnings += warned
        result = read_document(folder / _FILE, ours)
    else:
        result = lab.compute(doing, job, *arguments)
        if kept.size_limit():
            write_document(folder / _FILE, result)
            kept.keep(label, folder, lab.warnings[earlier:])
    shutil.rmtree(folder, ignore_errors=True)
    lab.fetched[label.key] = result
    return result
