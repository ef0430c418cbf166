"""Error per token. Some tokens, and some channels of a token, are thousands of times larger than the others."""

import numpy as np

from ovdebug.tensors.view import CHUNK

# A channel is huge if it is this many times larger than all but a tenth of the row.
_HUGE = 10
# A row of fewer values is often near zero by chance, so its error is held against the size of a typical row.
NARROW = 8


def row_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the L2 norm of the difference over that of the reference, along the last axis.

    Where a row has huge channels, it is that or the same of the other channels, whichever is larger. It is infinite
    where the sides differ in NaN or Inf, or where only the reference is zero.
    """
    width = expected.shape[-1] if expected.ndim else 1
    a, e = actual.reshape(-1, width), expected.reshape(-1, width)
    rows = max(CHUNK // width, 1)
    with np.errstate(all="ignore"):
        errors = [_errors(a[start : start + rows], e[start : start + rows]) for start in range(0, len(e), rows)]
    return np.concatenate(errors).reshape(expected.shape[:-1])


def ordinary(rows: np.ndarray) -> np.ndarray:
    """Return which channels are not huge. In a row that is nearly all zeros, none is."""
    sizes = np.abs(rows)
    place = rows.shape[-1] - 1 - max(rows.shape[-1] // 10, min(rows.shape[-1] // 4, 3))
    usual = np.partition(sizes, place, axis=-1)[..., place, None]
    return (sizes <= _HUGE * usual) | (usual == 0)


def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    gap = a - e
    if not np.isfinite(gap).all():
        same = ~np.isfinite(e) & ((a == e) | (np.isnan(a) & np.isnan(e)))
        gap[same] = e[same] = 0
    errors = _relative(gap, e)
    if errors.any() and not (kept := ordinary(e)).all():
        errors = np.maximum(errors, _relative(gap * kept, e * kept))
    return errors


def _relative(gap: np.ndarray, expected: np.ndarray) -> np.ndarray:
    difference = _norms(gap)
    errors = difference / _norms(expected)
    errors[np.isnan(errors)] = np.inf
    errors[difference == 0] = 0
    return errors


def _norms(rows: np.ndarray) -> np.ndarray:
    # BLAS would wake its threads for each wide row, at a loss.
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))
