"""Error per token. Some tokens are thousands of times larger than others, and would hide them in one norm."""

import numpy as np

from ovdebug.tensors.view import CHUNK


def row_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the L2 norm of the difference over that of the reference, along the last axis.

    The error is infinite where the sides differ in NaN or Inf, or where only the reference is zero.
    """
    width = expected.shape[-1] if expected.ndim else 1
    a, e = actual.reshape(-1, width), expected.reshape(-1, width)
    rows = max(CHUNK // width, 1)
    with np.errstate(all="ignore"):
        errors = [_errors(a[start : start + rows], e[start : start + rows]) for start in range(0, len(e), rows)]
    return np.concatenate(errors).reshape(expected.shape[:-1])


def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    gap = a - e
    if not np.isfinite(gap).all():
        same = ~np.isfinite(e) & ((a == e) | (np.isnan(a) & np.isnan(e)))
        gap[same] = e[same] = 0
    difference = np.sqrt(np.einsum("ij,ij->i", gap, gap))
    errors = np.where(difference == 0, 0.0, difference / np.sqrt(np.einsum("ij,ij->i", e, e)))
    return np.where(np.isnan(errors), np.inf, errors)
