"""Pictures and sound, as GenAI's pipelines take them."""

import os
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError, ignoring, require_extra
from ovdebug.tensors.convert import to_numpy
from ovdebug.tensors.view import describe

# Every Whisper was trained at this rate.
SAMPLE_RATE = 16_000
MOST_PIXELS, MOST_SECONDS = 64_000_000, 3600
# One window of Whisper's spectrogram.
_FEWEST_SAMPLES = 400


def listed(given: Any) -> list[Any]:
    """A text, a path or a picture may be given alone."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def as_image(given: Any) -> np.ndarray:
    """Return a file, an array or a tensor as u8 [height, width, 3]."""
    if isinstance(given, str | os.PathLike):
        return _read_image(os.fspath(given))
    values = np.array(given.convert("RGB") if hasattr(given, "convert") else to_numpy(given))
    values = values[0] if values.ndim == 4 and len(values) == 1 else values
    if values.dtype != np.uint8 or values.ndim != 3 or values.shape[2] != 3 or not values.size:
        said = describe(values.dtype, values.shape)
        raise OvdebugError(f"An image is a file, or u8[height,width,3] in RGB, not {said}. Convert it.")
    return values


def as_sound(given: Any) -> np.ndarray:
    """Return a file, or samples that are at 16 kHz already, as one channel of f32 at that rate."""
    is_file = isinstance(given, str | os.PathLike)
    samples = _read_sound(os.fspath(given)) if is_file else np.array(to_numpy(given), np.float32)
    name = os.fspath(given) if is_file else "The sound"
    if samples.ndim != 1:
        raise OvdebugError(f"A sound is a file, or one row of samples at 16 kHz, not {list(samples.shape)}. Mix it.")
    if len(samples) < _FEWEST_SAMPLES:
        raise OvdebugError(f"{name} is shorter than {1000 * _FEWEST_SAMPLES // SAMPLE_RATE} ms. Give a longer one.")
    if not np.isfinite(samples).all():
        raise OvdebugError(f"{name} has samples that are NaN or Inf. Record or convert it again.")
    return samples


def _read_image(path: str) -> np.ndarray:
    require_extra("media", f"Reading {path}", "PIL")
    from PIL import Image, ImageOps

    too_large = OvdebugError(f"{path} has over {MOST_PIXELS // 10**6} million pixels. Scale it down.")
    try:
        with ignoring(), Image.open(path) as file:
            if file.width * file.height > MOST_PIXELS:
                raise too_large
            upright = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or no image that Pillow knows"
        raise OvdebugError(f"Cannot read {path}: {cause}. Give a PNG, JPEG or WebP file.") from error
    if upright.mode.startswith("I"):  # Pillow would clip 16 bits to 8, which leaves a white picture.
        upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
    shown = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return np.array(shown.convert("RGB"))


def _read_sound(path: str) -> np.ndarray:
    require_extra("media", f"Reading {path}", "soundfile", "soxr")
    import soundfile
    import soxr

    try:
        with open(path, "rb") as stream, soundfile.SoundFile(stream) as file:  # noqa: PTH123
            if file.frames > MOST_SECONDS * file.samplerate:
                raise OvdebugError(f"{path} is longer than {MOST_SECONDS // 60} minutes. Cut out the part that fails.")
            samples, rate = file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate
    except (OSError, soundfile.SoundFileError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or no sound that libsndfile knows"
        raise OvdebugError(f"Cannot read {path}: {cause}. Give a WAV, FLAC, OGG or MP3 file.") from error
    return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)
