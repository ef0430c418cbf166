"""Stepping a transformers model, with the events and the methods of `Stepper`."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.files import StrPath
from ovdebug.runners.following import follow
from ovdebug.runners.pytorch.caches import fault_of, held, unsliding_cache
from ovdebug.runners.pytorch.guessing import by_token, reads_alike_at_once
from ovdebug.runners.pytorch.language import Transformers, first_line
from ovdebug.runners.pytorch.modules import ModuleTaps, noting_peak
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.logits import best_token
from ovdebug.tokens.vocabulary import token_ids
from ovdebug.traces.event import PEAK, Hook, Rows, Run, Tokens, as_hooks, finish
from ovdebug.traces.patterns import EVERY_LAYER, KV_PARTS, KV_PREFIX, Patterns, as_patterns, kv_name, matches


class Taken(NamedTuple):
    token_id: int
    logits: np.ndarray


class OriginalStepper:
    """Keeps its KV cache between steps. After a rewind or a failed step it reads the earlier tokens again."""

    def __init__(
        self, original: Transformers, taps: Patterns = (), hooks: Hook | Iterable[Hook] = (), head_rows: int = 0
    ) -> None:
        self.original, self._patterns, self._hooks = original, as_patterns(taps), as_hooks(hooks)
        self.run = Run(
            "transformers", -1, original.name, "CPU", properties={"dtype": "f32"}, generation=original.generation
        )
        self._layers = ModuleTaps(original.model, taps, self._hooks, self.run, is_language=True)
        self._taps_states = any(pattern.startswith(KV_PREFIX) for pattern in self._patterns)
        self._caches = (fault := fault_of(original.model)) is None
        if fault:
            note = f"transformers' own cache {fault} in {original.name}, so each step reads all tokens again."
            self.run.notes.append(note)
            warnings.warn(note + " It shows no states." * self._taps_states, OvdebugWarning, stacklevel=2)
        self._sequence = Tokens([])
        self._cache: Any = None
        # For how many of a prompt's last tokens a tapped head runs. Zero is for all.
        self.head_rows = head_rows

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._sequence.prompt_ids)

    @property
    def tokens(self) -> list[int]:
        return list(self._sequence.tokens)

    def start(self, prompt: Any, *, chat_template: bool = True) -> "OriginalStepper":
        ids = self.original.encode(prompt, chat_template) if isinstance(prompt, str | Chat) else token_ids(prompt)
        if not ids or (isinstance(prompt, str) and not prompt.strip()):
            raise OvdebugError("The prompt is empty. Give some text or ids.")
        self._check(ids, len(ids))
        self._begin(Tokens(ids), prompt if isinstance(prompt, str) else None)
        return self

    def rewind(self, n: int = 1) -> None:
        if n:
            self._begin(Tokens(self.prompt_ids, self.tokens[:-n]), self.run.prompt)

    def step(self, force: int | None = None) -> Taken:
        tokens = self._sequence.tokens
        fed = tokens[-1:] or self.prompt_ids
        earlier = [*self.prompt_ids, *tokens[:-1]] if tokens else []
        self._check([] if force is None else [force], len(earlier) + len(fed))
        logits = self._guarded(partial(self._forward, earlier, fed))
        tokens.append(best_token(logits) if force is None else force)
        return Taken(tokens[-1], logits)

    def generate(self, max_new_tokens: int) -> Iterator[Taken]:
        """Step until a stop token, the model's last position, or for this many steps."""
        for _ in range(max_new_tokens):
            if self._has_ended():
                return
            yield self.step()

    def reply(self, guess: Sequence[int], limit: int, forced: bool = False) -> None:
        """Generate up to `limit` tokens, or take those of the guess if it is `forced`. Hooks cannot assign.

        All steps that the guess has right cost one pass, which reads the weights once.
        """
        model, length = self.original.model, len(self.prompt_ids)
        fed = list(guess[: limit - 1])
        # A token's axis is the one whose size is not what it was for the prompt.
        while fed and len(fed) in (length, self.head_rows):
            fed.pop()
        is_usable = len(fed) > 1 and not self._taps_states and reads_alike_at_once(model, length + len(fed))
        self._cache = unsliding_cache(model) if is_usable else None
        while len(tokens := self._sequence.tokens) < limit and (forced or not self._has_ended()):
            if is_usable and tokens == fed[:1]:
                is_usable = False
                self._check(fed, length + len(fed))
                self._guarded(partial(self._verify, fed, guess[1:] if forced else None))
            else:
                self.step(guess[len(tokens)] if forced else None)

    def noting_peak(self) -> AbstractContextManager[None]:
        """Within it, the run records its largest value."""

        def note(name: str, peak: float) -> None:
            self.run.generation = self.run.generation | {PEAK: (name, peak)}

        return noting_peak(self.original.model, note)

    def close(self) -> None:
        self.run.text = self.original.decode(self.tokens)
        finish(self._hooks)

    def _has_ended(self) -> bool:
        tokens = self._sequence.tokens
        has_stopped = bool(tokens) and tokens[-1] in self.run.generation["stop_token_ids"]
        return has_stopped or len(self.prompt_ids) + len(tokens) > self.original.positions

    def _guarded(self, work: Callable[[], Any]) -> Any:
        self._layers.raised = None
        try:
            return work()
        except Exception as error:  # A model's code raises what it likes.
            if error is self._layers.raised:
                raise
            raise OvdebugError(
                f"transformers fails to run {self.original.name}: {type(error).__name__}: {first_line(error)}. "
                "Try the version of transformers that its config.json names, or an fp32 export as the reference."
            ) from error

    def _verify(self, fed: list[int], forced: Sequence[int] | None) -> None:
        """After the first step, read these tokens at once. Keep the steps up to the first that takes another."""
        import torch

        layers, tokens, start = self._layers, self._sequence.tokens, len(self.prompt_ids)
        cache, self._cache = self._cache, None
        layers.next_step(1, Rows())
        inputs = {"input_ids": torch.tensor([fed]), "position_ids": torch.arange(start, start + len(fed))[None]}
        with torch.no_grad(), layers.holding() as seen, layers.attached():
            logits = self._call(0, **inputs, past_key_values=cache).logits
        parts = [(name, by_token(values, len(fed), layers.shapes.get(name))) for name, values in seen]
        for index, token in enumerate(fed):
            # Attention spreads a later token's NaN to those before it.
            if tokens[-1] != token or logits[0, index].isnan().any() or (forced is None and self._has_ended()):
                cache.crop(index - len(fed))
                break
            layers.next_step(index + 1, Rows(0, (start + index,), (token,)))
            for name, values in inputs.items():
                layers.send("input", name, values[:, index : index + 1])
            for name, rows in parts:
                if rows is not None:
                    layers.send("layer", name, rows[index])
            layers.send("output", "logits", logits[:, index : index + 1], ends_step=True)
            tokens.append(best_token(logits[0, index].numpy()) if forced is None else forced[index])
        self._cache = cache

    def _forward(self, earlier: list[int], fed: list[int]) -> np.ndarray:
        import torch

        layers, positions = self._layers, range(len(earlier), len(earlier) + len(fed))
        # A pass extends the cache in place, so one that is interrupted must not leave it behind.
        cache, self._cache = self._cache, None
        layers.next_step(len(self._sequence.tokens), Rows(0, tuple(positions), tuple(fed)))
        with torch.no_grad():
            if cache is None and self._caches:
                cache = unsliding_cache(self.original.model) if self._taps_states else None
                if earlier:
                    cache = self._call(1, input_ids=torch.tensor([earlier]), past_key_values=cache).past_key_values
            inputs = {"input_ids": torch.tensor([fed]), "position_ids": torch.tensor([positions])}
            inputs = {name: layers.send("input", name, value) for name, value in inputs.items()}
            layers.total = None if self._caches or not earlier else positions.stop
            if layers.total:
                before = {"input_ids": earlier, "position_ids": range(len(earlier))}
                inputs = {name: torch.cat([torch.tensor([before[name]]), new], 1) for name, new in inputs.items()}
            with layers.attached():
                head_rows = self.head_rows if matches("lm_head", self._patterns) else 1
                result = self._call(head_rows, **inputs, past_key_values=cache)
            cache = result.past_key_values if self._caches else None
            self._send_states(cache, len(fed))
            last = Rows(0, (positions[-1],), (fed[-1],))
            logits = layers.send("output", "logits", result.logits[:, -1:], ends_step=True, rows=last)
        self._cache = cache
        return logits[0, 0].numpy()

    def _call(self, logits_to_keep: int, **inputs: Any) -> Any:
        """Call the model with those arguments that it takes."""
        inputs |= {"use_cache": self._caches, "logits_to_keep": logits_to_keep}
        taken = inspect.signature(self.original.model.forward).parameters
        return self.original.model(**{name: value for name, value in inputs.items() if name in taken})

    def _send_states(self, cache: Any, count: int) -> None:
        blocks = self.original.model.config.get_text_config().num_hidden_layers if self._taps_states else 0
        for index, part, values in held(cache, blocks):
            if not matches(name := kv_name(index, part), self._patterns):
                continue
            if part in KV_PARTS:
                values[:, :, -count:] = self._layers.send("state", name, values[:, :, -count:])
            else:
                values[...] = self._layers.send("state", name, values, rows=Rows())

    def _begin(self, sequence: Tokens, prompt: str | list[str] | None) -> None:
        self._sequence, self._cache = sequence, None
        self.run = replace(self.run, number=self.run.number + 1, prompt=prompt, text=None, sequences=[sequence])
        self._layers.run = self.run

    def _check(self, ids: Sequence[int], length: int) -> None:
        name, size = self.original.name, self.original.model.get_input_embeddings().num_embeddings
        if outside := [token for token in ids if not 0 <= token < size]:
            raise OvdebugError(f"The id {outside[0]} is outside the vocabulary of {name}, 0 to {size - 1}.")
        if length > self.original.positions:
            raise OvdebugError(f"{name} has {self.original.positions} positions, too few for {length} tokens.")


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
    stepper = OriginalStepper(Transformers.to_run(model), taps, all_hooks).start(prompt, chat_template=chat_template)
    for _ in stepper.generate(max_new_tokens) if forced is None else follow(stepper, stepper.prompt_ids, forced):
        pass
    stepper.close()
    return stepper.run
