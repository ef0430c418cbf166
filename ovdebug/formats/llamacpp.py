"""What llama.cpp's llama-debug saves: the last token's logits as f32, and the prompt's ids as i32."""

from dataclasses import replace
from pathlib import Path

from ovdebug.formats import raw
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.tensors.elements import ELEMENT_TYPES

PREFIX = "llamacpp-"


def read(path: Path, wanted: Wanted) -> Stored:
    element = ELEMENT_TYPES["i32" if path.stem.endswith("-tokens") else "f32"]
    return replace(raw.read(path, Wanted(element=element)), has_type=True)


def place(path: Path) -> tuple[str, tuple[int, ...] | None] | None:
    """Return the name and the shape that our traces give a file's tensor, or None for a file that adds nothing."""
    is_text = path.suffix.lower() == ".txt"
    if is_text and (path.stem.endswith("-prompt") or path.with_suffix(".bin").exists()):
        return None
    if path.stem.endswith("-tokens"):
        return "input_ids", (1, -1)
    return ("embeddings", None) if path.stem.endswith("-embeddings") else ("logits", (1, 1, -1))
