"""Both sides' pictures, and their difference, as images inside a page."""

import base64
import io
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from ovdebug.diagnosis.result import Exhibit

_LARGEST = 768, 512
_MARK = np.array([255, 110, 0])
# A smaller difference than so many levels gets a paler mark.
_VISIBLE = 8


def views(exhibit: Exhibit, sides: Sequence[str]) -> list[tuple[str, str | None]]:
    """Return each image's caption and its address."""
    if find_spec("PIL") is None:
        return [("Pictures need Pillow: pip install pillow", None)]
    shown: list[tuple[str, str | None]] = [*zip(sides, map(_address, (exhibit.actual, exhibit.expected)), strict=True)]
    if exhibit.actual.shape != exhibit.expected.shape:
        return [*shown, ("The two have different sizes.", None)]
    difference = np.abs(exhibit.actual.astype(np.int16) - exhibit.expected).max(axis=-1)
    if not (peak := int(difference.max())):
        return [*shown, ("The two are the same, pixel for pixel.", None)]
    # The picture stays visible below, since a difference that is the same everywhere would be a blank.
    grey, depth = 128 + exhibit.expected.mean(axis=-1, keepdims=True) / 2, difference[..., None] / max(peak, _VISIBLE)
    marked = grey * (1 - depth * (1 - _MARK / 255))
    share = f"{np.count_nonzero(difference) / difference.size:.1%}".replace(".0%", "%")
    caption = f"the difference in orange: {share} of the pixels differ, by up to {peak} of 255 levels"
    return [*shown, (caption, _address(marked.astype(np.uint8)))]


def _address(values: np.ndarray) -> str:
    from PIL import Image

    image, stream = Image.fromarray(values), io.BytesIO()
    image.thumbnail(_LARGEST)
    image.save(stream, "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
