"""Pictures and sound as people save them."""

import numpy as np
import pytest
import soundfile
from PIL import Image

import ovdebug as od
from ovdebug.runners import media
from tests.staged_models import picture

PICTURE = picture()


def tone(rate, seconds=1.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(media.as_image(tmp_path / "a.png"), PICTURE)


def test_alpha_greyscale_and_16_bits_become_rgb(tmp_path):
    grey, alpha = PICTURE[..., 0], np.where(np.arange(120) < 60, 255, 0) * np.ones((90, 1))
    files = {
        "alpha": (np.dstack([PICTURE, alpha]).astype(np.uint8), np.where(alpha[..., None], PICTURE, 255)),
        "grey": (grey, np.dstack([grey] * 3)),
        "deep": (grey.astype(np.uint16) * 257, np.dstack([grey] * 3)),
    }
    for name, (stored, expected) in files.items():
        Image.fromarray(stored).save(tmp_path / f"{name}.png")
        np.testing.assert_array_equal(media.as_image(tmp_path / f"{name}.png"), expected)


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 8000, 1), ("a.flac", 48_000, 2), ("a.mp3", 44_100, 2)]
)
def test_any_rate_stereo_and_mp3_give_the_same_sound(name, rate, channels, tmp_path):
    soundfile.write(tmp_path / name, np.stack([tone(rate)] * channels, axis=1), rate)
    samples = media.as_sound(tmp_path / name)
    assert len(samples) == 16_000
    np.testing.assert_allclose(samples[800:-800], tone(16_000)[800:-800], atol=0.03)


def test_a_bad_file_gets_one_message(tmp_path, monkeypatch):
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:500])
    soundfile.write(tmp_path / "a.wav", tone(8000, 3), 8000)
    soundfile.write(tmp_path / "empty.wav", tone(8000, 0), 8000)
    monkeypatch.setattr(media, "MOST_SECONDS", 2)
    for read, name, words in (
        (media.as_image, "cut.png", "damaged"),
        (media.as_image, "gone.png", "No such file"),
        (media.as_image, "a.wav", "no image"),
        (media.as_sound, "a.png", "no sound"),
        (media.as_sound, "a.wav", "longer than"),
        (media.as_sound, "empty.wav", "shorter than"),
    ):
        with pytest.raises(od.OvdebugError, match=f"{name}.*{words}"):
            read(tmp_path / name)
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(od.OvdebugError, match="64 million pixels"):
        media.as_image(tmp_path / "huge.png")
