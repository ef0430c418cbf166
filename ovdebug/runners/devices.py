"""Devices, their properties, and compiling for them."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ovdebug.checks.precision import HALF_CACHE_PRECISIONS
from ovdebug.errors import BuildFailed, OvdebugError
from ovdebug.graph.ir import Graph, core
from ovdebug.releases.release import FIRST_ON_GPU, FIRST_WITH_TAPS, Release, loaded
from ovdebug.runners import npu
from ovdebug.runners.npu import NPU_LIMITS as NPU_LIMITS
from ovdebug.runners.npu import npu_limits as npu_limits

Properties = Mapping[str, Any]

_OBJECTS = ("extensions", "tokenizer", "adapters", "draft_model", "generation_config")
_GENAI_ONLY = ("enable_save_ov_model", "sampler_num_threads")
# What GenAI takes for itself, and no plugin knows.
PIPELINE_PROPERTIES = ("ATTENTION_BACKEND", "scheduler_config", "prompt_lookup", *_OBJECTS, *_GENAI_ONLY)
# The settings that trade accuracy for speed, each with the value that trades none.
FULL_PRECISION: dict[str, Any] = {
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "INFERENCE_PRECISION_HINT": "f32",
}
_VIRTUAL = ("AUTO", "HETERO", "MULTI", "BATCH")


def is_npu(device: str) -> bool:
    """Whether it prefers the NPU. AUTO:-NPU does not."""
    return "NPU" in device and executing_devices(device)[0].startswith("NPU")


def executing_devices(device: str) -> list[str]:
    """Return the real devices behind a name, the preferred one first. AUTO alone leaves the NPU out."""
    scheme, _, members = device.partition(":")
    if scheme not in _VIRTUAL:
        return [device]
    left_out = re.findall(r"-([A-Z]+(?:\.\d+)?)", members)
    named = [one for one in re.findall(r"[A-Z]+(?:\.\d+)?", members) if one not in left_out]
    present = [one for one in core().available_devices if "NPU" not in one and one not in left_out] if not named else []
    return named or sorted(present, key=lambda one: one == "CPU")


def is_cpu(device: str) -> bool:
    return set(executing_devices(device)) == {"CPU"}


def is_gpu(device: str) -> bool:
    return any(one.startswith("GPU") for one in executing_devices(device)[:1])


def has_taps(device: str, release: Release | None = None) -> bool:
    """Whether in-line taps run under a release, by default this process's. Only the CPU can call back into Python."""
    return is_cpu(device) and (release.number if release else loaded()) >= FIRST_WITH_TAPS


