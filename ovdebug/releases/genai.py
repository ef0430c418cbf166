"""openvino_genai, in which a class that this release lacks is one that nothing is an instance of.

A release that is installed for a plain IR lacks them all.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.releases.release import loaded, name_of

_module = import_module("openvino_genai") if find_spec("openvino_genai") else None


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_module, name, None) or _absent(name)


@cache
def _absent(name: str) -> type:
    def refuse(*_: Any, **__: Any) -> None:
        release = name_of(loaded())
        if _module is None:
            raise OvdebugError(f"This Python has OpenVINO {release} but no openvino-genai. Install that beside it.")
        raise OvdebugError(f"GenAI {release} has no {name}. Choose a later release, or do without it.")

    return type(name, (), {"__init__": refuse})
