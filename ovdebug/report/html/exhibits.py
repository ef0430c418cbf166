"""Both sides' pictures, and their difference, as images inside a page."""

import base64
import io
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from ovdebug.diagnosis.result import Exhibit

_LARGEST = 768, 512


def views(exhibit: Exhibit, sides: Sequence[str]) -> list[tuple[str, str]]:
    """Return each image's caption and its address."""
    if find_spec("PIL") is None:
        return [("Pictures need Pillow: pip install pillow", "data:,")]
    shown = dict(zip(sides, (exhibit.actual, exhibit.expected), strict=True))
    if exhibit.actual.shape == exhibit.expected.shape:
        difference = np.abs(exhibit.actual.astype(np.int16) - exhibit.expected).max(axis=-1)
        peak = int(difference.max())
        caption = f"the difference, with white for {peak} of 255 levels" if peak else "no difference"
        shown[caption] = (difference * (255 / max(peak, 1))).astype(np.uint8)
    return [(caption, _address(values)) for caption, values in shown.items()]


def _address(values: np.ndarray) -> str:
    from PIL import Image

    image, stream = Image.fromarray(values), io.BytesIO()
    image.thumbnail(_LARGEST)
    image.save(stream, "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
