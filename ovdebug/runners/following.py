"""Making a model take given tokens, whatever it would choose."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ovdebug.tensors.convert import to_tensor
from ovdebug.traces.event import Event


def follow(model: Any, ids: Any, tokens: Sequence[int | None], **arguments: Any) -> Iterator[np.ndarray]:
    """Feed the ids, take each token in turn, and yield the logits of each step that runs. None takes the likeliest.

    `model` is a stepper, or a tapped pipeline whose `generate` gets the `arguments`, and which takes a text too. A
    stepper that has taken the first of these tokens already keeps those steps, but never the last.
    """
    if not hasattr(model, "rewind"):
        yield from _follow_in_pipeline(model, ids, tokens, arguments)
        return
    if model.prompt_ids != list(ids):
        model.start(list(ids))
    kept = [*(ours == theirs for ours, theirs in zip(model.tokens, tokens[:-1], strict=False)), False].index(False)
    model.rewind(len(model.tokens) - kept)
    for token in tokens[kept:]:
        yield model.step(token).logits


def _follow_in_pipeline(
    pipeline: Any, prompt: Sequence[int] | str, tokens: Sequence[int | None], arguments: dict[str, Any]
) -> list[np.ndarray]:
    from openvino_genai import GenerationConfig

    rows = []

    def force(event: Event) -> None:
        if event.name == "logits":
            rows.append(event.array[0, -1])
            if (token := tokens[event.step]) is not None:
                choice = np.zeros(event.array.shape, np.float32)
                choice[..., token] = 1
                event.assign(choice)

    with pipeline.also_calling(force):
        config = GenerationConfig(max_new_tokens=len(tokens), ignore_eos=True, **arguments)
        pipeline.generate(prompt if isinstance(prompt, str) else to_tensor([list(prompt)], "i64"), config)
    return rows
