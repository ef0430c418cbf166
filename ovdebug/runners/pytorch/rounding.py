"""Giving the original model the weights of its export, as those were rounded.

A weight that finds no place in it is left out. The two then disagree, which is the safe side.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import permutations
from typing import Any

import numpy as np
import torch

from ovdebug.checks.weights import Rounded
from ovdebug.graph.ir import Graph
from ovdebug.graph.originals import is_turned
from ovdebug.graph.weights import Weight, find_vectors, find_weights
from ovdebug.runners.pytorch.streaming import Streamed


def take_weights(model: Any, graph: Graph, names: Sequence[str]) -> None:
    weights, modules = find_weights(graph) | find_vectors(graph), dict(model.named_modules())
    stacks = defaultdict[str, list[Weight]](list)
    for weight in (weights[name] for name in names):
        path, _, part = weight.name.rpartition(".") if weight.is_vector else (weight.name, "", "weight")
        own = getattr(modules.get(path), part, None)
        if weight.is_stack:
            stacks[path.partition(":")[0]].append(weight)
        elif isinstance(own, torch.Tensor) and own.numel() == weight.size:
            _put(modules[path], part, _tensor(weight, tuple(own.shape)))
    for path in stacks.keys() & modules.keys():
        for part, own in [*modules[path].named_parameters(recurse=False)]:
            if own.ndim == 3 and (tensor := _experts(stacks[path], own)) is not None:
                _put(modules[path], part, tensor)


def _put(module: Any, name: str, tensor: Any) -> None:
    delattr(module, name)
    setattr(module, name, tensor)


def _tensor(weight: Weight, shape: tuple[int, ...]) -> Any:
    if weight.is_vector:
        return torch.from_numpy(weight.dequantise().reshape(shape))
    if is_turned(weight):
        return Streamed(shape, lambda rows: torch.from_numpy(weight.dequantise().T.reshape(shape))[rows])
    return Streamed(shape, partial(_rows, weight, shape))


def _experts(stacks: Sequence[Weight], own: Any) -> Any:
    """Export splits the gate from the up projection, and turns matrices. The first expert's values tell how."""

    def read(parts: Sequence[Weight], is_transposed: bool, rows: Any) -> Any:
        joined = torch.cat([_rows(one, one.type.shape, rows) for one in parts], -2)
        return joined.mT if is_transposed else joined

    groups = [x for count in (1, 2) for x in permutations(stacks, count) if x[0].type.shape == x[-1].type.shape]
    ways, first = [partial(read, parts, turned) for parts in groups for turned in (False, True)], own[0]
    errors = {way: (x - first).norm() for way in ways if (x := way(slice(0, 1))[0]).shape == first.shape}
    return Streamed(tuple(own.shape), min(errors, key=errors.__getitem__)) if errors else None


def _rows(weight: Weight, shape: tuple[int, ...], rows: Any) -> Any:
    stored = _stored(weight)
    if isinstance(rows, slice):
        return torch.from_numpy(stored.values(rows).reshape(-1, *shape[1:]))
    values = np.concatenate([stored.values(slice(row, row + 1)) for row in rows.reshape(-1).tolist()])
    return torch.from_numpy(values.reshape(*rows.shape, *shape[1:]))


@lru_cache(maxsize=3)
def _stored(weight: Weight) -> Rounded:
    """A matrix is read in many parts, and an expert has three. Their scales are decoded once."""
    return weight.rounded()
