"""The NPU's properties: what GenAI hands to the plugin's LLM mode, and what that mode compiles its models with.

All of it follows the sources of GenAI and of the plugin. It has run only with the CPU standing in for the hardware.

- Text: The LLM mode, with the hints, `PREFILL_CONFIG`, `GENERATE_CONFIG`, `SHARED_HEAD_CONFIG` and their `++` forms.
  `MAX_PROMPT_LEN` and `MIN_RESPONSE_LEN` default to 1024 and 128, and a longer prompt is refused. Events have no
  padding. The stepper takes a new request for each prompt.
- VLM: The language model in the LLM mode, and the others on the CPU.
- Whisper: The encoder with fixed shapes, and the decoder in the LLM mode's form for Whisper.
- Embedding: Your calls as GenAI makes them. Layers come from a copy with each text's own shape.
- A plain IR: With your properties alone. Layers are tapped only where the untapped outputs are off.
- A draft model on the NPU: The model keeps its own device, with SDPA, as in GenAI.
- `AUTO:-NPU`: No NPU. With `ATTENTION_BACKEND=SDPA` it is refused, since GenAI then builds for the NPU.

`BLOB_PATH` is imported as GenAI imports it, with the limits that it was compiled for. No blob is ever written, whatever
`EXPORT_BLOB` says. A tapped copy, and an experiment with other properties, compile the IR instead, and say so.
"""

import io
import os
import re
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openvino as ov

from ovdebug.errors import OvdebugError, OvdebugWarning, native_reason
from ovdebug.graph.ir import core, dims_of

# The limits of GenAI's NPU pipeline, with its defaults.
NPU_LIMITS = {"MAX_PROMPT_LEN": 1024, "MIN_RESPONSE_LEN": 128}
# The LLM mode of an embedding model.
TEXT_EMBED = "NPUW_TEXT_EMBED"
_BY_DEVICE = "DEVICE_PROPERTIES"
BLOB_KEYS = ("BLOB_PATH", "EXPORT_BLOB")
_CONFIGS = [f"{plus}{model}_CONFIG" for model in ("PREFILL", "GENERATE", "SHARED_HEAD") for plus in ("", "++")]
# GenAI's short names, each with the plugin's own.
_RENAMED = {key: re.sub(r"^\+*", r"\g<0>NPUW_LLM_", key) for key in ("PREFILL_HINT", "GENERATE_HINT", *_CONFIGS)}
_SHORT_NAMES = (*NPU_LIMITS, *_RENAMED)
# A blob names its limits in plain text, just after the model's inputs and outputs.
_BLOB_HEADER_BYTES = 1 << 16

# Where NPUW splits a model into parts, an extra output that a later part also reads comes back as garbage.
_UNSPLIT = {"NPUW_ONLINE_PIPELINE": "NONE"}
# These choose a device for some of the parts.
_PLACING = ("NPUW_ONLINE_AVOID", "NPUW_PLAN", "NPUW_SUBMODEL_DEVICE")
# A tapped copy has one part and no KV cache, needs every row of its outputs, and is of no use in the user's caches.
_NOT_FOR_A_COPY = (
    *_PLACING,
    TEXT_EMBED,
    "NPUW_WHISPER",
    "KV_CACHE_PRECISION",
    "NPUW_SLICE_OUT",
    "NPUW_SPATIAL",
    "CACHE_DIR",
    "CACHE_MODE",
    "NPUW_CACHE_DIR",
    "WEIGHTS_PATH",
)
# Without this, the squares in a norm overflow f16.
_HIGHER_PRECISION = "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm"
_COMPILER_OPTIONS = {"4000": "optimization-level=3", "6010": "performance-hint-override=latency"}
_USE_EVERY_TILE = ("4000", "5010", "5020")
# Version 7.28, the first compiler that gets soft-capped logits right.
_GATING_COMPILER = 7 << 16 | 28


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What the LLM mode's defaults depend on."""

    architecture: str
    tiles: int
    compiler_quantises: bool
    # Whether the compiler is too old for NPUW_MM_GATED, in a release that has that setting.
    needs_gating_off: bool


