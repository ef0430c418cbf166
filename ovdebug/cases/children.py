"""The processes that a captured script starts. Each that uses OpenVINO writes a case of its own inside the script's.

A child is reached through `PYTHONPATH`. One that is started without the script's environment, or with `python -I`, is
not seen, nor is what it captures itself. `--tap` does not reach a spawned child. A process that is killed in a call, as
with SIGKILL or on Windows, leaves the case `incomplete`, since a lack of memory looks the same. A capture that saw no
model run says what the likely reason is.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ovdebug.cases.endings import watch_ending
from ovdebug.cases.folder import PROCESSES, CaseWriter
from ovdebug.cases.recording import Recording

_CASE, _PATH = "OVDEBUG_CASE", "PYTHONPATH"


@contextmanager
def followed(case: Path) -> Iterator[None]:
    """Make every Python that the block starts run startup/sitecustomize.py."""
    earlier = {key: os.environ.get(key) for key in (_CASE, _PATH)}
    paths = filter(None, [str(Path(__file__).with_name("startup")), earlier[_PATH]])
    os.environ.update({_CASE: str(case), _PATH: os.pathsep.join(paths)})
    try:
        yield
    finally:
        for key, value in earlier.items():
            os.environ.pop(key, None) if value is None else os.environ.update({key: value})


def own_recording() -> Recording:
    """Return that of a child. The folders sort by the time at which each process first built a model."""
    if not (case := os.environ.get(_CASE)):
        return Recording()

    def open_writer() -> CaseWriter:
        writer = CaseWriter(Path(case, PROCESSES, f"{time.time_ns():020d}-{os.getpid()}"))
        watch_ending(writer.folder)
        return writer

    return Recording(open_writer)
