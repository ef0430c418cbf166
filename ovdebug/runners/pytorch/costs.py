"""What rounding each weight costs a language model, from one backward pass for all weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.runners.pytorch.language import Transformers

# Generation is bound by reading the weights, which a batch shares. A backward pass keeps every activation.
_GENERATED_TOGETHER = 16
_TOKENS_PER_BACKWARD_PASS = 512


@dataclass(frozen=True, slots=True)
class CostedReply:
    """The reference's greedy answer to a prompt. Its logits, [tokens, vocabulary], wait in a file."""

    prompt_ids: list[int]
    tokens: list[int]
    file: Path

    @property
    def fed(self) -> list[int]:
        """The ids that give those logits."""
        return [*self.prompt_ids, *self.tokens[:-1]]

    def logits(self) -> np.ndarray:
        return np.load(self.file)


def record_replies(reference: Transformers, prompts: Sequence[str], length: int, folder: Path) -> list[CostedReply]:
    """Answer each prompt with at most `length` tokens."""
    import torch
    from transformers import GenerationConfig

    encoded = [reference.encode(prompt) for prompt in prompts]
    limit = getattr(reference.model.config.get_text_config(), "max_position_embeddings", None)
    for prompt, ids in zip(prompts, encoded, strict=True):
        if limit and len(ids) + length > limit:
            raise OvdebugError(
                f"The prompt that begins {prompt[:40]!r} has {len(ids)} tokens, and its reply needs {length} more, "
                f"but {reference.name} has {limit} positions. Shorten it."
            )
    stops = reference.generation["stop_token_ids"]
    # The model's own settings would fill in whatever is not given, such as sampling or a penalty.
    reference.model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=0)
    replies: list[CostedReply] = []
    for start in range(0, len(encoded), _GENERATED_TOGETHER):
        batch = encoded[start : start + _GENERATED_TOGETHER]
        width = max(map(len, batch))
        result = reference.model.generate(
            torch.tensor([[0] * (width - len(ids)) + ids for ids in batch]),
            attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch]),
            max_new_tokens=length,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for row, ids in enumerate(batch):
            tokens = result.sequences[row, width:].tolist()
            count = next((i + 1 for i, token in enumerate(tokens) if token in stops), len(tokens))
            replies.append(CostedReply(ids, tokens[:count], folder / f"reply-{len(replies)}.npy"))
            np.save(replies[-1].file, np.stack([step[row].numpy() for step in result.logits[:count]]))
    return replies


def linear_shapes(reference: Transformers) -> dict[str, tuple[int, ...]]:
    """Return the modules that multiply by a matrix, with its shape as [outputs, inputs]."""
    import torch
    from transformers.pytorch_utils import Conv1D

    modules = reference.model.named_modules()
    return {name: tuple(_matrix(one).shape) for name, one in modules if isinstance(one, torch.nn.Linear | Conv1D)}


def kl_shares(
    reference: Transformers, rounded: Mapping[str, Callable[[], np.ndarray]], replies: Sequence[CostedReply]
) -> dict[str, float]:
    """Split the mean KL of rounding all these weights among them. The reference's weights are used up.

    A gate moves each weight from its true value, at 0, to its rounded one, at 1. KL is close to quadratic in the
    gates, so its slopes at 1/2 add up to its value at 1: each slope is that weight's share. `rounded` gives
    [outputs, inputs] on demand, so that no second copy of the model is held.
    """
    import torch

    model, slopes = reference.model.requires_grad_(False), dict.fromkeys(rounded, 0.0)

    def add_slope(name: str, inputs: Any, gradient: Any) -> None:
        half = torch.from_numpy(rounded[name]()) - _matrix(model.get_submodule(name))
        slopes[name] += 2 * float((gradient * (inputs @ half.T)).sum())

    def await_gradient(name: str, _: Any, inputs: Any, output: Any) -> Any:
        output.requires_grad_().register_hook(partial(add_slope, name, inputs[0].detach()))
        # The model may go on in place, which a leaf of the graph does not allow.
        return output.clone() if output.is_leaf else output

    for name, values in rounded.items():
        module = model.get_submodule(name)
        _matrix(module).lerp_(torch.from_numpy(values()), 0.5)
        module.register_forward_hook(partial(await_gradient, name))
    for batch in _batches(replies):
        width = max(len(reply.fed) for reply in batch)
        # Padding on the right needs no mask: no token attends to what follows it.
        ids = torch.tensor([reply.fed + [0] * (width - len(reply.fed)) for reply in batch])
        first = min(len(reply.prompt_ids) for reply in batch) - 1
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=width - first).logits[:, first - width :]
        rows = [logits[i, len(r.prompt_ids) - 1 - first : len(r.fed) - first] for i, r in enumerate(batch)]
        expected = torch.from_numpy(np.concatenate([reply.logits() for reply in batch])).softmax(-1)
        # Cross-entropy differs from KL by a constant.
        torch.nn.functional.cross_entropy(torch.cat(rows), expected, reduction="sum").backward()
    tokens = sum(len(reply.tokens) for reply in replies)
    return {name: slope / tokens for name, slope in slopes.items()}


def _matrix(module: Any) -> Any:
    return module.weight.T if type(module).__name__ == "Conv1D" else module.weight


def _batches(replies: Sequence[CostedReply]) -> Iterator[list[CostedReply]]:
    batch: list[CostedReply] = []
    for reply in sorted(replies, key=lambda reply: len(reply.fed)):
        if batch and (len(batch) + 1) * len(reply.fed) > _TOKENS_PER_BACKWARD_PASS:
            yield batch
            batch = []
        batch.append(reply)
    yield batch
