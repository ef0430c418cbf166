"""Words of a text as numbers, however the program that printed them spells them."""

import re
from collections.abc import Sequence

import numpy as np
from fastnumbers import try_array

from ovdebug.errors import OvdebugError
from ovdebug.formats.stored import Rounding

_SPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        ("\N{MINUS SIGN}", "-"),
        (r"1\.#INF0*\b", "inf"),
        (r"1\.#(?:IND|QNAN|SNAN)0*\b|\bnan\(\w*\)", "nan"),
        (r"\btrue\b", "1"),
        (r"\bfalse\b", "0"),
        (r"(?<=[\d.])f\b", ""),
    )
]
_DECIMAL = re.compile(r"[-+]?(\d*)\.?(\d*)(?:[eE]([-+]?\d{1,3}))?")
# What C++ streams print. Shorter numbers, such as 0.5, are taken as exact unless the text shows otherwise.
_USUAL_DIGITS = 6
# An f64 holds this many digits, so a text with more has lost none.
_F64_DIGITS = 15
# A format shows in the length that this share of the words have. Python's round() and C's %g drop trailing zeros.
_MOST_WORDS = 0.6
# With fewer, values that are simply round, such as 0.25, would pass for a format.
_LEAST_DECIMALS = 3
_LEAST_DIGITS = 4


def respelled(text: str) -> str:
    """Return the text with MSVC's NaN and Inf, booleans and C's `1.5f` as Python writes numbers."""
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def is_number(word: str) -> bool:
    return _parses(respelled(word))


def parse(text: str, first_line: int = 1) -> tuple[np.ndarray, list[str]]:
    """Return the whitespace-separated numbers of a text, and their words. Whole numbers stay integers."""
    if text.isascii():
        try:
            return _exact(words := text.split()), words
        except ValueError:
            pass
    text = respelled(text)
    words = text.split()
    if "".join(words).isascii():  # The parser would take a fraction or a superscript for a number.
        try:
            return _exact(words), words
        except ValueError:
            pass
    lines = enumerate(text.split("\n"), first_line)
    line, word = next((line, word) for line, row in lines for word in row.split() if not _parses(word))
    if "..." in word or "\N{HORIZONTAL ELLIPSIS}" in word:
        raise OvdebugError(
            f"line {line} has '...': the print was elided, so values are missing. Save the tensor with numpy.save."
        )
    raise OvdebugError(f"line {line} has {word[:40]!r}, which is not a number. Correct it, or put # before a remark.")


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return the parts of one text in the one type that holds them all exactly."""
    kinds = {part.dtype.kind for part in parts}
    if kinds == {"i", "u"} and all(part.min(initial=0) >= 0 for part in parts):
        return np.concatenate(parts, dtype=np.uint64, casting="unsafe")
    if len(kinds) > 1:
        for part in (part for part in parts if part.dtype.kind != "f"):
            _require_exact(part[(part >= 2**53) | (part <= -(2**53))].tolist())
    return np.concatenate(parts)


def rounding_of(words: Sequence[str]) -> Rounding | None:
    """Return how far the program that printed these words rounded, or None if it kept all of an f64."""
    numbers = [match for word in words if (match := _DECIMAL.fullmatch(word)) and (match[1] + match[2]).strip("0")]
    if not numbers:
        return None
    digits = [len((match[1] + match[2]).lstrip("0")) for match in numbers]
    decimals = [len(match[2]) - int(match[3] or 0) for match in numbers]
    exponents = sum(match[3] is not None for match in numbers) > len(numbers) / 2
    most_digits, most_decimals = max(digits), max(decimals)
    most_words = _MOST_WORDS * len(numbers)
    has_decimals = most_decimals >= _LEAST_DECIMALS
    is_fixed = not exponents and has_decimals and decimals.count(most_decimals) > most_words
    is_short = digits.count(most_digits) > most_words and most_digits >= _LEAST_DIGITS and (exponents or has_decimals)
    if most_digits > _F64_DIGITS and not (is_fixed and most_decimals < _F64_DIGITS):
        return None
    if is_fixed:
        return Rounding(max(most_digits, _USUAL_DIGITS), most_decimals)
    return Rounding(most_digits if is_short else max(most_digits, _USUAL_DIGITS))


def _exact(words: list[str]) -> np.ndarray:
    for dtype in (np.int64, np.uint64):
        try:
            return try_array(words, dtype=dtype)
        except ValueError:
            break
        except OverflowError:
            continue
    values = try_array(words, dtype=np.float64)
    huge = (words[at] for at in np.flatnonzero((np.abs(values) >= 2**53) & np.isfinite(values)))
    _require_exact([int(word[-400:]) for word in huge if word.lstrip("+-").isdigit()])
    return values


def _require_exact(integers: list[int]) -> None:
    for integer in integers:
        if int(float(integer)) != integer:
            raise OvdebugError(
                f"no one type holds both {integer} and the other values exactly. Check that they belong together."
            )


def _parses(word: str) -> bool:
    try:
        try_array([word])
    except ValueError:
        return False
    return word.isascii()
