"""A bounded sample of two tensors that differ, and the test of whether a guess accounts for the difference."""

import math

import numpy as np

from ovdebug.checks.tolerance import Tolerance
from ovdebug.tensors.packing import unpack
from ovdebug.tensors.view import View

SAMPLE = 1024
# What a guess may leave of the difference. Two devices differ by rounding too, so it seldom leaves nothing.
_LEFT_OVER = 0.03


def spread(size: int, count: int = SAMPLE) -> np.ndarray:
    """Return all indices below `size`, or `count` of them that follow no stride of any tensor."""
    if size <= count:
        return np.arange(size)
    return (np.sqrt(np.arange(2, count + 2) ** 3 * math.pi) % 1 * size).astype(np.int64)


def take(view: View, indices: np.ndarray) -> np.ndarray:
    """Return the values at flat indices as f64, reading no others."""
    if not view.is_packed:
        return view.storage[np.unravel_index(indices, view.shape)].astype(np.float64)
    # Eight values fill whole bytes at every width.
    bits = view.element.bits
    groups = view.storage.take((indices.reshape(-1, 1) // 8 * bits + np.arange(bits)).reshape(-1), mode="clip")
    values = unpack(groups, view.element, 0, 8 * indices.size).reshape(-1, 8)
    return values[np.arange(indices.size), indices.reshape(-1) % 8].reshape(indices.shape).astype(np.float64)


def gaps(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the absolute differences: zero where both sides have the same NaN or Inf, else infinite there."""
    gap = np.abs(actual - expected)
    gap[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    gap[np.isnan(gap)] = np.inf
    return gap


def beyond(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Return where the values differ by more than the tolerance."""
    gap = gaps(actual, expected)
    return (gap > tolerance.atol + tolerance.rtol * np.abs(expected)) | np.isinf(gap)


def explains(actual: np.ndarray, guess: np.ndarray, before: np.ndarray, tolerance: Tolerance) -> bool:
    """Whether `guess`, the reference with a slip applied, takes away the differences `before`."""
    after = gaps(actual, guess)
    finite = before[np.isfinite(before)]
    if np.isinf(after).any() or not before.any():
        return False
    left, whole = np.linalg.norm(after), np.linalg.norm(finite)
    # Noise just beyond the tolerance is brought within it by guesses that explain nothing.
    if left > whole / 4 and finite.size == before.size:
        return False
    wrong = beyond(actual, guess, tolerance)
    if not wrong.any():
        return True
    # A few huge values can carry the norm, so most of the others must be accounted for as well.
    unexplained = np.count_nonzero(wrong & (after > before / 4))
    return bool(left <= _LEFT_OVER * whole and unexplained <= 0.1 * after.size)
