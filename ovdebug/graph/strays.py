"""Originals for the weights whose names do not say where they are from.

Export stacks experts, splits them, and runs a convolution's weight in the parent module. Such a weight is paired with
the tensor of its block that has its shape and, but for a fault, its values.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from statistics import median

import numpy as np

from ovdebug.graph.weights import Weight
from ovdebug.models.checkpoint import Checkpoint

# At this cosine, half of a weight is its original. Four bits leave 0.98, and unrelated matrices have none.
_SAME = math.sqrt(0.5)
# So many experts are enough to tell which tensor a stack is.
_TRIED = 5
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


@dataclass(frozen=True, eq=False)
class StrayOriginal:
    """Tensors of a checkpoint as one weight. `part(i)` is the i-th of `count`, such as one expert."""

    keys: tuple[str, ...]
    count: int
    part: Callable[[int], np.ndarray]
    # Which expert it is, where it is one of a stack.
    expert: int | None = None

    def values(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.stack([self.part(index) for index in range(self.count)]).reshape(shape)

    def changed(self, change: Callable[[np.ndarray], np.ndarray]) -> "StrayOriginal":
        return StrayOriginal(self.keys, self.count, lambda index: change(self.part(index)))


def find_original(weight: Weight, checkpoint: Checkpoint, keys: Sequence[str]) -> StrayOriginal | None:
    """Return the likest among these tensors, if it is like enough."""
    shape, stored = weight.type.shape, weight.rounded()
    if weight.is_stack:
        tried = range(0, shape[0], -(-shape[0] // _TRIED))
        ours = {index: stored.values(slice(index, index + 1)).ravel() for index in tried}
        originals = [one for one in _forms(_stacks(checkpoint, keys)) if _fits(one, shape)]
    else:
        ours, originals = {0: weight.dequantise().ravel()}, [*_singles(weight, checkpoint, keys)]
    likeness = {one: median(_cosine(ours[index], one.part(index).ravel()) for index in ours) for one in originals}
    best = max(likeness, key=likeness.__getitem__, default=None)
    return best if best and likeness[best] > _SAME else None


def _singles(weight: Weight, checkpoint: Checkpoint, keys: Sequence[str]) -> Iterator[StrayOriginal]:
    """A filter has its values in another shape. A matrix may have another parent or child, or be one of a stack."""
    shape = weight.type.shape
    for key in keys:
        view = checkpoint.view(key)
        is_filter = "Convolution" in weight.reader.type and (view.size, view.shape[:1]) == (weight.type.size, shape[:1])
        is_namesake = weight.name.rpartition(".")[2] in key.split(".")[-3:-1] and not _EXPERT.search(key)
        if is_filter or (is_namesake and view.shape == shape):
            yield StrayOriginal((key,), 1, _always(view.array()))
        elif len(view.shape) == 3 and view.shape[1:] == (shape[::-1] if weight.is_transposed else shape):
            for index, matrix in enumerate(view.array()):
                yield StrayOriginal((key,), 1, _always(matrix.T if weight.is_transposed else matrix), index)


def _stacks(checkpoint: Checkpoint, keys: Sequence[str]) -> list[StrayOriginal]:
    """A checkpoint holds experts as one tensor, or as one for each."""
    stacks, spread = [], dict[str, dict[int, str]]()
    for key in keys:
        view = checkpoint.view(key)
        if len(view.shape) == 3:
            stacks.append(StrayOriginal((key,), view.shape[0], view.array().__getitem__))
        elif len(view.shape) == 2 and (number := _EXPERT.search(key)):
            spread.setdefault(_EXPERT.sub("*", key), {})[int(number[0])] = key
    for group in spread.values():
        names = tuple(group[number] for number in sorted(group))
        stacks.append(StrayOriginal(names, len(names), partial(_one_of, checkpoint, names)))
    return stacks


def _one_of(checkpoint: Checkpoint, keys: Sequence[str], index: int) -> np.ndarray:
    return checkpoint.view(keys[index]).array()


def _forms(stacks: list[StrayOriginal]) -> Iterator[StrayOriginal]:
    """Gate and up projections are joined or apart, on either side, and a matrix is stored either way round."""
    halves = [one.changed(partial(_half, axis, half)) for one in stacks for axis in (0, 1) for half in (0, 1)]
    joined = [_joined(a, b) for a, b in permutations(stacks, 2) if _fits(b, (a.count, *a.part(0).shape))]
    for one in (*stacks, *halves, *joined):
        yield from (one, one.changed(np.transpose))


def _half(axis: int, half: int, matrix: np.ndarray) -> np.ndarray:
    return np.array_split(matrix, 2, axis)[half]


def _joined(first: StrayOriginal, second: StrayOriginal) -> StrayOriginal:
    return StrayOriginal(
        first.keys + second.keys, first.count, lambda i: np.concatenate([first.part(i), second.part(i)])
    )


def _fits(original: StrayOriginal, shape: tuple[int, ...]) -> bool:
    return (original.count, *original.part(0).shape) == shape


def _always(values: np.ndarray) -> Callable[[int], np.ndarray]:
    return lambda _: values


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(np.float32), b.astype(np.float32)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)))
