"""Getting the ids out of a pipeline. Given text, `generate` returns only text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from ovdebug.releases import genai
from ovdebug.runners.pipelines.calls import LiveCall, outcome
from ovdebug.runners.prompts import encode_prompt, render_prompt
from ovdebug.tensors.convert import to_tensor
from ovdebug.tokens.chat import Prompt


class TokenCollector(genai.StreamerBase):
    """A streamer that keeps the ids, and hands them on to another. `counted` is told how many have come."""

    def __init__(self, forward: Any = None, counted: Callable[[int], object] = lambda _: None) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self.cancelled = False
        self._forward, self._counted = forward, counted

    def write(self, token: int | list[int]) -> Any:
        self.tokens += token if isinstance(token, list) else [token]
        self._counted(len(self.tokens))
        status = genai.StreamingStatus.RUNNING if self._forward is None else self._forward.write(token)
        self.cancelled |= status == genai.StreamingStatus.CANCEL
        return status

    def end(self) -> None:
        if self._forward is not None:
            self._forward.end()


@dataclass(frozen=True)
class Replies:
    """What GenAI returned, and of each prompt the best sequence. `tokens` is None where only text came back."""

    result: Any
    texts: list[str]
    tokens: list[list[int]] | None
    scores: list[float] = field(default_factory=list)
    cancelled: bool = False
    # Of each prompt's further sequences: the tokens, the text and the score.
    others: list[list[tuple[list[int] | None, str, float | None]]] = field(default_factory=list)


def can_stream(call: LiveCall, settings: dict[str, Any], count: int) -> bool:
    return call.streamer is not None or count == settings["num_beams"] == settings["num_return_sequences"] == 1


def generate(
    pipeline: Any,
    method: Callable[..., Any],
    call: LiveCall,
    count: int,
    counted: Callable[[int], object] = lambda _: None,
) -> Replies:
    """Make a call of `count` prompts, with a streamer that listens in where GenAI allows one."""
    tokenizer, collector = pipeline.get_tokenizer(), None
    if can_stream(call, call.settings(pipeline), count):
        streamer = call.streamer
        collector = TokenCollector(genai.TextStreamer(tokenizer, streamer) if callable(streamer) else streamer, counted)
        call = call.with_streamer(collector)
    result = method(*call.args, **call.kwargs)
    rows: list[list[tuple[Any, float | None]]]
    if isinstance(result, list):
        rows = [[*zip_longest(one.m_generation_ids, one.m_scores)] or [([], 0.0)] for one in result]
    else:
        every = [*zip_longest(outcome(result), getattr(result, "scores", ()))]
        stride = max(len(every) // count, 1)
        rows = [every[start : start + stride] for start in range(0, len(every), stride)]
    best, scores = [row[0][0] for row in rows], [row[0][1] for row in rows if row[0][1] is not None]
    cancelled = collector is not None and collector.cancelled
    others = [[spelt(tokenizer, *one) for one in row[1:]] for row in rows]
    if not any(isinstance(one, str) for one in best):
        return Replies(result, [spelt(tokenizer, one)[1] for one in best], best, scores, cancelled, others)
    return Replies(result, best, None if collector is None else [collector.tokens], scores, cancelled, others)


def spelt(
    tokenizer: Any, got: str | list[int], score: float | None = None
) -> tuple[list[int] | None, str, float | None]:
    """Return a sequence's tokens, text and finite score, as far as GenAI gave them."""
    score = score if score is not None and math.isfinite(score) else None
    return (None, got, score) if isinstance(got, str) else (got, tokenizer.decode(got) if got else "", score)


def with_ids(pipeline: Any, call: LiveCall, prompts: Sequence[Prompt]) -> LiveCall:
    """Return the call with its prompts encoded and padded as GenAI does it. Such a call returns ids."""
    tokenizer, templated = pipeline.get_tokenizer(), call.settings(pipeline)["apply_chat_template"]
    if isinstance(pipeline, genai.ContinuousBatchingPipeline):
        configs = call.configs * (len(prompts) if len(call.configs) == 1 else 1)
        pairs = zip(prompts, configs, strict=True)
        inputs = [to_tensor([encode_prompt(tokenizer, one, own.apply_chat_template)], "i64") for one, own in pairs]
        return LiveCall(call.method, (inputs, configs), {})
    rendered = [render_prompt(tokenizer, prompt, templated) for prompt in prompts]
    texts = [prompt if text is None else text for prompt, text in zip(prompts, rendered, strict=True)]
    return call.with_inputs(tokenizer.encode(texts, add_special_tokens=rendered[0] is None))
