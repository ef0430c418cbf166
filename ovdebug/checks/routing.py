"""Which experts a router's scores choose, and how clearly. Scores have a row for each token."""

from dataclasses import dataclass

import numpy as np

from ovdebug.checks.rows import row_errors

# Two steps of bf16, the coarsest type that scores pass through. Near zero, it is that share of the floor.
_CLEAR, _FLOOR = 2.0**-6, 0.01


@dataclass(frozen=True, slots=True)
class Flip:
    """A token that goes to the experts `won` instead of those `lost`, which the trusted scores put `margin` ahead.

    `error` is that of its scores.
    """

    name: str
    step: int
    position: int
    lost: tuple[int, ...]
    won: tuple[int, ...]
    margin: float
    error: float


def find_flips(name: str, step: int, start: int, ours: np.ndarray, theirs: np.ndarray, count: int) -> list[Flip]:
    """The first row is of the token at position `start`."""
    taken, wanted, flips = choice(ours, count), choice(theirs, count), []
    for row in np.flatnonzero((taken != wanted).any(axis=-1)).tolist():
        lost, won = np.flatnonzero(wanted[row] & ~taken[row]), np.flatnonzero(taken[row] & ~wanted[row])
        margin, error = theirs[row, lost].max() - theirs[row, won].min(), row_errors(ours[row], theirs[row])
        flips.append(Flip(name, step, start + row, (*lost.tolist(),), (*won.tolist(),), float(margin), float(error)))
    return flips


def choice(scores: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the highest scores. Of equal ones the first wins, as in OpenVINO."""
    return np.argsort(np.argsort(-scores.astype(np.float32), axis=-1, kind="stable"), axis=-1) < count


def favouring(scores: np.ndarray, chosen: np.ndarray, clearly: bool = True) -> np.ndarray:
    """Return scores that choose these experts, in any type or else just so. Only the others' scores are lowered."""
    scores = scores.astype(np.float32)
    least = np.where(chosen, scores, np.inf).min(axis=-1, keepdims=True)
    below = least - _CLEAR * np.maximum(np.abs(least), _FLOOR) if clearly else np.nextafter(least, -np.inf)
    return np.where(chosen, scores, np.minimum(scores, below)).astype(np.float32)
