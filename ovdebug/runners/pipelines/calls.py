"""What goes into a pipeline's `generate` and what comes out, whichever form the caller used."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import openvino_genai as genai

from ovdebug.runners.prompts import NEUTRAL, non_greedy

_RECORDED = (*NEUTRAL, "temperature", "top_k", "top_p", "max_new_tokens", "ignore_eos", "apply_chat_template")


@dataclass(frozen=True, slots=True)
class Call:
    """The arguments of one call."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> Any:
        names = ("inputs", "prompt", "prompts", "input_ids", "texts", "text")
        return self.args[0] if self.args else next((self.kwargs[name] for name in names if name in self.kwargs), None)

    @property
    def prompt(self) -> str | list[str] | None:
        inputs = self.inputs
        is_text = isinstance(inputs, str) or (isinstance(inputs, list) and all(isinstance(x, str) for x in inputs))
        return inputs if is_text else None

    @property
    def streamer(self) -> Any:
        return self.kwargs.get("streamer") or next(filter(_is_streamer, self.args[1:]), None)

    def with_streamer(self, streamer: Any) -> "Call":
        """Return the same call with another streamer, or with none."""
        args = (*self.args[:1], *(arg for arg in self.args[1:2] if not _is_streamer(arg)))
        args += tuple(arg for arg in self.args[2:] if arg is not None and not _is_streamer(arg))
        kwargs = {key: value for key, value in self.kwargs.items() if key != "streamer"}
        return Call(self.method, args, kwargs | ({} if streamer is None else {"streamer": streamer}))

    def settings(self, pipeline: Any) -> dict[str, Any]:
        """Return the generation settings in force; none for a pipeline that does not generate."""
        given = [*self.args[1:], self.kwargs.get("generation_config")]
        configs = [one for arg in given for one in (arg if isinstance(arg, list) else [arg])]
        config = next((one for one in configs if isinstance(one, genai.GenerationConfig)), None)
        own: Any = pipeline.get_generation_config() if hasattr(pipeline, "get_generation_config") else None
        if config is None and own is None:
            return {}
        settings = {key: self.kwargs.get(key, getattr(config or own, key)) for key in _RECORDED}
        stops = self.kwargs.get("stop_token_ids") or (config or own).stop_token_ids or (own and own.stop_token_ids)
        stops = {*(stops or ()), *([self.kwargs["eos_token_id"]] if "eos_token_id" in self.kwargs else [])}
        strings = self.kwargs.get("stop_strings", (config or own).stop_strings)
        return settings | {"stop_token_ids": sorted(stops), "stop_strings": sorted(strings)}


class TokenCollector(genai.StreamerBase):
    """A streamer that keeps the ids. Given text, `generate` returns only text."""

    def __init__(self, forward: Any = None) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self._forward = forward

    def write(self, token: int | list[int]) -> Any:
        self.tokens += token if isinstance(token, list) else [token]
        return self._forward.write(token) if self._forward else genai.StreamingStatus.RUNNING

    def end(self) -> None:
        if self._forward:
            self._forward.end()


def is_greedy(settings: dict[str, Any]) -> bool:
    return bool(settings) and not non_greedy(SimpleNamespace(**settings))


def outcome(result: Any) -> list[Any]:
    """Reduce any pipeline's result to a list of texts, of id lists or of embedding values."""
    if isinstance(result, list):
        return [reply for one in result for reply in getattr(one, "m_generation_ids", [one])]
    return next((list(getattr(result, name)) for name in ("tokens", "texts") if hasattr(result, name)), [result])


def _is_streamer(arg: Any) -> bool:
    return callable(arg) or isinstance(arg, genai.StreamerBase)
