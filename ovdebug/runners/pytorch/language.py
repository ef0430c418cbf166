"""A transformers language model in f32, with its tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError, require_hf
from ovdebug.files import StrPath
from ovdebug.models.checkpoint import size_in_f32
from ovdebug.models.hub import OWN_CODE, TRUST_IT
from ovdebug.models.references import is_original
from ovdebug.releases.processes import here
from ovdebug.tensors.convert import to_numpy
from ovdebug.text import nearest
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.clock import moment_of
from ovdebug.tokens.vocabulary import Vocabulary

# Bytes of weights in f32.
STREAMED_ABOVE = 1 << 30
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


@contextmanager
def loading(name: StrPath) -> Iterator[dict[str, Any]]:
    """Yield the arguments for `from_pretrained`, and turn what it raises into our error."""
    require_hf(f"Running {name} with transformers", "torch", "transformers")
    import torch
    import transformers

    if not is_original(name):
        raise OvdebugError(f"{name} is neither a Hugging Face id nor a folder that transformers saved.")
    transformers.utils.logging.disable_progress_bar()
    try:
        # Left alone, transformers keeps the checkpoint's bf16, which is no reference. safetensors is no pickle.
        yield {"dtype": torch.float32, "use_safetensors": True, **trust()}
    except OvdebugError:
        raise
    except Exception as error:  # transformers, the hub and safetensors each raise their own.
        needs_trust = "trust_remote_code" in str(error) and not here.trusts
        why = f"{OWN_CODE}. {TRUST_IT}" if needs_trust else f"{first_line(error)}. Check the name and the files."
        raise OvdebugError(f"transformers cannot load {name}: {why}") from error


def trust() -> dict[str, Any]:
    """Left unsaid, transformers would ask on the terminal."""
    return {"trust_remote_code": here.trusts}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def load_tokenizer(name: str) -> Any:
    with loading(name):
        import transformers

        return transformers.AutoTokenizer.from_pretrained(name, **trust())


def encode_with(tokenizer: Any, prompt: str | Chat, chat_template: bool) -> list[int]:
    """Return a prompt's ids. A text is a user's turn where the model has a chat template."""
    if isinstance(prompt, str) and not (chat_template and tokenizer.chat_template):
        return tokenizer.encode(prompt)
    chat = prompt if isinstance(prompt, Chat) else Chat([{"role": "user", "content": prompt}])
    # The context is the template's variables. Those that are arguments of transformers' own are not handed on.
    own = tokenizer.apply_chat_template.__code__
    context = {key: value for key, value in chat.extra_context.items() if key not in own.co_varnames[: own.co_argcount]}
    context |= {"strftime_now": moment_of(chat.clock).strftime} if chat.clock else {}
    try:
        options = {"tools": chat.tools or None, "add_generation_prompt": True, "return_dict": False}
        return list(tokenizer.apply_chat_template(chat.messages, **options, **context))
    except Exception as error:  # A template raises what it likes.
        raise OvdebugError(
            f"The chat template of {tokenizer.name_or_path} failed: {first_line(error)}. Check the messages."
        ) from error


class Transformers:
    """A causal language model of transformers, from a Hugging Face id or a folder.

    If it is `streamed`, its matrices stay in the checkpoint. It can then only be run.
    """

    def __init__(self, name: StrPath, streamed: bool = False) -> None:
        self.name = str(name)
        with loading(name) as options:
            import transformers

            from ovdebug.runners.pytorch.streaming import can_stream, load_streamed

            # Eager attention is the one that a model's authors wrote. The others drop what they cannot do.
            options["attn_implementation"] = "eager"
            streamed = streamed and can_stream(self.name)
            load = load_streamed if streamed else transformers.AutoModelForCausalLM.from_pretrained
            self.model = load(self.name, **options).eval()
        self.tokenizer = load_tokenizer(self.name)
        config = self.model.generation_config
        stops = config.eos_token_id if config.eos_token_id is not None else self.tokenizer.eos_token_id
        stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
        settings = {key: getattr(config, key) for key in _SETTINGS if getattr(config, key, None) is not None}
        self.generation: dict[str, Any] = settings | {"stop_token_ids": sorted(stops)}

    @classmethod
    def to_run(cls, name: StrPath) -> "Transformers":
        """Load a small model, which is quicker to step, and stream a large one."""
        with loading(name):
            size = size_in_f32(str(name))
        return cls(name, streamed=size > STREAMED_ABOVE)

    def encode(self, prompt: str | Chat, chat_template: bool = True) -> list[int]:
        return encode_with(self.tokenizer, prompt, chat_template)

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
        values = to_numpy(modules[name].weight.clone())
        return values.T if type(modules[name]).__name__ == "Conv1D" else values

    @property
    def positions(self) -> float:
        """How far the model can count. Rotary positions have no table to run out of."""
        config = self.model.config.get_text_config()
        rotary = hasattr(config, "rope_parameters") or hasattr(config, "rope_theta")
        return float("inf") if rotary else getattr(config, "max_position_embeddings", float("inf"))
