"""Devices, their properties, and compiling for them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.graph.ir import core

Properties = Mapping[str, Any]

_OBJECTS = ("extensions", "tokenizer")
# What GenAI takes for itself, and no plugin knows.
PIPELINE_PROPERTIES = ("ATTENTION_BACKEND", "scheduler_config", "draft_model", "prompt_lookup", *_OBJECTS)
# The limits of GenAI's NPU pipeline, with its defaults.
NPU_LIMITS = {"MAX_PROMPT_LEN": 1024, "MIN_RESPONSE_LEN": 128}
# The settings that trade accuracy for speed, each with the value that trades none.
FULL_PRECISION: dict[str, Any] = {
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "INFERENCE_PRECISION_HINT": "f32",
}
_NPU_RENAMED = (*NPU_LIMITS, "PREFILL_HINT", "GENERATE_HINT", "PREFILL_CONFIG", "GENERATE_CONFIG")


def is_npu(device: str) -> bool:
    return "NPU" in device


def runs_python_ops(device: str) -> bool:
    """Only the CPU plugin can call back into Python."""
    return device == "CPU"


def unquantised(device: str) -> dict[str, str]:
    """Return the properties that keep a device from quantising its cache and its activations. The NPU has none."""
    if is_npu(device):
        return {}
    return {"KV_CACHE_PRECISION": "f32" if device == "CPU" else "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def check_device(device: str, properties: Properties) -> str:
    """Return a device's name as OpenVINO spells it, or refuse with the devices that are present."""
    name = device.strip().upper()
    if name == "CPU" or (name == "NPU" and "NPUW_DEVICES" in properties):
        return name
    present = core().available_devices
    known = {*present, *(one.partition(".")[0] for one in present), *(f"{one}.0" for one in present)}
    scheme, _, members = name.partition(":")
    wanted = re.findall(r"[A-Z]+(?:\.\d+)?", members) if scheme in ("AUTO", "HETERO", "MULTI", "BATCH") else [name]
    if absent := [one for one in wanted if one not in known]:
        raise OvdebugError(
            f"There is no device {absent[0]!r} here. Present: {', '.join(present)}. "
            "`ovdebug env` shows the drivers that OpenVINO found."
        )
    return name


def npu_limits(properties: Properties) -> tuple[int, int]:
    """Return the longest prompt that the NPU takes, and the length of prompt and reply together."""
    try:
        prompt, reply = (
            int(properties.get(key, properties.get(f"NPUW_LLM_{key}", n))) for key, n in NPU_LIMITS.items()
        )
    except ValueError as error:
        raise OvdebugError(f"{' and '.join(NPU_LIMITS)} take whole numbers: {error}.") from error
    return prompt, prompt + reply


def check_prompt_fits(device: str, properties: Properties, length: int) -> None:
    if is_npu(device) and length > (limit := npu_limits(properties)[0]):
        raise OvdebugError(
            f"The prompt has {length} tokens, but MAX_PROMPT_LEN on {device} is {limit}. "
            "Raise MAX_PROMPT_LEN or shorten the prompt."
        )


def plugin_properties(device: str, properties: Properties, *, npu_llm: bool = False) -> dict[str, Any]:
    """Translate GenAI's properties for a model that we compile ourselves."""
    result = {key: value for key, value in properties.items() if key not in PIPELINE_PROPERTIES}
    if not is_npu(device):
        return result
    if npu_llm:
        limits = NPU_LIMITS | {key: int(result[key]) for key in NPU_LIMITS if key in result}
        renamed = {f"NPUW_LLM_{key}" if key in _NPU_RENAMED else key: value for key, value in (result | limits).items()}
        return {"NPU_USE_NPUW": "YES", "NPUW_LLM": "YES"} | renamed
    result = {key: value for key, value in result.items() if key not in _NPU_RENAMED and "NPUW_LLM" not in key}
    # Where NPUW splits a model into parts, an extra output that a later part also reads comes back as garbage.
    unsplit = {"NPU_USE_NPUW": "YES", "NPUW_ONLINE_PIPELINE": "NONE"}
    return result | unsplit if any(key.startswith("NPUW_") for key in result) else result


def compile_model(model: Any, device: str, properties: Properties, name: object) -> Any:
    try:
        return core().compile_model(model, device, dict(properties))
    except (RuntimeError, TypeError) as error:
        raise OvdebugError(
            f"Cannot compile {name} for {device}: {native_reason(error)}. Check the device and the properties."
        ) from error


def effective_properties(compiled: Any, given: Properties) -> dict[str, str]:
    """Return the given properties, and the precision settings that the plugin really uses."""
    result = {key: property_text(value) for key, value in given.items() if key not in _OBJECTS}
    for key in (*FULL_PRECISION, "ACTIVATIONS_SCALE_FACTOR", "EXECUTION_MODE_HINT"):
        with suppress(RuntimeError, TypeError, AttributeError):  # Each plugin knows only some of them.
            result[key] = property_text(compiled.get_property(key))
    return result


def predicted_properties(model: Any, device: str, given: Properties) -> dict[str, str]:
    """Return the settings of a model that GenAI compiled out of our reach.

    The plugin derives them from the properties and the model's runtime options, so it is asked about an empty model
    with the same options.
    """
    if is_npu(device):
        return {key: property_text(value) for key, value in (NPU_LIMITS | dict(given)).items() if key not in _OBJECTS}
    source = ops.parameter([1], ov.Type.f32)
    stand_in = ov.Model([ops.relu(source)], [source])
    if model.has_rt_info(["runtime_options"]):
        for key, value in model.get_rt_info(["runtime_options"]).value.items():
            stand_in.set_rt_info(str(getattr(value, "value", value)), ["runtime_options", key])
    known = core().get_property(device, "SUPPORTED_PROPERTIES")
    settings = {key: value for key, value in given.items() if key in known and key != "CACHE_DIR"}
    return effective_properties(compile_model(stand_in, device, settings, "the model"), given)


def property_text(value: Any) -> str:
    text = value.to_string() if hasattr(value, "to_string") else getattr(value, "name", value)
    return " ".join(str(text).split())
