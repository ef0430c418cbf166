"""What goes into a pipeline's `generate` and what comes out, whichever form the caller used."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.releases import genai
from ovdebug.runners.prompts import NEUTRAL, non_greedy

_RECORDED = (
    *NEUTRAL,
    *("temperature", "top_k", "top_p", "max_new_tokens", "num_return_sequences", "ignore_eos", "apply_chat_template"),
)
INPUT_NAMES = ("inputs", "prompt", "prompts", "history", "histories", "input_ids", "texts", "text")


@dataclass(frozen=True, slots=True)
class LiveCall:
    """The arguments of one call, as GenAI's own objects."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> Any:
        return (
            self.args[0] if self.args else next((self.kwargs[key] for key in INPUT_NAMES if key in self.kwargs), None)
        )

    @property
    def prompt(self) -> str | list[str] | None:
        inputs = self.inputs
        is_text = isinstance(inputs, str) or (isinstance(inputs, list) and all(isinstance(x, str) for x in inputs))
        return inputs if is_text else None

    @property
    def has_history(self) -> bool:
        return isinstance(self.inputs, genai.ChatHistory)

    @property
    def configs(self) -> list[Any]:
        """The generation configs that were given: one, one for each prompt, or none."""
        given = [*self.args[1:], self.kwargs.get("generation_config")]
        every = [one for arg in given for one in (arg if isinstance(arg, list) else [arg])]
        return [one for one in every if isinstance(one, genai.GenerationConfig)]

    @property
    def streamer(self) -> Any:
        return next(filter(is_streamer, (self.kwargs.get("streamer"), *self.args[1:])), None)

    def with_streamer(self, streamer: Any) -> "LiveCall":
        """Return the same call with another streamer, or with none."""
        args = (*self.args[:1], *(arg for arg in self.args[1:2] if not is_streamer(arg)))
        args += tuple(arg for arg in self.args[2:] if arg is not None and not is_streamer(arg))
        kwargs = {key: value for key, value in self.kwargs.items() if key != "streamer"}
        return LiveCall(self.method, args, kwargs | ({} if streamer is None else {"streamer": streamer}))

    def with_inputs(self, inputs: Any) -> "LiveCall":
        kwargs = {key: value for key, value in self.kwargs.items() if key not in INPUT_NAMES}
        return LiveCall(self.method, (inputs, *self.args[1:]), kwargs)

    def settings(self, pipeline: Any) -> dict[str, Any]:
        """Return the generation settings in force; none for a pipeline that gives no tokens."""
        config = next(iter(self.configs), None)
        own: Any = pipeline.get_generation_config() if hasattr(pipeline, "get_generation_config") else None
        if not hasattr(config or own, "max_new_tokens"):
            return {}
        packed = self.kwargs.get("config")
        keywords = (packed if isinstance(packed, dict) else {}) | self.kwargs
        settings = {key: keywords.get(key, getattr(config or own, key)) for key in _RECORDED}
        stops = keywords.get("stop_token_ids") or (config or own).stop_token_ids or (own and own.stop_token_ids)
        stops = {*(stops or ()), *([keywords["eos_token_id"]] if "eos_token_id" in keywords else [])}
        strings = keywords.get("stop_strings", (config or own).stop_strings)
        grammar = keywords.get("structured_output_config", getattr(config or own, "structured_output_config", None))
        settings |= {} if grammar is None else {"structured_output": True}
        return settings | {"stop_token_ids": sorted(stops), "stop_strings": sorted(strings)}


def is_greedy(settings: dict[str, Any]) -> bool:
    return bool(settings) and not non_greedy(SimpleNamespace(**settings)) and "structured_output" not in settings


def outcome(result: Any) -> list[Any]:
    """Reduce any pipeline's result to a list of texts, of id lists or of embedding values."""
    if isinstance(result, list):
        return [reply for one in result for reply in getattr(one, "m_generation_ids", [one])]
    return next((list(getattr(result, name)) for name in ("tokens", "texts") if hasattr(result, name)), [result])


def scores(result: Any) -> list[float] | None:
    """Return the finite score of each sequence, where the result has them."""
    every = [x for one in result for x in one.m_scores] if isinstance(result, list) else getattr(result, "scores", ())
    return [float(score) for score in every if np.isfinite(score)] or None


def numbers(result: Any) -> np.ndarray | None:
    """Return a result that is neither text nor tokens, such as embeddings, scores or pictures, as an array."""
    if isinstance(result, list) and result and isinstance(result[0], int | float | list | tuple):
        return np.array(result, np.float32)
    return np.array(result.data) if isinstance(result, ov.Tensor) else None


def is_streamer(arg: Any) -> bool:
    return callable(arg) or isinstance(arg, genai.StreamerBase)
