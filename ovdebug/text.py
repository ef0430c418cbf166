"""Showing users' text (prompts, tokens, layer names) as text and nothing else."""

import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import TextIO


def visible(text: str, keep: str = "") -> str:
    """Escape what a terminal would act on or hide, except the characters in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def print_text(text: object, file: TextIO | None = None) -> None:
    """Print, with an escape for each character that the stream's encoding lacks, as cp1252 lacks most."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding), file=file)


def listing(names: Sequence[object], limit: int = 6) -> str:
    """Join the first few names, and count the rest."""
    shown = ", ".join(visible(str(name)) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def joined(phrases: Sequence[str], word: str = "and") -> str:
    """Return 'a, b and c'."""
    return f" {word} ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def nearest(name: str, names: Iterable[str]) -> str:
    """Return the three names that look most like `name`, for an error message."""
    return listing(get_close_matches(name, list(names), n=3, cutoff=0)) or "none"


def first_difference(ours: Sequence[object], theirs: Sequence[object]) -> int | None:
    """Return the first index at which two sequences differ, or at which one has ended."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    shorter = None if len(ours) == len(theirs) else min(len(ours), len(theirs))
    return next((index for index, (a, b) in pairs if a != b), shorter)


def counted(number: int, noun: str) -> str:
    """Return '1 step' or '2 steps'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(count: float) -> str:
    """Return a size such as '85.8 MB'."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


class Told(str):
    """A line of progress that says what a step has found, and so stays on the screen."""
