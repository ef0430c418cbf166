"""Constructing GenAI's pipelines, and the settings that taps force on them."""

import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import openvino as ov

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.files import native_path
from ovdebug.graph.inline import extension
from ovdebug.models.exports import MAIN_IR
from ovdebug.models.pipelines import EMBEDDING, OMNI, RERANK, SPEECH, STAGED, VISION_LANGUAGE
from ovdebug.releases import genai
from ovdebug.runners.devices import NPU_LIMITS, executing_devices, is_npu
from ovdebug.traces.event import Run

TEXT_KINDS = ("LLMPipeline", "ContinuousBatchingPipeline")
KINDS = (*TEXT_KINDS, *STAGED)
# The kinds that can run on either attention backend.
TWO_BACKENDS = ("LLMPipeline", "VLMPipeline")
# The kinds that choose tokens, for which GenAI computes only the logits that it needs.
SAMPLING = (*TEXT_KINDS, VISION_LANGUAGE, SPEECH)
_NOT_WITH_TAPS = ("CACHE_DIR", "enable_save_ov_model")
# So many blocks between two saved states that no prompt has one.
_NEVER = 1 << 20
_HYBRID_PREFIX = (
    "Prefix caching stays on for this hybrid. A prompt that goes on from an earlier reply reuses that, with any edits."
)
# Builds a pipeline of a known kind and device from a path and properties.
Constructor = Callable[[Path, Mapping[str, Any]], Any]


def kind_of(pipeline_class: Any) -> str:
    for kind in KINDS:
        if isinstance(pipeline_class, type) and issubclass(pipeline_class, getattr(genai, kind)):
            return kind
    raise OvdebugError(f"Cannot tap {pipeline_class!r}. Give one of openvino_genai's classes {', '.join(KINDS)}.")


def asked_backend(kind: str, device: str, properties: Mapping[str, Any]) -> str | None:
    """Return the backend that these arguments demand. None leaves it to GenAI: paged attention where it can."""
    backend = properties.get("ATTENTION_BACKEND")
    if backend not in (None, "PA", "SDPA"):
        raise OvdebugError(f"ATTENTION_BACKEND is {backend!r}. Choose PA or SDPA.")
    if kind in ("ContinuousBatchingPipeline", OMNI):
        return "PA"
    # A draft model that is only data tells its device. One that GenAI has loaded does not.
    draft = getattr(properties.get("draft_model"), "fields", {}).get("device")
    if kind not in TWO_BACKENDS or is_npu(device) or draft == "NPU":
        return "SDPA"
    return backend or ("PA" if "scheduler_config" in properties or speculates(properties) else None)


def speculates(properties: Mapping[str, Any]) -> bool:
    # Testing the truth of what `draft_model()` returns crashes the process.
    return "draft_model" in properties or bool(properties.get("prompt_lookup"))


def warn_once(run: Run, note: str) -> None:
    if note not in run.notes:
        run.notes.append(note)
        warnings.warn(note, OvdebugWarning, stacklevel=2)


def with_whole_limits(properties: Mapping[str, Any]) -> dict[str, Any]:
    """GenAI takes the NPU's limits only as numbers, and a command line gives text."""
    return {key: int(value) if key in NPU_LIMITS else value for key, value in properties.items()}


