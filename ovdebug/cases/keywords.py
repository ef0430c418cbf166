"""The keywords that GenAI takes without reading them, and what the script meant by each."""

from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from operator import attrgetter
from typing import Any

import openvino as ov

from ovdebug.experiments.describing import defaults
from ovdebug.models.pipelines import DIFFUSING, DRAWING, EMBEDDING, RERANK, SPEAKING, SPEECH, VIDEO, VISION_LANGUAGE
from ovdebug.releases import genai

# The configs that take any keyword, in their constructor or in `update_generation_config`.
LENIENT_CONFIGS = (
    *("GenerationConfig", "WhisperGenerationConfig", "ImageGenerationConfig", "StructuredOutputConfig"),
    *("SpeechGenerationConfig", f"{EMBEDDING}.Config", f"{RERANK}.Config"),
)
_COMMON = ("generation_config", "streamer")
_MEDIA = ("image", "images", "video", "videos", "videos_metadata", "audios", "audio_streamer", "audio_chunk_frames")
_OF_DRAWING = ("prompt", "callback", "SD_GENERATION_CONFIG")
# For each pipeline's `generate`: the config that gets its keywords, and the keywords that it reads itself.
# `whole` and `samples` are in the calls that ovdebug has made.
_GENERATE = {
    "LLMPipeline": ("GenerationConfig", ("inputs", *_COMMON)),
    "ContinuousBatchingPipeline": ("GenerationConfig", ("inputs", *_COMMON, *_MEDIA)),
    VISION_LANGUAGE: ("GenerationConfig", ("prompt", "history", "whole", *_COMMON, *_MEDIA)),
    SPEECH: ("WhisperGenerationConfig", ("raw_speech_input", "samples", *_COMMON)),
    SPEAKING: ("SpeechGenerationConfig", ("text", "texts", "speaker_embedding")),
    VIDEO: ("VideoGenerationConfig", ("prompt", "callback", "VIDEO_GENERATION_CONFIG")),
    **{
        kind: ("ImageGenerationConfig", (*_OF_DRAWING, *("image", "mask_image")[:count]))
        for count, kind in enumerate(DRAWING)
    },
}
# GenAI's names, each with those of OpenAI, transformers, diffusers, vLLM and llama.cpp. The first that applies wins.
_ALIASES = {
    "max_new_tokens": "max_tokens max_completion_tokens max_output_tokens n_predict num_predict",
    "min_new_tokens": "min_tokens min_length",
    "stop_strings": "stop stop_sequences stop_words antiprompt stopping_criteria",
    "stop_token_ids": "stop_tokens eos_token_ids",
    "include_stop_str_in_output": "include_stop_str",
    "rng_seed": "seed random_seed",
    "generator": "rng_seed seed",
    "temperature": "temp",
    "repetition_penalty": "repeat_penalty",
    "num_return_sequences": "n",
    "num_beams": "best_of beam_width beam_size use_beam_search",
    "stop_criteria": "early_stopping",
    "logprobs": "top_logprobs n_probs output_scores",
    "streamer": "stream callback",
    "structured_output_config": "response_format json_schema grammar regex guided_json guided_regex guided_grammar "
    "guided_choice guided_decoding structured_outputs",
    "adapters": "adapter lora lora_request",
    "max_ngram_size": "prompt_lookup_num_tokens",
    "generation_config": "config sampling_params",
    "start_chat": "system system_prompt system_message system_instruction instructions",
    "images": "pixel_values",
    "language": "lang",
    "initial_prompt": "prompt prompt_ids",
    "word_timestamps": "return_token_timestamps timestamp_granularities",
    "set_generation_config": "config generation_config",
    "num_images_per_prompt": "n batch_size",
    "num_inference_steps": "steps num_steps",
    "guidance_scale": "cfg cfg_scale",
    "callback": "callback_on_step_end",
    "json_schema": "schema json",
    "normalize": "normalize_embeddings",
    "pooling_type": "pooling pooling_mode",
    "top_n": "top_k",
}
# The methods that do what a keyword was meant to do.
_METHODS = {"GenerationConfig": "start_chat", "ImageGenerationConfig": "set_generation_config"}


@dataclass(frozen=True)
class IgnoredKeyword:
    """The script passed a keyword that GenAI does not read. `instead` is GenAI's name for it, where it has one."""

    call: int
    given: str
    instead: str | None
    line: str | None


def ignored_by_config(config: str, keywords: dict[str, Any]) -> dict[str, str | None]:
    """Return the keywords that one of the lenient configs does not read, each with the right name."""
    return {key: _instead(key, config, ()) for key in keywords if not _reads(config, key)}


def split_keywords(kind: str, method: str, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str | None]]:
    """Return the arguments that a call reads, with `config={...}` unpacked, and the others' right names."""
    packed = arguments.get("config")
    packed = packed if isinstance(packed, dict) and method in ("generate", "compile") else None
    named = {key: value for key, value in arguments.items() if key != "config" or packed is None}
    given = (packed or {}) | named
    if method != "generate" or kind not in _GENERATE:
        return given, {}
    config, own = _GENERATE[kind]
    # Only these look for more than settings in the dictionary.
    direct = given if kind in (VISION_LANGUAGE, *DIFFUSING) else named
    read = {key: x for key, x in given.items() if _reads(config, key) or (key in (*own, "args") and key in direct)}
    return read, {key: _instead(key, config, own) for key in given if key not in read}


@cache
def _reads(config: str, key: str) -> bool:
    if key in defaults(config):
        return True
    # A few settings have no field in Python. GenAI refuses a value of the wrong type only for one that it reads.
    try:
        made = attrgetter(config)(genai)
        update = made().update_generation_config if config.endswith("GenerationConfig") else made
        update(**{key: ov.PartialShape([1])})
    except RuntimeError:
        return True
    except (TypeError, AttributeError):
        pass
    return False


def _instead(given: str, config: str, own: tuple[str, ...]) -> str | None:
    names, word = [*defaults(config), *own], given.lower()
    for name, aliases in _ALIASES.items():
        if word in aliases.split() and (name in names or name == _METHODS.get(config)):
            return name
    return None if given in names else next(iter(get_close_matches(word, names, n=1, cutoff=0.8)), None)