def find_hardware(properties: Mapping[str, Any]) -> Hardware | None:
    """Describe the NPU of this machine, if it has one."""
    compiler = {key: value for key, value in properties.items() if key == "NPU_COMPILER_TYPE"}
    needs_gating_off = False
    try:
        if not core().get_property("NPU", "AVAILABLE_DEVICES"):
            return None
        with suppress(RuntimeError):  # Older releases have no such setting.
            core().get_property("NPU", "NPUW_MM_GATED")
            needs_gating_off = int(core().get_property("NPU", "NPU_COMPILER_VERSION", compiler)) < _GATING_COMPILER
        return Hardware(
            architecture=str(core().get_property("NPU", "DEVICE_ARCHITECTURE")),
            tiles=int(core().get_property("NPU", "NPU_MAX_TILES")),
            compiler_quantises="NPU_COMPILER_DYNAMIC_QUANTIZATION"
            in core().get_property("NPU", "SUPPORTED_PROPERTIES"),
            needs_gating_off=needs_gating_off,
        )
    except RuntimeError:
        return None


def require_compiler() -> None:
    try:
        core().get_property("NPU", "NPU_COMPILER_VERSION")
    except RuntimeError as error:
        advice = "Only OpenVINO's wheel for Windows has it. To try the plugin on the CPU, pass NPUW_DEVICES=CPU"
        if sys.platform == "win32" and not ov.__file__.isascii():
            advice = (
                f"It does not load from a path with other than ASCII letters. Install OpenVINO outside {sys.prefix}"
            )
        raise OvdebugError(f"There is no NPU here, and the NPU's compiler does not load. {advice}.") from error


