"""Naming the arguments that a script gives to GenAI, however it ordered them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openvino as ov
import openvino_genai as genai

from ovdebug.runners.pipelines.calls import INPUT_NAMES, is_streamer

_POSITIONS = {
    "generate": ("inputs", "generation_config", "streamer"),
    "add_request": ("request_id", "inputs", "generation_config"),
    "start_chat": ("system_message",),
    "set_generation_config": ("config",),
}
_PATH_NAMES = ("models_path", "tokenizer_path")
_PROPERTY_NAMES = ("properties", "config", "tokenizer_properties", "vision_encoder_properties")


@dataclass
class Construction:
    """A constructor's arguments. `model` is empty where the model was given in memory."""

    model: str = ""
    device: str = ""
    properties: dict[str, Any] = field(default_factory=dict)


def construction(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Construction:
    """Read the arguments of a pipeline, a tokenizer or a draft model. Weights are left out."""
    found, named = Construction(), dict(kwargs)
    path = args[0] if args else next((named.pop(key) for key in _PATH_NAMES if key in named), None)
    in_memory = any(isinstance(value, ov.Tensor) for value in (*args, *kwargs.values()))
    if isinstance(path, str | os.PathLike) and not in_memory:
        found.model = str(Path(path).absolute())
    dictionaries = iter(_PROPERTY_NAMES[1:])
    for value in args[1:]:
        if isinstance(value, str):
            found.device = value
        elif isinstance(value, dict):
            named[next(dictionaries)] = value
        elif not isinstance(value, ov.Tensor) and value is not None:
            known = {genai.Tokenizer: "tokenizer", genai.SchedulerConfig: "scheduler_config"}
            named[known.get(type(value), "config")] = value
    found.device = named.pop("device", found.device)
    for key, value in named.items():
        if key in _PROPERTY_NAMES[:2] and isinstance(value, dict):
            found.properties |= {str(name): item for name, item in value.items()}
        elif not (isinstance(value, dict) and not value) and not (
            in_memory and isinstance(value, ov.Tensor | str) and key.islower()
        ):
            found.properties[key] = value
    if found.properties.get("CACHE_DIR"):
        found.properties["CACHE_DIR"] = str(Path(found.properties["CACHE_DIR"]).absolute())
    return found


def with_model(folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a constructor's arguments with another folder for the model."""
    if args:
        return (folder, *args[1:]), kwargs
    return args, {key: folder if key in _PATH_NAMES else value for key, value in kwargs.items()}


def named_arguments(method: str, is_text: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name. What has no known name is listed in order under `args`."""
    names = _POSITIONS.get(method, ()) if is_text else ()
    named = {"inputs" if is_text and key in INPUT_NAMES else key: value for key, value in kwargs.items()}
    fits = len(args) <= len(names) and not (len(args) == 3 and method == "generate" and not _may_stream(args[2]))
    named |= dict(zip(names, args, strict=False)) if fits else {"args": list(args)}
    return {key: value for key, value in named.items() if value is not None}


def _may_stream(value: Any) -> bool:
    return value is None or is_streamer(value)