def unquantised(device: str, given: Properties, release: Release | None = None) -> dict[str, str]:
    """Return the properties that keep a device from quantising its cache and its activations. The NPU has none."""
    if is_npu(device):
        return {}
    cache = "f32" if is_cpu(device) else "f16"
    halves = {key: cache for key in HALF_CACHE_PRECISIONS if key in given}
    lacking = [key for key, first in FIRST_ON_GPU.items() if release and release.number < first and not is_cpu(device)]
    settings = halves | {"KV_CACHE_PRECISION": cache, "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    return {key: value for key, value in settings.items() if key not in lacking}


def under_emulation(properties: Properties, emulate: str | None) -> dict[str, Any]:
    """An emulated type takes the place of the CPU's own 16 bits, unless the caller asks for those too."""
    return ({"INFERENCE_PRECISION_HINT": "f32"} if emulate else {}) | dict(properties)


def check_device(device: str, properties: Properties) -> str:
    """Return a device's name as OpenVINO spells it, or refuse with the devices that are present."""
    name = device.strip().upper()
    if name == "CPU" or (name == "NPU" and "NPUW_DEVICES" in npu.flattened(properties)):
        return name
    present = core().available_devices
    if name == "NPU" and name not in present and "NPU_PLATFORM" in npu.flattened(properties):
        npu.require_compiler()
        return name
    known = {*present, *(one.partition(".")[0] for one in present), *(f"{one}.0" for one in present)}
    wanted = executing_devices(name) if re.fullmatch(r"[A-Z]+(\.\d+)?(:[A-Z0-9.,() -]+)?", name) else [name]
    if absent := [one for one in wanted if one not in known]:
        raise OvdebugError(
            f"There is no device {absent[0]!r} here. Present: {', '.join(present)}. "
            "`ovdebug env` shows the drivers that OpenVINO found."
        )
    return name


def check_prompt_fits(device: str, properties: Properties, length: int) -> None:
    if is_npu(device) and length > (limit := npu_limits(properties)[0]):
        raising = "Export the blob with a higher" if npu.imported_blob(properties) else "Raise"
        raise OvdebugError(
            f"The prompt has {length} tokens, but MAX_PROMPT_LEN on {device} is {limit}. "
            f"{raising} MAX_PROMPT_LEN or shorten the prompt."
        )


def plugin_properties(
    device: str, properties: Properties, *, npu_llm: bool = False, copy_of: Any = None
) -> dict[str, Any]:
    """Translate GenAI's properties for a model that we compile ourselves.

    On the NPU that is a model in the LLM mode, a static `copy_of` a language model or of a part of it, or a plain IR.
    """
    result = {key: value for key, value in properties.items() if key not in PIPELINE_PROPERTIES}
    if not is_npu(device):
        return result
    result = npu.flattened(result)
    if copy_of is not None:
        return npu.copy_properties(copy_of, result, npu.find_hardware(result))
    return npu.llm_properties(result) if npu_llm else npu.plain_properties(result)


def compile_model(model: Any, device: str, properties: Properties, name: object) -> Any:
    """Compile with what `plugin_properties` gave, or import the blob that those name."""
    if is_npu(device) and (blob := npu.imported_blob(properties)):
        return npu.import_blob(model, blob, properties)
    if is_npu(device) and "NPUW_LLM" in properties:
        properties = npu.cache_axes(model) | dict(properties)
    try:
        return core().compile_model(model, device, dict(properties))
    except (RuntimeError, TypeError) as error:
        raise BuildFailed(f"Cannot compile {name} for {device}", error) from error


def effective_properties(compiled: Any, given: Properties) -> dict[str, str]:
    """Return the given properties, and the precision settings that the plugin really uses."""
    result = {key: property_text(value) for key, value in given.items() if key not in _OBJECTS}
    for key in (*FULL_PRECISION, "ACTIVATIONS_SCALE_FACTOR", "EXECUTION_MODE_HINT"):
        with suppress(RuntimeError, TypeError, AttributeError):  # Each plugin knows only some of them.
            result[key] = property_text(compiled.get_property(key))
    return result


def settings_in_force(model: Any, compiled: Any, device: str, given: Properties) -> dict[str, str]:
    """Return `effective_properties`, also under AUTO and HETERO, which report no precision."""
    if executing_devices(device) == [device]:
        return effective_properties(compiled, given)
    return predicted_properties(model, device, given)


def predicted_properties(model: Any, device: str, given: Properties) -> dict[str, str]:
    """Return the settings of a model that GenAI compiled out of our reach.

    The plugin derives them from the properties and the model's runtime options, so it is asked about an empty model
    with the same options.
    """
    if is_npu(device):
        limits = NPU_LIMITS if model.get_sinks() else {}
        with_limits = limits | npu.flattened(given) | npu.limits_of_blob(given)
        return {key: property_text(value) for key, value in with_limits.items() if key not in _OBJECTS}
    # HETERO compiles parts of the model, which lose its options.
    has_options = model.has_rt_info(["runtime_options"]) and not device.startswith("HETERO")
    device = executing_devices(device)[0]
    source = ops.parameter([1], ov.Type.f32)
    stand_in = ov.Model([ops.relu(source)], [source])
    if has_options:
        for key, value in model.get_rt_info(["runtime_options"]).value.items():
            stand_in.set_rt_info(str(getattr(value, "value", value)), ["runtime_options", key])
    return effective_properties(compile_model(stand_in, device, known_properties(device, given), "the model"), given)


def known_properties(device: str, given: Properties) -> dict[str, Any]:
    """Return the properties that a real device takes, without its cache."""
    known = core().get_property(device, "SUPPORTED_PROPERTIES")
    return {key: value for key, value in given.items() if key in known and key != "CACHE_DIR"}


def in_use(settings: Mapping[str, str], graph: Graph) -> dict[str, str]:
    """A plugin reports a cache's type for a model that has none, too. That must widen no limit."""
    unused = () if graph.is_stateful else ("KV_CACHE_PRECISION", *HALF_CACHE_PRECISIONS)
    return {key: value for key, value in settings.items() if key not in unused}


def describe_build(device: str, layers: Iterable[str], cut: bool) -> dict[str, str]:
    """Return what decides a run's rounding beside its properties. A tap undoes fusions, and threads split sums."""
    names, processor = sorted(layers), device
    with suppress(RuntimeError):  # An NPU that the CPU stands in for has no name.
        processor = " ".join(core().get_property(executing_devices(device)[0], "FULL_DEVICE_NAME").split())
    mark = hashlib.sha256("\n".join(names).encode(errors="replace")).hexdigest()[:8]
    taps = f"{len(names)} {'cuts' if cut else 'in line'} ({mark})" if names else "none"
    return {"processor": f"{processor}, {os.cpu_count()} threads", "taps": taps}


def property_name(key: Any) -> str:
    """A key may be one of the functions in `openvino.properties`."""
    return str(key() if callable(key) else key)


def property_text(value: Any) -> str:
    kind = type(value)
    if (
        kind.__module__.startswith("openvino_genai.")
        and kind.__repr__ is object.__repr__
        and "to_string" not in dir(kind)
    ):
        # Python would print its address, which differs in every run.
        fields = [name for name in dir(kind) if isinstance(getattr(kind, name), property)]
        return f"{kind.__name__}({', '.join(f'{x}={property_text(getattr(value, x))}' for x in fields)})"
    text = value.to_string() if hasattr(value, "to_string") else getattr(value, "name", value)
    return " ".join(str(text).split())
