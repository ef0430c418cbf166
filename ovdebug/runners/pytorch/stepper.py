"""Stepping a transformers model, with the events and the methods of `Stepper`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.runners.following import follow
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.pytorch.modules import ModuleTaps
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.logits import best_token
from ovdebug.tokens.vocabulary import token_ids
from ovdebug.traces.event import Hook, Rows, Run, Tokens, as_hooks, finish
from ovdebug.traces.patterns import EVERY_LAYER, KV_PREFIX, Patterns, as_patterns, kv_name, matches


class Taken(NamedTuple):
    token_id: int
    logits: np.ndarray


class SourceStepper:
    """Keeps its KV cache between steps. After a rewind or a failed step it reads the earlier tokens again."""

    def __init__(self, source: Transformers, taps: Patterns = (), hooks: Hook | Iterable[Hook] = ()) -> None:
        self.source, self._patterns, self._hooks = source, as_patterns(taps), as_hooks(hooks)
        self.run = Run(
            "transformers", -1, source.name, "CPU", properties={"dtype": "f32"}, generation=source.generation
        )
        self._layers = ModuleTaps(source.model, taps, self._hooks, self.run)
        self._sequence = Tokens([])
        self._cache: Any = None

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._sequence.prompt_ids)

    @property
    def tokens(self) -> list[int]:
        return list(self._sequence.tokens)

    def start(self, prompt: Any, *, chat_template: bool = True) -> Self:
        ids = self.source.encode(prompt, chat_template) if isinstance(prompt, str | Chat) else token_ids(prompt)
        if not ids or (isinstance(prompt, str) and not prompt.strip()):
            raise OvdebugError("The prompt is empty. Give some text or ids.")
        self._check(ids, len(ids))
        self._begin(Tokens(ids), prompt if isinstance(prompt, str) else None)
        return self

    def rewind(self, n: int = 1) -> None:
        if n:
            self._begin(Tokens(self.prompt_ids, self.tokens[:-n]), self.run.prompt)

    def step(self, force: int | None = None) -> Taken:
        import torch

        model, layers, tokens = self.source.model, self._layers, self._sequence.tokens
        fed = tokens[-1:] or self.prompt_ids
        earlier = [*self.prompt_ids, *tokens[:-1]] if tokens else []
        positions = range(len(earlier), len(earlier) + len(fed))
        self._check([] if force is None else [force], positions.stop)
        # A pass extends the cache in place, so one that is interrupted must not leave it behind.
        cache, self._cache = self._cache, None
        layers.next_step(len(tokens), Rows(0, tuple(positions), tuple(fed)))
        with torch.no_grad():
            if cache is None:
                cache = _first_cache(model, self._patterns)
                if earlier:
                    again = model(torch.tensor([earlier]), past_key_values=cache, use_cache=True, logits_to_keep=1)
                    cache = again.past_key_values
            inputs = {"input_ids": torch.tensor([fed]), "position_ids": torch.tensor([positions])}
            inputs = {name: layers.send("input", name, value) for name, value in inputs.items()}
            with layers.attached():
                kept = int(not matches("lm_head", self._patterns))
                result = model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=kept)
            _send_cache(layers, result.past_key_values, len(fed), self._patterns)
            last = Rows(0, (positions[-1],), (fed[-1],))
            logits = layers.send("output", "logits", result.logits[:, -1:], ends_step=True, rows=last)[0, 0].numpy()
        tokens.append(best_token(logits) if force is None else force)
        self._cache = result.past_key_values
        return Taken(tokens[-1], logits)

    def generate(self, max_new_tokens: int) -> Iterator[Taken]:
        """Step until a stop token, the model's last position, or for this many steps."""
        for _ in range(max_new_tokens):
            if len(self.prompt_ids) + len(self.tokens) > self.source.positions:
                return
            yield (taken := self.step())
            if taken.token_id in self.run.generation["stop_token_ids"]:
                return

    def close(self) -> None:
        self.run.text = self.source.decode(self.tokens)
        finish(self._hooks)

    def _begin(self, sequence: Tokens, prompt: str | list[str] | None) -> None:
        self._sequence, self._cache = sequence, None
        self.run = replace(self.run, number=self.run.number + 1, prompt=prompt, text=None, sequences=[sequence])
        self._layers.run = self.run

    def _check(self, ids: Sequence[int], length: int) -> None:
        name, size = self.source.name, self.source.model.get_input_embeddings().num_embeddings
        if outside := [token for token in ids if not 0 <= token < size]:
            raise OvdebugError(f"The id {outside[0]} is outside the vocabulary of {name}, 0 to {size - 1}.")
        if length > self.source.positions:
            raise OvdebugError(f"{name} has {self.source.positions} positions, too few for {length} tokens.")


def run_transformers(
    model: StrPath,
    prompt: Any,
    max_new_tokens: int = 32,
    *,
    force: Any = None,
    taps: Patterns = EVERY_LAYER,
    hooks: Hook | Iterable[Hook] = (),
    chat_template: bool = True,
) -> Run:
    """Run a Hugging Face id or folder in f32, freely or with the tokens `force`, and give the hooks its events."""
    all_hooks, forced = as_hooks(hooks), None if force is None else token_ids(force)
    stepper = SourceStepper(Transformers(model), taps, all_hooks).start(prompt, chat_template=chat_template)
    for _ in stepper.generate(max_new_tokens) if forced is None else follow(stepper, stepper.prompt_ids, forced):
        pass
    stepper.close()
    return stepper.run


def _first_cache(model: Any, patterns: Sequence[str]) -> Any:
    """A sliding window drops the start of a long prompt, which a tap must see. Its mask alone hides that as well."""
    from transformers import DynamicCache, DynamicLayer

    if not any(pattern.startswith(KV_PREFIX) for pattern in patterns):
        return None
    cache = DynamicCache(config=model.config)
    if not any(cache.is_sliding):
        return None
    cache.layers = [
        DynamicLayer() if slides else layer for layer, slides in zip(cache.layers, cache.is_sliding, strict=True)
    ]
    return cache


def _send_cache(layers: ModuleTaps, cache: Any, count: int, patterns: Sequence[str]) -> None:
    for index, layer in enumerate(getattr(cache, "layers", ())):
        for part in ("key", "value"):
            values = getattr(layer, f"{part}s", None)
            if values is not None and matches(kv_name(index, part), patterns):
                values[:, :, -count:] = layers.send("state", kv_name(index, part), values[:, :, -count:])