def construct(pipeline_class: Any, kind: str, device: str, folder: Path, properties: Mapping[str, Any]) -> Any:
    """Call a pipeline's constructor. GenAI's own errors pass through."""
    if kind in TWO_BACKENDS and properties.get("ATTENTION_BACKEND") == "SDPA" and "-NPU" in device:
        raise OvdebugError(
            f"With SDPA, GenAI takes {device} for the NPU, since the name has those letters. "
            f"Name the devices that you want: AUTO:{','.join(executing_devices(device))}."
        )
    folder = native_path(folder)
    options = with_whole_limits(properties)
    if kind == "ContinuousBatchingPipeline":
        scheduler = options.pop("scheduler_config", genai.SchedulerConfig())
        if "tokenizer" in options:
            return pipeline_class(folder, options.pop("tokenizer"), scheduler, device, **options)
        return pipeline_class(folder, scheduler, device, options)
    if kind in (EMBEDDING, RERANK):
        return pipeline_class(folder, device, options.pop("config", None), **options)
    if kind == "LLMPipeline" and "generation_config" in options:
        # Only the constructor for a model in memory takes one, and it reads no generation_config.json.
        xml, tokenizer = folder / MAIN_IR, options.pop("tokenizer", None) or genai.Tokenizer(folder)
        return pipeline_class(xml.read_text("utf-8"), _bytes_of(xml.with_suffix(".bin")), tokenizer, device, **options)
    if kind == "LLMPipeline" and "tokenizer" in options:
        return pipeline_class(folder, options.pop("tokenizer"), device, **options)
    return pipeline_class(folder, device, **options)


def tapped_properties(
    kind: str, backend: str, properties: Mapping[str, Any], prefix_caching: bool, hybrid: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Return the properties for a tapped pipeline, and a note for each that differs from what the user would get."""
    result, notes = {key: value for key, value in properties.items() if key not in _NOT_WITH_TAPS}, []
    if "CACHE_DIR" in properties:
        notes.append("CACHE_DIR was left out: a tapped model is compiled anew, and is of no use in the cache.")
    if kind in TWO_BACKENDS:
        result["ATTENTION_BACKEND"] = backend  # Left open, GenAI would fall back to SDPA in silence.
    if backend == "PA":
        given = properties.get("scheduler_config")
        result["scheduler_config"] = config = _copy(given)
        config.enable_prefix_caching = prefix_caching or bool(given and given.enable_prefix_caching)
        if config.enable_prefix_caching:
            notes.append(
                "Prefix caching is on: step 0 lacks the tokens that were cached, and only logits can be assigned."
            )
        elif given is None and kind in TWO_BACKENDS and hybrid:
            # Without prefix caching, a hybrid's states take another path, on which Granite 4 H loses them.
            config.enable_prefix_caching = True
            if hasattr(config, "cache_interval_multiplier"):
                config.cache_interval_multiplier = _NEVER
            notes.append(_HYBRID_PREFIX)
        elif given is None and kind in TWO_BACKENDS:
            notes.append("Prefix caching was turned off, so that taps see every token and edits reach no later run.")
        if (given is not None or kind not in TWO_BACKENDS) and config.max_num_batched_tokens < sys.maxsize:
            notes.append(
                f"max_num_batched_tokens was raised from {config.max_num_batched_tokens}, to keep prompts whole."
            )
        config.max_num_batched_tokens = sys.maxsize
    elif kind not in TWO_BACKENDS:
        # These constructors hold the GIL while they wait for a stream's thread, which needs it for the taps.
        result["NUM_STREAMS"] = "0"
        notes.append("NUM_STREAMS was set to 0, without which this pipeline deadlocks on a tap.")
    return result, notes


@cache
def register_tap() -> None:
    """Teach GenAI's process-wide Core the tap op. Only some constructors take `extensions`, and they do so first."""
    with tempfile.TemporaryDirectory() as empty, suppress(RuntimeError):
        genai.LLMPipeline(empty, "CPU", extensions=[extension()])


def _bytes_of(path: Path) -> Any:
    """Return a tensor that owns its memory, since GenAI would not keep an array alive."""
    tensor = ov.Tensor(ov.Type.u8, ov.Shape([path.stat().st_size]))
    with path.open("rb") as file:
        file.readinto(tensor.data)
    return tensor


def _copy(config: Any) -> Any:
    result = genai.SchedulerConfig()
    for name, member in vars(genai.SchedulerConfig).items() if config is not None else ():
        if isinstance(member, property) and member.fset:
            setattr(result, name, getattr(config, name))
    return result
