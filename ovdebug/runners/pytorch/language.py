"""A transformers language model in f32, generating greedily or with forced tokens."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError, require_hf
from ovdebug.files import StrPath
from ovdebug.models.hub import is_hub_id
from ovdebug.runners.pytorch.modules import ModuleTaps
from ovdebug.tensors.convert import to_numpy
from ovdebug.text import nearest
from ovdebug.tokens.logits import best_token
from ovdebug.tokens.vocabulary import Vocabulary, token_ids
from ovdebug.traces.event import Hook, Rows, Run, Tokens, as_hooks, finish
from ovdebug.traces.patterns import EVERY_LAYER, Patterns, as_patterns, kv_name, matches

_SETTINGS = (
    "do_sample",
    "temperature",
    "top_p",
    "top_k",
    "num_beams",
    "repetition_penalty",
    "min_new_tokens",
    "max_new_tokens",
    "max_length",
)


def is_source(name: StrPath) -> bool:
    """Whether a name is a Hugging Face id, or a folder that transformers saved."""
    folder = Path(name)
    return is_hub_id(name) or ((folder / "config.json").is_file() and not any(folder.glob("*.xml")))


class Transformers:
    """A causal language model of transformers, from a Hugging Face id or a folder."""

    def __init__(self, name: StrPath) -> None:
        require_hf(f"Running {name} with transformers", "torch", "transformers")
        import torch
        import transformers

        self.name = str(name)
        if not is_source(name):
            raise OvdebugError(f"{name} is neither a Hugging Face id nor a folder that transformers saved.")
        transformers.utils.logging.disable_progress_bar()
        try:
            # Left alone, transformers keeps the checkpoint's bf16, which is no reference. safetensors is no pickle.
            loaded = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=torch.float32, use_safetensors=True
            )
            self.model, self.tokenizer = loaded.eval(), transformers.AutoTokenizer.from_pretrained(self.name)
        except Exception as error:  # transformers, the hub and safetensors each raise their own.
            cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
            raise OvdebugError(f"transformers cannot load {name}: {cause}. Check the name and the files.") from error
        config = self.model.generation_config
        stops = config.eos_token_id if config.eos_token_id is not None else self.tokenizer.eos_token_id
        stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
        settings = {key: getattr(config, key) for key in _SETTINGS if getattr(config, key, None) is not None}
        self.generation: dict[str, Any] = settings | {"stop_token_ids": sorted(stops)}

    def encode(self, prompt: str, chat_template: bool = True) -> list[int]:
        """Return a prompt's ids, as a user's turn where the model has a chat template."""
        if not (chat_template and self.tokenizer.chat_template):
            return self.tokenizer.encode(prompt)
        turn = [{"role": "user", "content": prompt}]
        return list(self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)

    def vocabulary(self) -> Vocabulary:
        """Return each token as it decodes alone, which is near enough to show it."""
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return Vocabulary(dict(enumerate(text.encode() for text in texts)))

    def matrix(self, name: str) -> np.ndarray:
        """Return a module's weight as [outputs, inputs]."""
        modules = {path: module for path, module in self.model.named_modules() if hasattr(module, "weight")}
        if name not in modules:
            raise OvdebugError(f"{self.name} has no weight in {name!r}. Closest: {nearest(name, modules)}.")
        values = to_numpy(modules[name].weight)
        return values.T if type(modules[name]).__name__ == "Conv1D" else values

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int,
        *,
        force: Sequence[int] | None = None,
        taps: Patterns = (),
        hooks: Iterable[Hook] = (),
        chat_template: bool = True,
    ) -> Run:
        """Emit the events that a stepper would, until a stop token or the end of `force`."""
        import torch

        is_text = isinstance(prompt, str)
        ids = self.encode(prompt, chat_template) if is_text else token_ids(prompt)
        if not ids or (is_text and not prompt.strip()):
            raise OvdebugError("The prompt is empty. Give some text or ids.")
        sequence = Tokens(ids)
        self._check_ids([*ids, *(force or ())], len(ids))
        run = Run("transformers", 0, self.name, "CPU", prompt=prompt if is_text else None, sequences=[sequence])
        run.properties, run.generation = {"dtype": "f32"}, self.generation
        layers, cache, start = ModuleTaps(self.model, taps, hooks, run), None, 0
        all_logits = matches("lm_head", as_patterns(taps))
        with torch.no_grad(), layers.attached():
            for step in range(max_new_tokens if force is None else len(force)):
                fed = sequence.tokens[-1:] or ids
                if force is None and start + len(fed) > self._positions:
                    break
                layers.next_step(step, Rows(0, tuple(range(start, start + len(fed))), tuple(fed)))
                inputs = {"input_ids": torch.tensor([fed]), "position_ids": torch.arange(start, start + len(fed))[None]}
                inputs = {name: layers.send("input", name, value) for name, value in inputs.items()}
                result = self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=int(not all_logits))
                cache, start = result.past_key_values, start + len(fed)
                _send_cache(layers, cache, len(fed), as_patterns(taps))
                last = Rows(0, (start - 1,), (fed[-1],))
                logits = layers.send("output", "logits", result.logits[:, -1:], ends_step=True, rows=last)
                sequence.tokens.append(best_token(logits[0, 0].numpy()) if force is None else force[step])
                if force is None and sequence.tokens[-1] in self.generation["stop_token_ids"]:
                    break
        run.text = self.decode(sequence.tokens)
        return run

    @property
    def _positions(self) -> float:
        """How far the model can count. Rotary positions have no table to run out of."""
        config = self.model.config.get_text_config()
        rotary = hasattr(config, "rope_parameters")
        return float("inf") if rotary else getattr(config, "max_position_embeddings", float("inf"))

    def _check_ids(self, ids: Sequence[int], prompt_length: int) -> None:
        size = self.model.get_input_embeddings().num_embeddings
        if outside := [token for token in ids if not 0 <= token < size]:
            raise OvdebugError(f"The id {outside[0]} is outside the vocabulary of {self.name}, 0 to {size - 1}.")
        if max(prompt_length, len(ids) - 1) > self._positions:
            raise OvdebugError(f"{self.name} has {self._positions} positions, too few for {len(ids)} tokens.")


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
    reference = Transformers(model)
    run = reference.generate(
        prompt, max_new_tokens, force=forced, taps=taps, hooks=all_hooks, chat_template=chat_template
    )
    finish(all_hooks)
    return run


def _send_cache(layers: ModuleTaps, cache: Any, count: int, patterns: Sequence[str]) -> None:
    for index, layer in enumerate(getattr(cache, "layers", ())):
        for part in ("key", "value"):
            values = getattr(layer, f"{part}s", None)
            # A sliding window has already dropped the start of a long prompt.
            if values is not None and values.shape[2] >= count and matches(kv_name(index, part), patterns):
                values[:, :, -count:] = layers.send("state", kv_name(index, part), values[:, :, -count:])
