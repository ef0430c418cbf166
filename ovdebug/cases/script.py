"""Running a script in this process as `python SCRIPT` would, and hearing of it when it imports GenAI."""

import builtins
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent.parent


class _AfterImport:
    """A script may set the environment or its path before it imports GenAI, so the import is left to it."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def run_script(script: str, arguments: Sequence[str], on_genai: Callable[[], None]) -> None:
    """Run a script as `__main__`. What it raises is meant to end the process, with a traceback of the script alone."""
    sys.meta_path.insert(0, _AfterImport("openvino_genai", on_genai))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    path = Path(script)
    file = str(path.absolute())
    vars(main).update(
        __file__=file, __builtins__=builtins, __loader__=SourceFileLoader("__main__", file), __cached__=None
    )
    sys.argv = [script, *arguments]
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(path.resolve().parent)]
    show = sys.excepthook
    sys.excepthook = lambda kind, error, traceback: show(
        kind, error.with_traceback(_without_our_frames(traceback)), error.__traceback__
    )
    exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(main))


def _without_our_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    # Ours are all that come before the script's first, and those between the script and GenAI.
    kept: list[types.TracebackType] = []
    while traceback is not None:
        frame = traceback.tb_frame
        is_scripts = kept or frame.f_globals is vars(sys.modules["__main__"])
        if is_scripts and not Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
            kept.append(traceback)
        traceback = traceback.tb_next
    for earlier, later in zip(kept, [*kept[1:], None], strict=False):
        earlier.tb_next = later
    return kept[0] if kept else None
