"""openvino_genai, in which a class that this release lacks is one that nothing is an instance of.

A release that is installed for a plain IR lacks them all.

- Before 2026.2, no taps inside a pipeline. Tokens come from the pipeline. Logits and layers come from a stepper that
  follows those tokens with the same kind of attention, as on a GPU.
- Before 2025.4, no `ChatHistory`. `--system` goes through `start_chat`.
- Before 2025.3, no saving of the IR of a GGUF file. The installed release's reading of the file is the baseline.
- Before 2025.2, no tokenizer's vocabulary. A token that is part of a character shows as `�`.
- Before 2025.1, no GenAI that ovdebug can drive. Only `diagnose`, `bisect` and `run` of a plain IR work. A prompt, a
  case, `capture` and `check` are refused.

On a GPU, the releases of 2024 rename some ops as they compile. A finding names the right op, but may list it as having
no kernel of its own.

A case that uses a class which the release lacks is refused, with that class's name.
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
