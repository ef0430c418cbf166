"""Naming the arguments that a script gives to GenAI, however it ordered them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openvino as ov
import openvino_genai as genai

from ovdebug.cases.memory import fingerprint
from ovdebug.runners.pipelines.calls import INPUT_NAMES, is_streamer

_POSITIONS = {
    "generate": ("inputs", "generation_config", "streamer"),
    "add_request": ("request_id", "inputs", "generation_config"),
    "start_chat": ("system_message",),
    "set_generation_config": ("config",),
}
_PATH_NAMES = ("models_path", "tokenizer_path")
_PROPERTY_NAMES = ("properties", "config", "tokenizer_properties", "vision_encoder_properties")
# What LLMPipeline and VLMPipeline take, in order, for a model in memory.
_TEXT_IN_MEMORY = ("model", "weights", "tokenizer", "device", "generation_config")
_VISION_IN_MEMORY = ("models", "tokenizer", "config_dir_path", "device", "generation_config")


@dataclass
class Construction:
    """A constructor's arguments. A model that was given in memory has a `fingerprint`, and an empty `model`."""

    model: str = ""
    device: str = ""
    properties: dict[str, Any] = field(default_factory=dict)
    fingerprint: str = ""


def construction(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Construction:
    """Read the arguments of a pipeline, a tokenizer or a draft model. Weights are left out."""
    given = (*args, *kwargs.values())
    if any(isinstance(value, ov.Tensor) for value in given):
        found = _in_memory(dict(zip(_TEXT_IN_MEMORY, args, strict=False)) | kwargs)
    elif isinstance(args[0] if args else kwargs.get("models"), dict):
        found = _in_memory(dict(zip(_VISION_IN_MEMORY, args, strict=False)) | kwargs)
    else:
        found = _from_files(args, dict(kwargs))
    packed = [found.properties.pop(key) for key in _PROPERTY_NAMES[:2] if isinstance(found.properties.get(key), dict)]
    # A keyword wins over the same key in a dictionary.
    named = {str(key): value for one in packed for key, value in one.items()} | found.properties
    found.properties = {key: value for key, value in named.items() if not (isinstance(value, dict) and not value)}
    if found.properties.get("CACHE_DIR"):
        found.properties["CACHE_DIR"] = str(Path(found.properties["CACHE_DIR"]).absolute())
    return found


def _from_files(args: tuple[Any, ...], named: dict[str, Any]) -> Construction:
    path = args[0] if args else next((named.pop(key) for key in _PATH_NAMES if key in named), None)
    dictionaries = iter(_PROPERTY_NAMES[1:])
    for value in args[1:]:
        if isinstance(value, str):
            named["device"] = value
        elif isinstance(value, dict):
            named[next(dictionaries)] = value
        elif value is not None:
            known = {genai.Tokenizer: "tokenizer", genai.SchedulerConfig: "scheduler_config"}
            named[known.get(type(value), "config")] = value
    model = str(Path(path).absolute()) if isinstance(path, str | os.PathLike) else ""
    return Construction(model, named.pop("device", ""), named)


def _in_memory(named: dict[str, Any]) -> Construction:
    xml, weights = named.pop("models", {}).get("language") or (named.pop("model", ""), named.pop("weights", None))
    device = named.pop("device", "")
    kept = {key: x for key, x in named.items() if x is not None and key != "config_dir_path"}
    if not (isinstance(xml, str) and isinstance(weights, ov.Tensor) and isinstance(device, str)):
        return Construction()
    return Construction("", device, kept, fingerprint(xml, weights.data))


def with_model(folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a constructor's arguments with another folder for the model."""
    if args:
        return (folder, *args[1:]), kwargs
    return args, {key: folder if key in _PATH_NAMES else value for key, value in kwargs.items()}


def named_arguments(method: str, is_text: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name. What has no known name is listed in order under `args`."""
    names = _POSITIONS.get(method, ()) if is_text else ()
    aliases = INPUT_NAMES if "inputs" in names[len(args) :] and "inputs" not in kwargs else ()
    named = {"inputs" if key in aliases else key: value for key, value in kwargs.items()}
    fits = len(args) <= len(names) and not (len(args) == 3 and method == "generate" and not _may_stream(args[2]))
    named |= dict(zip(names, args, strict=False)) if fits else {"args": list(args)}
    return {key: value for key, value in named.items() if value is not None}


def _may_stream(value: Any) -> bool:
    return value is None or is_streamer(value)
