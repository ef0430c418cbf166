"""Recognising a model that a script gave in memory, of which a case holds neither the graph nor the weights."""

import hashlib
from pathlib import Path

import numpy as np

_MAIN_MODELS = ("openvino_model.xml", "openvino_language_model.xml")
_SAMPLED_BYTES = 1 << 14


def fingerprint(xml: str, weights: np.ndarray) -> str:
    """Hash the graph and a sample of the weights. A file that was read as text may have lost its carriage returns."""
    values = weights.reshape(-1).view(np.uint8)
    sample = values[:: max(len(values) // _SAMPLED_BYTES, 1)]
    return hashlib.sha256(xml.replace("\r", "").encode(errors="replace") + sample.tobytes()).hexdigest()[:32]


def fingerprint_of(folder: Path) -> str | None:
    """Return the fingerprint of the language model in a folder, if it has one."""
    for xml in (folder / name for name in _MAIN_MODELS):
        try:
            return fingerprint(xml.read_text("utf-8"), np.memmap(xml.with_suffix(".bin"), np.uint8, "r"))
        except (OSError, ValueError):
            continue
    return None
