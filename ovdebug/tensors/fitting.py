"""Inputs for a model of fixed length."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.tensors.casting import cast
from ovdebug.tensors.convert import as_view, to_numpy
from ovdebug.tensors.view import describe


@dataclass(frozen=True, slots=True, eq=False)
class Fitted:
    """A sequence as [1, length], with its attention mask and positions, and how many leading values were dropped."""

    values: np.ndarray
    mask: np.ndarray
    positions: np.ndarray
    dropped: int


def fit(sequence: Any, length: int, *, pad: float = 0, side: Literal["left", "right"] = "right") -> Fitted:
    """Pad a sequence on one side, or truncate it, keeping its tail. Positions count the kept values from 0."""
    if side not in ("left", "right") or length < 1:
        raise OvdebugError(f"Cannot fit to length {length} on the side {side!r}. Give 1 or more, and left or right.")
    row = _row(sequence, "A sequence")
    kept = row[-length:]
    span = slice(length - kept.size, None) if side == "left" else slice(kept.size)
    values = np.full((1, length), cast(np.array(pad), as_view(row).element))
    mask, positions = np.zeros((2, 1, length), np.int64)
    values[0, span], mask[0, span], positions[0, span] = kept, 1, np.arange(kept.size)
    return Fitted(values, mask, positions, row.size - kept.size)


def per_token(values: Any, ends: Any, length: int, *, dropped: int = 0) -> np.ndarray:
    """Expand one value per item into one per token, as [1, length].

    Item i owns the tokens before `ends[i]`, counted before `dropped` leading tokens were cut. Padding on the right
    gets the last value.
    """
    items, offsets = _row(values, "The items' values"), _row(ends, "The items' ends")
    if not items.size or items.size != offsets.size:
        raise OvdebugError(f"There are {items.size} values and {offsets.size} ends. Give one of each per item.")
    if offsets.dtype.kind not in "iu" or offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
        raise OvdebugError(f"The ends {offsets.tolist()[:8]} must be whole numbers that never fall.")
    if dropped < 0 or length < 1:
        raise OvdebugError(f"Cannot expand to length {length} with {dropped} dropped. Neither may be negative.")
    owners = np.searchsorted(offsets, np.arange(dropped, dropped + length), side="right")
    return items[np.minimum(owners, items.size - 1)][None]


def _row(x: Any, what: str) -> np.ndarray:
    array = np.zeros(0, np.int64) if isinstance(x, list | tuple) and not x else to_numpy(x)
    if array.ndim not in (1, 2) or array.size != array.shape[-1]:
        raise OvdebugError(f"{what} must have the shape [n] or [1,n], not {describe('', array.shape)}.")
    return array.reshape(-1)