def flattened(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return the properties with those that are meant for the NPU alone, which override the others."""
    nested = properties.get(_BY_DEVICE)
    if not isinstance(nested, Mapping):
        return dict(properties)
    return {key: value for key, value in properties.items() if key != _BY_DEVICE} | dict(nested.get("NPU", {}))


def unread_by_text(properties: Mapping[str, Any]) -> list[str]:
    """Return GenAI's short names in DEVICE_PROPERTIES. A VLM reads them there, and a text pipeline does not."""
    nested = properties.get(_BY_DEVICE)
    return [key for key in nested.get("NPU", ()) if key in _SHORT_NAMES] if isinstance(nested, Mapping) else []


def as_text_reads(properties: Mapping[str, Any]) -> dict[str, Any]:
    if not (unread := unread_by_text(properties)):
        return dict(properties)
    kept = {key: value for key, value in properties[_BY_DEVICE]["NPU"].items() if key not in unread}
    return {**properties, _BY_DEVICE: {**properties[_BY_DEVICE], "NPU": kept}}


def changing(properties: Mapping[str, Any], changes: Mapping[str, Any], is_text: bool = False) -> dict[str, Any]:
    """Return what to pass so that changes take effect: under the name and in the place that win, and with no blob."""
    given = flattened(properties)
    changes = {**changes} | {own: value for key, value in changes.items() if (own := f"NPUW_LLM_{key}") in given}
    if imported_blob(given):
        changes = limits_of_blob(given) | {"BLOB_PATH": None} | changes
    if not isinstance(nested := properties.get(_BY_DEVICE), Mapping) or "NPU" not in nested:
        return changes
    outer = {key: changes.pop(key) for key in [*changes] if is_text and key in _SHORT_NAMES}
    inner = {key: value for key, value in {**nested["NPU"], **changes}.items() if value is not None}
    outer |= {key: None for key in changes if key in properties}
    return outer | ({_BY_DEVICE: {**nested, "NPU": inner}} if changes else {})


def imported_blob(properties: Mapping[str, Any]) -> Path | None:
    """Return the file that GenAI would import in place of compiling. With EXPORT_BLOB, it writes that file instead."""
    exports = str(properties.get("EXPORT_BLOB")).upper() in ("YES", "TRUE", "ON", "1")
    return Path(path) if (path := properties.get("BLOB_PATH")) and not exports else None


def limits_of_blob(properties: Mapping[str, Any]) -> dict[str, int]:
    """Return the limits that an imported blob was compiled with, or none if it is absent or encrypted."""
    header = b""
    if blob := imported_blob(properties):
        with suppress(OSError), blob.open("rb") as file:
            header = file.read(_BLOB_HEADER_BYTES)
    found = {key: re.search(rf'NPUW_LLM_{key}="(\d+)"'.encode(), header) for key in NPU_LIMITS}
    return {key: int(match[1]) for key, match in found.items() if match} if all(found.values()) else {}


def without_blob(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return properties that compile the IR and write nothing. An imported blob's limits are the defaults."""
    return limits_of_blob(properties) | {key: value for key, value in properties.items() if key not in BLOB_KEYS}


def npu_limits(properties: Mapping[str, Any]) -> tuple[int, int]:
    """Return the longest prompt that the NPU takes, and the length of prompt and reply together."""
    properties = flattened(properties)
    if limits := limits_of_blob(properties):
        return limits["MAX_PROMPT_LEN"], sum(limits.values())
    prompt, reply = _compiled_limits(properties).values()
    # The plugin's own name for a limit decides what is compiled, but GenAI checks a prompt against its short one.
    return min(prompt, _limit(properties, "MAX_PROMPT_LEN", NPU_LIMITS["MAX_PROMPT_LEN"])), prompt + reply


def llm_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return what GenAI gives the plugin, but for `cache_axes`. BLOB_PATH stays only if it is to be imported."""
    if imported_blob(properties):
        return {key: value for key, value in properties.items() if key != "EXPORT_BLOB"}
    renamed = {new: properties[old] for old, new in _RENAMED.items() if old in properties}
    return {"NPU_USE_NPUW": "YES", "NPUW_LLM": "YES"} | _for_plugin(properties) | _compiled_limits(properties) | renamed


def cache_axes(model: Any) -> dict[str, int]:
    """Return the axes of batch and tokens in the KV cache, which starts with any batch size and no tokens."""
    starts = (op.input_value(0) for op in model.get_ops() if op.get_type_name() == "ReadValue" and op.inputs())
    dims = next((dims for dims in map(dims_of, starts) if dims and len(dims) == 4), ())
    axes = {size: axis for axis, size in enumerate(dims)}
    return {"NPUW_LLM_BATCH_DIM": axes.get(None, 0), "NPUW_LLM_SEQ_LEN_DIM": axes.get(0, 2)}


def plain_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return the properties of an IR that is not GenAI's. It gets none of the LLM mode's defaults."""
    result = _for_one_model(properties)
    if "NPUW_DEVICES" in result:
        result.setdefault("NPU_USE_NPUW", "YES")
    return result | _UNSPLIT if "NPU_USE_NPUW" in result else result


def copy_properties(model: Any, properties: Mapping[str, Any], hardware: Hardware | None) -> dict[str, Any]:
    """Return the properties of a language model's tapped copy: those of the LLM mode's model for the prompt.

    PREFILL_CONFIG takes the place of the defaults. The other properties override either, and ++PREFILL_CONFIG all.
    """
    base = _config(properties, "PREFILL_CONFIG")
    base = _prefill_defaults(model, hardware) if base is None else base
    merged = _for_one_model(base | dict(properties) | (_config(properties, "++PREFILL_CONFIG") or {}))
    kept = {key: value for key, value in merged.items() if key not in _NOT_FOR_A_COPY}
    return kept | {"NPU_USE_NPUW": "YES"} | _UNSPLIT


def copy_caveats(properties: Mapping[str, Any]) -> list[str]:
    """Say which of the user's choices for the pipeline do not reach a tapped copy."""
    notes = []
    if blob := imported_blob(properties):
        notes.append(f"Layers come from the IR, compiled anew, and not from {blob}, which may hold another model.")
    prefill = [_config(properties, key) or {} for key in ("PREFILL_CONFIG", "++PREFILL_CONFIG")]
    lost = [key for key in _CONFIGS if "PREFILL" not in key and _config(properties, key) is not None]
    lost += [key for key in _PLACING if any(key in given for given in (properties, *prefill))]
    if lost:
        notes.append(
            f"Layers come from a copy that is compiled in one part, as for the prompt, so without {', '.join(lost)}."
        )
    return notes


def import_blob(model: Any, blob: Path, properties: Mapping[str, Any]) -> Any:
    """Load a compiled model in place of this one, as GenAI does."""
    options = {key: value for key, value in properties.items() if key not in BLOB_KEYS}
    advice = "Export it with EXPORT_BLOB=YES in GenAI, or leave BLOB_PATH out"
    try:
        compiled = core().import_model(io.BytesIO(blob.read_bytes()), "NPU", options)
    except OSError as error:
        raise OvdebugError(f"Cannot read the blob {blob}: {error.strerror}. {advice}.") from error
    except (RuntimeError, TypeError) as error:
        advice = "Give the model's .bin file as WEIGHTS_PATH" if "WEIGHTS_PATH" in str(error) else advice
        raise OvdebugError(f"Cannot import the blob {blob}: {native_reason(error)}. {advice}.") from error
    ours, theirs = ([port.any_name for port in (*one.inputs, *one.outputs)] for one in (model, compiled))
    if ours != theirs:
        raise OvdebugError(f"{blob} has the inputs and outputs {theirs}, but the model has {ours}. {advice}.")
    warn_of_import(blob)
    return compiled


def warn_of_import(blob: Path) -> None:
    note = f"The NPU runs {blob} as it was compiled then. Later changes to the IR or to its settings have no effect."
    warnings.warn(note, OvdebugWarning, stacklevel=2)


def _prefill_defaults(model: Any, hardware: Hardware | None) -> dict[str, Any]:
    options = [_HIGHER_PRECISION, _COMPILER_OPTIONS.get(hardware.architecture) if hardware else None]
    result: dict[str, Any] = {
        "NPU_COMPILATION_MODE_PARAMS": " ".join(filter(None, options)),
        "NPUW_DEVICES": "NPU",
        "NPUW_FOLD": "YES",
        "NPUW_FUNCALL_ASYNC": "YES",
    }
    if os.environ.get("DISABLE_OPENVINO_GENAI_NPU_L0") == "1":
        result["NPUW_WEIGHTS_BANK_ALLOC"] = "CPU"
    else:
        result["NPUW_FUNCALL_FOR_ALL"] = "YES"
    if hardware and hardware.compiler_quantises:
        result |= {"NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES", "NPUW_DQ": "YES", "NPUW_DQ_FULL": "NO"}
    else:
        result |= {"NPUW_DCOFF_TYPE": "f16", "NPUW_DCOFF_SCALE": "YES"}
        result |= {"NPUW_DQ": "YES"} if _has_one_scale_a_channel(model) else {"NPUW_PMM": "NO"}
    if hardware and hardware.architecture in _USE_EVERY_TILE:
        result["NPU_TILES"] = hardware.tiles
    if hardware and hardware.needs_gating_off:
        result["NPUW_MM_GATED"] = "NO"
    return result


def _has_one_scale_a_channel(model: Any) -> bool:
    path = ["nncf", "weight_compression", "group_size"]
    return bool(model.has_rt_info(path) and model.get_rt_info(path).astype(str) == "-1")


def _for_plugin(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in properties.items() if key not in (*NPU_LIMITS, *BLOB_KEYS, *_RENAMED)}


def _for_one_model(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _for_plugin(properties).items() if "NPUW_LLM" not in key}


def _config(properties: Mapping[str, Any], key: str) -> dict[str, Any] | None:
    """Return a config under either of its names. As text it is {KEY:VALUE,KEY:{VALUE,WITH,COMMAS}}."""
    config = properties.get(key, properties.get(_RENAMED[key]))
    if config is None or isinstance(config, Mapping):
        return None if config is None else dict(config)
    item = r"([^:,{}]+):(\{[^{}]*\}|[^,{}]*)"
    if not re.fullmatch(rf"\{{({item}(,{item})*)?\}}", str(config)):
        raise OvdebugError(f"{key} is {config!r}. Give a dict, or text such as {{NPUW_DQ:NO,NPUW_FOLD:YES}}.")
    return dict(re.findall(item, config))


def _limit(properties: Mapping[str, Any], key: str, default: int) -> int:
    try:
        return int(properties.get(key, default))
    except ValueError as error:
        raise OvdebugError(f"{' and '.join(NPU_LIMITS)} take whole numbers: {error}.") from error


def _compiled_limits(properties: Mapping[str, Any]) -> dict[str, int]:
    short = {f"NPUW_LLM_{key}": _limit(properties, key, default) for key, default in NPU_LIMITS.items()}
    return {key: _limit(properties, key, default) for key, default in short.items()}
