"""Finding the file that a picture or a sound came from, to see whether the script has read it rightly.

Native readers such as OpenCV's open a file unseen, so the names in the script's variables count too. A file is only
taken for the origin if its content fits.

`capture` looks for the file that a picture or a sound came from, among those that Python has opened and those that the
script's variables name. It recognises a picture or its centre by its colours at any scale, and a sound or its start by
its loudness over time. BGR, or another sample rate than 16 kHz, is then a finding. Where no file fits, as after other
edits, or without the `media` extra, a note says what was assumed. Samples beyond ±2 get a note.
"""

import inspect
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.errors import OvdebugError
from ovdebug.files import is_remote
from ovdebug.models.pipelines import ASR, SPEECH, VISION_LANGUAGE
from ovdebug.runners.media import SAMPLE_RATE, as_image, as_sound

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
_SOUNDS = (".wav", ".flac", ".ogg", ".mp3")
# So many files are tried for one input, the latest first.
_TRIED = 16
_RATES = (8_000, SAMPLE_RATE, 22_050, 24_000, 32_000, 44_100, 48_000)
_CELLS, _SLICES = 8, 64
# Levels of 255 by which a picture's cells may be off after scaling, and the correlation of two sounds' loudness.
SAME_PICTURE, _SAME_SOUND = 3.0, 0.98


class MediaFiles:
    def __init__(self) -> None:
        self._opened = deque[str](maxlen=_TRIED)

    @contextmanager
    def watching(self) -> Iterator[None]:
        _watchers().append(self._opened)
        try:
            yield
        finally:
            _watchers().pop()

    def compared(self, kind: str, arguments: Sequence[Any]) -> list[dict[str, Any]]:
        """Return an item for each picture or sound among a call's arguments whose file was found."""
        opened = [*self._opened]
        pictures = _pictures(arguments) if kind == VISION_LANGUAGE else ()
        sounds = _sounds(arguments) if kind in (SPEECH, ASR) else ()
        try:
            found = [_of_picture(one, self._files(opened, _PICTURES)) for one in pictures]
            found += [_of_sound(one, self._files(opened, _SOUNDS)) for one in sounds]
        finally:
            self._opened.clear()  # What was read here is not the script's doing.
            self._opened.extend(opened)
        return [one for one in found if one]

    def _files(self, opened: list[str], suffixes: tuple[str, ...]) -> list[Path]:
        names = dict.fromkeys(one for one in (*opened[::-1], *_named(), *sys.argv) if one.lower().endswith(suffixes))
        return [Path(one) for one in names if not is_remote(one) and os.path.isfile(one)][:_TRIED]  # noqa: PTH113


@cache
def _watchers() -> list[deque[str]]:
    """An audit hook cannot be removed, so a process gets one."""
    watchers: list[deque[str]] = []

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if watchers and event == "open" and isinstance(arguments[0], str | Path):
            name = str(arguments[0])
            watchers[-1].extend([name] * name.lower().endswith((*_PICTURES, *_SOUNDS)))

    sys.addaudithook(hear)
    return watchers


def _named() -> Iterator[str]:
    """Yield the texts and paths that the callers have in their variables and their code."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        values = [*frame.f_locals.values(), *frame.f_code.co_consts, *frame.f_globals.values()]
        inner = (one for value in values if type(value) in (list, tuple) for one in value[:_TRIED])
        yield from (str(one) for one in (*values, *inner) if issubclass(type(one), str | Path))


def _pictures(arguments: Sequence[Any]) -> Iterator[np.ndarray]:
    for value in arguments:
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, ov.Tensor) and one.data.dtype == np.uint8 and one.data.shape[-1:] == (3,):
                yield from one.data.reshape(-1, *one.data.shape[-3:]) if one.data.ndim > 2 else ()


def _sounds(arguments: Sequence[Any]) -> Iterator[np.ndarray]:
    lists = (one for one in arguments if isinstance(one, list | np.ndarray) and len(one) > _SLICES)
    return (np.asarray(one, np.float32).reshape(-1) for one in lists)


def _of_picture(pixels: np.ndarray, files: Sequence[Path]) -> dict[str, Any] | None:
    """`errors` are those of the picture as it is, with red and blue swapped, and with red and green."""
    if min(pixels.shape[:2]) < _CELLS:
        return None
    ours, found = _cells(pixels), list[dict[str, Any]]()
    for path in files:
        for theirs in _views(path, path.stat().st_mtime_ns, pixels.shape[1] / pixels.shape[0]):
            errors = [float(np.abs(ours[..., order] - theirs).mean()) for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2])]
            found += [{"file": path.name, "errors": errors}] * (min(errors[:2]) <= SAME_PICTURE)
    # A script may have read a picture in both orders. The one that makes it right wins.
    return min(found, key=lambda one: one["errors"][0], default=None)


def _of_sound(samples: np.ndarray, files: Sequence[Path]) -> dict[str, Any] | None:
    """`rate` is the number of samples that the script gave for each second of the file."""
    ours, found = _loudness(samples), list[tuple[float, dict[str, Any]]]()
    for path in files:
        theirs = _sound(path, path.stat().st_mtime_ns)
        # The script has given the whole file at any rate, or its start at a usual one.
        for count in (len(theirs), *(round(len(samples) * SAMPLE_RATE / rate) for rate in _RATES)):
            if _SLICES <= count <= len(theirs):
                with np.errstate(all="ignore"):
                    fit = np.nan_to_num(np.corrcoef(ours, _loudness(theirs[:count]))[0, 1])
                found.append((fit, {"file": path.name, "rate": round(len(samples) * SAMPLE_RATE / count)}))
    fitting = [one for fit, one in found if fit >= _SAME_SOUND]
    return min(fitting, key=lambda one: abs(one["rate"] - SAMPLE_RATE), default=None)


@lru_cache(4 * _TRIED)
def _views(path: Path, changed: int, aspect: float) -> list[np.ndarray]:
    """Return the cells of a whole picture, and of its centre cut to this width over height."""
    with suppress(OvdebugError):  # It cannot be read here.
        height, width = (pixels := as_image(path)).shape[:2]
        top, left = (
            max(round((side - kept) / 2), 0) for side, kept in ((height, width / aspect), (width, height * aspect))
        )
        return [_cells(one) for one in (pixels, pixels[top : height - top, left : width - left]) if one.size]
    return []


@lru_cache(2)
def _sound(path: Path, changed: int) -> np.ndarray:
    with suppress(OvdebugError):  # It cannot be read here.
        return as_sound(path)
    return np.empty(0)


def _cells(pixels: np.ndarray) -> np.ndarray:
    """Return the mean colours of a grid, which are the same at any scale."""
    for axis in (0, 1):
        edges = np.linspace(0, size := pixels.shape[axis], _CELLS + 1)[:, None]
        shares = np.diff((edges - np.arange(size)).clip(0, 1), axis=0) * _CELLS / size
        pixels = np.moveaxis(np.tensordot(shares.astype(np.float32), pixels, (1, axis)), 0, axis)
    return pixels


def _loudness(samples: np.ndarray) -> np.ndarray:
    return np.array([part.std() for part in np.array_split(samples, _SLICES)])
