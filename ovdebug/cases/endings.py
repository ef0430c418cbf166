"""How a process ended that left a call open.

A handler in Python would wait for native code to return. faulthandler's writes to a file at once, and then lets the
signal take its course.
"""

import faulthandler
import signal
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

Ending = Literal["crashed", "stopped", "hung", "vanished"]

_CRASHED, _STOPPED = "entries/crashed", "entries/stopped"
_open: dict[Path, BinaryIO] = {}


def watch_ending(case: Path) -> None:
    with suppress(OSError):
        (case / _CRASHED).parent.mkdir(exist_ok=True)
        # One that is on without us is the user's.
        if _open or not faulthandler.is_enabled():
            faulthandler.enable(_opened(case / _CRASHED), all_threads=False)
        if hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, _opened(case / _STOPPED), all_threads=False, chain=True)


def stop_watching(case: Path) -> None:
    """The process is about to end by itself."""
    if case / _CRASHED in _open:
        faulthandler.disable()
    if case / _STOPPED in _open and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)
    for path in {case / _CRASHED, case / _STOPPED} & _open.keys():
        with suppress(OSError):
            _open.pop(path).close()
            path.unlink()


def ending_of(case: Path, is_closed: bool) -> Ending:
    """A process that nobody watched is taken to have crashed."""
    crashed, stopped = (path.stat().st_size if (path := case / x).is_file() else None for x in (_CRASHED, _STOPPED))
    if not crashed and (stopped or is_closed):
        return "stopped"
    return "vanished" if crashed == 0 else "crashed"


def _opened(path: Path) -> BinaryIO:
    _open[path] = path.open("wb", buffering=0)
    return _open[path]
