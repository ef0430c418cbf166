"""The error that rounding a weight must cause, predicted from its scales and the values that it multiplies."""

from functools import cached_property

import numpy as np

from ovdebug.graph.weights import Weight
from ovdebug.tensors.elements import element_type

# The usual distance between two stored values, in units of the scale. For integers it is 1.
_SPACING = {"nf4": 0.13, "f4e2m1": 0.9}


class RoundingNoise:
    """A stored value is off by up to half a step, evenly, which is a variance of step² / 12."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight
        self._storage = element_type(weight.type.storage)
        steps = weight.steps() if weight.reader.type == "MatMul" else None
        self._variances = None if steps is None else (steps.T * _SPACING.get(self._storage.name, 1.0)) ** 2 / 12
        self.is_matrix = weight.reader.type in ("MatMul", "Gather")
        self._is_embedding = weight.reader.type == "Gather"
        self._even = self._storage.kind == "integer" or self._storage.name in _SPACING

    def variance(self, operand: np.ndarray | None, expected: np.ndarray) -> np.ndarray | None:
        """Return the variance of each output, [tokens, outputs]; None where it cannot be predicted."""
        if not self._even:
            return None
        if self._is_embedding:
            # A row of the table is the output itself, and its levels span its largest value on either side.
            step = 2 * np.abs(expected).max(axis=1, keepdims=True) / (2**self._storage.bits - 1)
            return np.broadcast_to(step**2 / 12, expected.shape)
        if operand is None or self._variances is None or self._variances.shape[1] != expected.shape[1]:
            return None
        groups = operand.reshape(len(expected), len(self._variances), -1)
        shared = np.square(groups.sum(axis=2)) if self._weight.has_rounded_offsets else 0
        return (np.einsum("tgi,tgi->tg", groups, groups) + shared) @ self._variances

    def passed_on(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return what the matrix makes of its operand's variance: each output's, and each row's largest single part."""
        if self._variances is None or len((sizes := self._sizes)[0]) != variance.shape[1]:
            return None
        parts = variance * sizes[0]
        return np.outer(parts.sum(axis=1), sizes[1]), parts.max(axis=1)

    @cached_property
    def _sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The sum of the squares that each input meets, and each output's share of them all."""
        squares = np.square(self._weight.dequantise())
        squares = squares.T if self._weight.is_transposed else squares
        return squares.sum(axis=0), squares.sum(axis=1) / squares.sum()
