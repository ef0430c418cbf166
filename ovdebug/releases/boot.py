"""The first file that a new process runs: `python boot.py PLACE MODULE:FUNCTION [ARG]...`.

The interpreter may be one without ovdebug, so only the standard library is imported until the paths are set.
"""

import json
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_OPENVINO = ("openvino_genai", "openvino_tokenizers")


class _Lender:
    """Finds these packages, and no others, in another place."""

    def __init__(self, paths: list[str], names: list[str]) -> None:
        self._paths, self._names = paths, names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._paths) if name in self._names else None


def _enter(place: dict[str, Any]) -> None:
    home, release = place["home"], place["release"] or {}
    sys.path[:] = [one for one in sys.path if Path(one).resolve() != Path(__file__).resolve().parent]
    sys.meta_path.insert(0, _Lender([str(Path(__file__).parents[2])], ["ovdebug"]))
    if release.get("python") and place["lent"] is None:
        sys.path += home["paths"]
    elif release.get("python"):
        sys.meta_path.append(_Lender(home["paths"], place["lent"]))
    elif folder := release.get("folder"):
        sys.path[:] = [folder, *home["paths"]]
        # Those of another release would load this one's library, and fail.
        sys.modules.update({name: None for name in _OPENVINO if not Path(folder, name).is_dir()})  # type: ignore[misc]
    else:
        sys.path[:] = home["paths"]
    import_module("ovdebug.releases.processes").arrive(place)


if __name__ == "__main__":
    _enter(json.loads(sys.argv[1]))
    module, _, function = sys.argv[2].partition(":")
    del sys.argv[1:3]
    getattr(import_module(module), function)()
