"""Running an original in f32 while its matrices stay in the checkpoint, and are read a few rows at a time.

An original model of over 1 GiB in f32 is never loaded. Each matrix is mapped from its safetensors file when it is
needed, and widened to f32 a few rows at a time. The model's code is transformers' own, so the results are the same. The
original model runs in a process of its own. Unless both sides together need at most 4 GB, the model's process ends
before it. `run --check`, the debugger and `run_transformers` stream it too.

Each pass reads all weights, so the model's reply serves as a guess: one pass after the prompt's confirms every token
that it has right. From the first wrong one on, the original model takes a pass for each token, so that the reply shown
is its own. That ends after 32 tokens, or `-n` if that is less. The model's whole reply takes one more pass.

After a prompt of over 128 tokens, the reference of so large a model reads only your reply. Its own is then shown up to
the first token that differs.

Limits:

- Memory grows with the square of the prompt, since eager attention holds three sets of scores: 6.4 GB for 32 heads and
  4,096 tokens.
- A hybrid, or a sequence past the original length of a scaled rotary table, takes a pass for each token. One pass would
  compute something else.
- A quantised checkpoint is unpacked by code of its own, and so is loaded whole. The estimate does not know that.
- The original models of other pipelines, of plain IRs and of `recipe` are loaded whole.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map_only

from ovdebug.errors import ignoring
from ovdebug.models.checkpoint import SavedTensor, saved_tensors
from ovdebug.runners.pytorch.language import trust

# Values of a matrix that are widened to f32 at once. They fit a processor's last cache.
_TILE = 1 << 21
_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_ATEN = torch.ops.aten

# Returns the rows at a slice or at a tensor of indices, in any float type.
Rows = Callable[[Any], Any]


class Streamed(torch.Tensor):
    """An f32 tensor that holds no values. A Linear or an embedding reads the rows it needs, any other op all."""

    read: Rows

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], read: Rows) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device="cpu")
        tensor.read = read
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear and isinstance(args[1], cls):
            return _linear(*args, **kwargs)
        if function is torch.nn.functional.embedding and isinstance(args[1], cls) and not kwargs.get("max_norm"):
            return args[1].read(args[0]).float()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (_ATEN.detach.default, _ATEN.alias.default):
            return cls(args[0].shape, args[0].read)
        if function is _ATEN.select.int and args[1] == 0:
            return args[0].read(torch.tensor([args[2]]))[0].float()
        if (joined := _joined(function, *args)) is not None:
            return joined
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("it changes a weight in place, which is only read from the checkpoint")
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(slice(None)).float(), (args, kwargs or {}))
        return function(*args, **kwargs)


def load_streamed(name: str, **options: Any) -> Any:
    """Return a causal language model. transformers names and ties the weights as it does those that it loads."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    # It reads only the experts that are chosen. The others would take a whole stack of them in f32.
    config._experts_implementation = "eager"
    weights = {key: _tensor(saved) for key, saved in saved_tensors(name).items()}
    model = kind.from_pretrained(None, config=config, state_dict=weights, **options)
    with suppress(OSError):  # Without that file, the settings are those of config.json.
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model


def can_stream(name: str) -> bool:
    """A quantised checkpoint is unpacked by code of its own, and a model may bring its own."""
    config = transformers.AutoConfig.from_pretrained(name, **trust())
    return getattr(config, "quantization_config", None) is None and type(config).__module__.startswith("transformers.")


def _tensor(saved: SavedTensor) -> Any:
    def read(rows: Any) -> Any:
        with ignoring():  # torch has no read-only tensors.
            values = torch.from_numpy(saved.mapped())
        return values.view(_TYPES[saved.element.name]).reshape(saved.shape)[rows]

    if saved.element.name not in _TYPES or not all(saved.shape):
        return torch.from_numpy(saved.view().array().copy())
    return Streamed(saved.shape, read) if len(saved.shape) > 1 else read(...).to(torch.float32, copy=True)


def _linear(values: Any, weight: Streamed, bias: Any = None) -> Any:
    count, step = weight.shape[0], max(_TILE // weight.shape[1], 1)
    result = torch.empty(*values.shape[:-1], count)
    for rows in (slice(start, start + step) for start in range(0, count, step)):
        result[..., rows] = values @ weight.read(rows).float().T
    return result if bias is None else result.add_(bias)


def _joined(function: Any, parts: Any = (), axis: Any = 0, *_: Any) -> Streamed | None:
    """transformers stacks the experts of a mixture as it loads them. That waits until they are used."""
    if function not in (_ATEN.stack.default, _ATEN.cat.default) or not all(isinstance(x, Streamed) for x in parts):
        return None
    shape = function([torch.empty(part.shape, device="meta") for part in parts], axis).shape

    def stacked(rows: Any) -> Any:
        return torch.stack([parts[index].read(slice(None)).float() for index in torch.arange(len(parts))[rows]])

    def side_by_side(rows: Any) -> Any:
        return torch.cat([part.read(rows).float() for part in parts], axis)

    if function is _ATEN.stack.default:
        return Streamed(shape, stacked) if axis == 0 else None
    return Streamed(shape, side_by_side) if axis % len(shape) else None
