"""Python runs this as it starts, in the processes that a captured script has started. See ../children.py.

The interpreter may be any, and may lack ovdebug or what that needs.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_HERE = Path(__file__).parent


class _Waiter:
    """Nothing of ovdebug is loaded into a process that does not use OpenVINO."""

    def __init__(self, case: str) -> None:
        self._case = case

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        # The listeners must be there before the first of these begins to load.
        if name not in ("openvino", "openvino_genai", "optimum"):
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        earlier = list(sys.meta_path)
        try:
            if "ovdebug" not in sys.modules:
                spec = PathFinder.find_spec("ovdebug", [str(_HERE.parents[2])])
                assert spec and spec.loader
                sys.modules["ovdebug"] = module_from_spec(spec)
                spec.loader.exec_module(sys.modules["ovdebug"])
            import_module("ovdebug.cases.script").listen_in_child()
        except Exception as error:
            if Path(self._case).is_dir():
                Path(self._case, f"unheard-{os.getpid()}.txt").write_text(repr(error), "utf-8")
        found = (one.find_spec(name, path) for one in [*sys.meta_path, *earlier])  # type: ignore[arg-type]
        return next(filter(None, found), None)


def _start() -> None:
    sys.path[:] = [one for one in sys.path if Path(one) != _HERE]
    is_ours = Path(sys.argv[0] if sys.argv else "") == _HERE.parents[1] / "releases" / "boot.py"
    if (case := os.environ.get("OVDEBUG_CASE")) and not is_ours:
        sys.meta_path.insert(0, _Waiter(case))  # type: ignore[arg-type]
    # This file hides the interpreter's own of the same name.
    if (spec := PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _start()
