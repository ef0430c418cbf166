"""Reading what follows a command. Nothing is evaluated here, and a backslash in a file name stays one."""

import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.tensors.view import View, describe

_TARGET = re.compile(r"""("[^"]*"|'[^']*'|[^\s\[]+)\s*(?:\[([^\]]*)\])?(?:\s+([^\[].*))?""")
_NUMBER = r"\s*(-?[0-9]{1,18})?\s*"
_INDEX_PART = re.compile(rf"{_NUMBER}(?:(:){_NUMBER}(?::{_NUMBER})?)?|\s*\.\.\.\s*")
_ASSIGNMENT = re.compile(r"""("[^"]*"|'[^']*'|[^\s=]+)\s*=(?!=)\s*(.*)""")
# As a pattern, 2*3 would mean block 23.
_ARITHMETIC = re.compile(r"[0-9]+\*+[0-9]+")
_ESCAPE = re.compile(r"""\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[nrt\\"'])""")


@dataclass(frozen=True, slots=True)
class Target:
    """`NAME[index] FILE`, of which the last two may be missing."""

    name: str
    index: str | None
    file: str | None


def parse_target(text: str, usage: str) -> Target:
    if not (match := _TARGET.fullmatch(text)):
        raise OvdebugError(f"Usage: {usage}")
    return Target(unquoted(match[1]), match[2], match[3] and os.path.expanduser(unquoted(match[3])))  # noqa: PTH111


def plain_target(text: str) -> Target | None:
    """Return a word with at most an index of numbers, ranges and dots, or None for what only Python can read."""
    match = _TARGET.fullmatch(text)
    if not match or match[3] or _ARITHMETIC.fullmatch(match[1]):
        return None
    is_plain = match[2] is None or all(_INDEX_PART.fullmatch(part) and part.strip() for part in match[2].split(","))
    return Target(unquoted(match[1]), match[2], None) if is_plain else None


def split_assignment(text: str) -> tuple[str, str] | None:
    """Return both sides of `NAME = EXPRESSION`."""
    match = _ASSIGNMENT.fullmatch(text)
    return (unquoted(match[1]), match[2]) if match else None


def sliced(view: View, index: str | None) -> View:
    """Apply an index of whole numbers, ranges and `...`, as NumPy does."""
    if index is None:
        return view
    parts = tuple(map(_index_part, index.split(",")))
    try:
        values = np.asarray(view.array()[parts])
    except (IndexError, ValueError) as error:
        raise OvdebugError(f"[{index}] does not fit {describe(view.element, view.shape)}: {error}.") from error
    return View(view.element, values.shape, values)


def parse_count(text: str, default: int | None = None, least: int = 1) -> int:
    if not text and default is not None:
        return default
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise OvdebugError(f"Expected a whole number from {least} up, not {text!r}.")
    return int(text)


def parse_token(text: str) -> int | str:
    """Read an id, a label such as `504[The]`, or a token's text, in quotes where it has spaces or is a number."""
    if not text:
        raise OvdebugError('Give a token: its id, or its text such as " blue".')
    match = re.fullmatch(r"(-?[0-9]{1,18})(\[.*\])?", text)
    return int(match[1]) if match else parse_text(text)


def parse_tokens(text: str) -> list[int] | str:
    """Read ids, labels as `tokens` shows them, or a text."""
    label = r"(-?[0-9]{1,18})(?:\[.*?\])?(?:\s+(?=-?[0-9])|$)"
    if re.match(label, text) and not re.sub(label, "", text):
        return [*map(int, re.findall(label, text))]
    return str(parse_token(text))


def parse_text(text: str) -> str:
    r"""Read text that may be in quotes, with the escapes that tokens are shown with: \n, \t, \\ and so on."""
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), unquoted(text))


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _index_part(text: str) -> Any:
    if text.strip() == "...":
        return ...
    match = _INDEX_PART.fullmatch(text)
    if not match or not text.strip():
        raise OvdebugError(f"{text.strip()!r} is not an index. Use numbers, ranges and dots: [0, -1, :8] or [..., 3].")
    start, stop, stride = (part and int(part) for part in (match[1], match[3], match[4]))
    return slice(start, stop, stride) if match[2] else start
