"""Running a script in this process as `python SCRIPT` or `python -m MODULE` would."""

import atexit
import builtins
import runpy
import sys
import types
from collections.abc import Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path

from ovdebug.cases.capture import Capture
from ovdebug.cases.children import own_recording
from ovdebug.releases.processes import here
from ovdebug.runners.patching import PACKAGE


def run_script(script: str, arguments: Sequence[str]) -> None:
    """Run a script as `__main__`. What it raises is meant to end the process, with a traceback of the script alone."""
    path = Path(script)
    file, main = str(path.absolute()), _become(script, arguments, path.resolve().parent)
    vars(main).update(__file__=file, __loader__=SourceFileLoader("__main__", file), __cached__=None)
    exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(main))


def run_module(name: str, arguments: Sequence[str]) -> None:
    """The same for `python -m NAME`, through the function that Python itself calls for that."""
    _become("-m", arguments, Path.cwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def has_module(name: str) -> bool:
    """Whether the top package is there. Looking further would import it."""
    top = name.partition(".")[0]
    return top.isidentifier() and bool(PathFinder.find_spec(top, [str(Path.cwd())]) or find_spec(top))


def listen_in_child() -> None:
    """Capture the rest of a process that a captured script has started."""
    listeners = Capture()
    listeners.recording = own_recording()
    atexit.register(listeners.finish)


def _become(first: str, arguments: Sequence[str], folder: Path) -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.argv = [first, *arguments]
    # Under another release, the first path is not that of this process's own script, but the release's.
    sys.path[: 0 if here.release or getattr(sys.flags, "safe_path", False) else 1] = [str(folder)]
    show = sys.excepthook
    sys.excepthook = lambda kind, error, traceback: show(
        kind, error.with_traceback(_without_our_frames(traceback)), error.__traceback__
    )
    return main


def _without_our_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    # Ours are all that come before the script's first, and those between the script and a library.
    kept: list[types.TracebackType] = []
    while traceback is not None:
        frame = traceback.tb_frame
        is_scripts = kept or frame.f_globals is vars(sys.modules["__main__"])
        if is_scripts and not Path(frame.f_code.co_filename).is_relative_to(PACKAGE):
            kept.append(traceback)
        traceback = traceback.tb_next
    for earlier, later in zip(kept, [*kept[1:], None], strict=False):
        earlier.tb_next = later
    return kept[0] if kept else None
