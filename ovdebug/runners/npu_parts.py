"""Where GenAI puts each model of a pipeline that is built for the NPU, and with which properties."""

from collections.abc import Mapping
from typing import Any

from ovdebug.models.exports import Export
from ovdebug.models.pipelines import EMBEDDING, SPEECH, VISION_LANGUAGE
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES, is_npu
from ovdebug.runners.npu import TEXT_EMBED

WHISPER_DECODER = {
    "MAX_PROMPT_LEN": 4,
    "MIN_RESPONSE_LEN": 444,
    "NPUW_WHISPER": "YES",
    "NPUW_ONLINE_PIPELINE": "NONE",
    "NPUW_FUNCALL_FOR_ALL": "NO",
    "NPUW_FOLD": "NO",
    "NPUW_LLM_PREFILL_HINT": "STATIC",
}


def placed(
    kind: str, export: Export, is_stateful: bool, device: str, given: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return the device and the plugin's properties for one model, given the pipeline's. Only a decoder has state."""
    own = {
        key: value for key, value in given.items() if key.isupper() and key not in (*PIPELINE_PROPERTIES, "CACHE_DIR")
    }
    if not is_npu(device):
        return device, own
    if kind == VISION_LANGUAGE and not is_stateful:
        return "CPU", {key: value for key, value in own.items() if key in FULL_PRECISION}
    if kind == VISION_LANGUAGE and export.config.get("model_type") == "gemma3":
        return device, {"NPUW_LLM_PREFILL_HINT": "STATIC"} | own
    if kind == SPEECH:
        own.pop("STATIC_PIPELINE", None)
        return device, WHISPER_DECODER | own if is_stateful else own
    return device, own | {TEXT_EMBED: "YES"} if is_in_llm_mode(kind, given) and kind == EMBEDDING else own


def is_in_llm_mode(kind: str, given: Mapping[str, Any]) -> bool:
    """Whether the defaults of the plugin's LLM mode apply. An embedding model of one fixed shape does without it."""
    config = given.get("config")
    is_fixed = all(given.get(x) or getattr(config, x, None) for x in ("batch_size", "max_length", "pad_to_max_length"))
    return kind == VISION_LANGUAGE or (kind == EMBEDDING and not is_fixed)
