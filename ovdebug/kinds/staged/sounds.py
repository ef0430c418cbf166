"""Generated sounds: how several are held in one array, and how far two are apart."""

from collections.abc import Sequence

import numpy as np

from ovdebug.checks.precision import ALIKE

_WINDOW = 64
# The same words, said twice, differ in length by less than this share.
_PACE = 0.25


def as_rows(sounds: Sequence[np.ndarray]) -> np.ndarray:
    """Return a row for each sound, with zeros after the shorter ones."""
    longest = max((one.size for one in sounds), default=0)
    return np.array([np.pad(one.reshape(-1), (0, longest - one.size)) for one in sounds], np.float32)


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the relative L2 error of the worst row.

    Rounding shifts the phase of later frames and the place where speech ends, which leaves no sample as it was. Such
    sounds are `ALIKE`, and no nearer, if they have about the same length and spectrum.
    """
    if len(ours) != len(theirs) or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return np.inf
    return max((_apart(*map(_trimmed, pair)) for pair in zip(ours, theirs, strict=True)), default=0.0)


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Say how the worst row differs, as the end of a sentence."""
    if len(ours) != len(theirs):
        return f"{len(ours)} sounds against {len(theirs)}"
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return "NaN or Inf"
    pairs = [(_trimmed(a), _trimmed(e)) for a, e in zip(ours, theirs, strict=True)]
    row = int(np.argmax([_apart(*pair) for pair in pairs]))
    (got, wanted), which = pairs[row], f" for text {row}" * (len(pairs) > 1)
    if same := next((n for n in range(row + 1, len(ours)) if np.array_equal(ours[n], ours[row])), None):
        return f"the sound of text {same}{which} too"
    if not got.size:
        return f"silence{which}"
    if got.size != wanted.size:
        return f"a sound of {got.size:,} samples{which}, against {wanted.size:,}"
    return f"a sound{which} that is off by {_error(got, wanted):.2g} (relative L2)"


def is_silent(rows: np.ndarray | None) -> bool:
    return rows is None or not rows.size or not rows.any(axis=-1).all()


def _trimmed(sound: np.ndarray) -> np.ndarray:
    return np.trim_zeros(sound, "b").astype(np.float64)


def _apart(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.size == theirs.size and (error := _error(ours, theirs)) <= ALIKE:
        return error
    if abs(ours.size - theirs.size) > _PACE * theirs.size:
        return np.inf
    return max(ALIKE, _error(_spectrum(ours), _spectrum(theirs)))


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))


def _spectrum(sound: np.ndarray) -> np.ndarray:
    """Return how loud each band is over the whole sound."""
    frames = np.pad(sound, (0, -sound.size % _WINDOW)).reshape(-1, _WINDOW) * np.hanning(_WINDOW)
    return np.sqrt(np.mean(np.abs(np.fft.rfft(frames)) ** 2, axis=0))
