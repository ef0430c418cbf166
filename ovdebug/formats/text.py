"""Numbers as text, as programs print them and as people and spreadsheets save them.

Values are read in row-major order, parted by any whitespace, commas or semicolons. These are understood too:

- UTF-8 and UTF-16, a BOM, CRLF, blank lines, trailing separators, quotes and `#` comments.
- Up to five title lines, which are skipped with a note.
- pandas' `to_csv`, with or without its header and index, and with empty cells for NaN.
- Decimal commas, where semicolons, tabs or quotes part the cells.
- A pasted `print(array)`, `tensor([...])`, Python list or C initialiser, and `index: value` lines.
- `nan`, `-nan(ind)`, `1.#QNAN`, `1.#INF` and the like. Whole numbers stay exact up to 64 bits, and are compared
  exactly, also where they are printed as `1.28e+05` in full.

A bad number, an empty cell outside a table, grouped thousands and a print elided with `...` are refused with their
line. So is what may be read in two ways, unless `--shape` or the other tensor settles it: a line such as `1,5`, or
`0,1,2` above whole numbers, which may be pandas' column names. Without a shape, other numbers in a header or an index
count as values, and a last column that is all empty does not count.

The default tolerance grows by half of the last digit that the text keeps, and the comparison says so. Numbers of under
three decimals, such as `1.5`, count as having six digits: give `--atol` for text that was rounded harder.
"""

import csv
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import count as counting
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.files import as_text
from ovdebug.formats import numerals, printed, tables
from ovdebug.formats.buffers import require_parsable
from ovdebug.formats.separators import Separators
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.tensors.view import View

_BLOCK = 1 << 16
_TABLE_LINES = 256
_MAX_TITLES = 5
# Not the # of MSVC's 1.#INF, nor that of a spreadsheet's error, which stands where a value is missing.
# Markdown's fences come along with what is pasted from a chat or a ticket.
_COMMENT = re.compile(r"#(?<!1\.#)(?!N/A|NUM!|DIV/0!|VALUE!|REF!|NAME\?|NULL!).*|```.*")
_MISSING = re.compile(r"(?i)n/?a|none|null|#.*|[-?]|\.\.\.")
_INDEXED = re.compile(r"0: +\S+\s*(\n|$)")


def read(path: Path, wanted: Wanted) -> Stored:
    """Read a flat list of numbers, or a print whose brackets give its shape."""
    start = head(path)
    if "\0" in start:
        raise OvdebugError("it is binary, in no format that ovdebug knows. If it is raw values, give --dtype.")
    if (table := _read_table(path, wanted)) is not None:
        return table
    titles, rest = _split_titles(start)
    skip, label = len(titles), printed.LABEL.match(rest)
    if printed.START.match(rest, label.end() if label else 0):
        content = "".join(block for block, _ in _blocks(path, skip))
        stored = printed.parse(content.replace(label[0], "", 1) if label else content, skip + 1)
    else:
        stored = _read_flat(path, titles, wanted, indexed=bool(_INDEXED.match(rest)))
    if skipped := [title.strip() for title in titles if _has_content(title)]:
        warnings.warn(f"{path}: skipped the title {' / '.join(skipped)[:80]!r}.", OvdebugWarning, stacklevel=2)
    return stored


def head(path: Path) -> str:
    """Return the start of a file as text."""
    with _opened(path) as file:
        return file.read(_BLOCK)


def read_column(path: Path) -> View:
    """Read the numbers below a plugin's header line."""
    # A dump may be cut short inside its last number.
    parts = [numerals.parse(block.rstrip("eE+-"), line)[0] for block, line in _blocks(path, 1)]
    return View.of_array(numerals.joined(parts)) if parts else no_values()


def no_values() -> View:
    return View.of_array(np.empty(0))


def require_count(values: View, count: int) -> None:
    """Refuse a text that has not as many values as its header says."""
    if values.size != count:
        cause = "is cut short" if values.size < count else "has values left over"
        raise OvdebugError(f"it {cause}: its header says {count:,} values, but it has {values.size:,}. Dump it again.")


def write(path: Path, view: View, separator: str = "\n") -> None:
    """Write bare numbers with enough digits to read the same values back."""
    if view.element.kind == "string":
        raise OvdebugError("text files hold numbers only. Save strings as .npy.")
    with path.open("w", encoding="ascii", newline="\n") as file:
        for index, chunk in enumerate(view.chunks()):
            values = chunk.astype(np.uint8 if view.element.kind == "boolean" else view.element.wide)
            file.write((separator if index else "") + separator.join(map(repr, values.tolist())))
        file.write("\n")


def write_csv(path: Path, view: View) -> None:
    """Write all values on one line, separated by commas."""
    write(path, view, ",")


def _count(wanted: Wanted) -> int | None:
    shape = wanted.likely_shape
    return None if shape is None or -1 in shape else math.prod(shape)


def _read_table(path: Path, wanted: Wanted) -> Stored | None:
    """Where it is in doubt whether a file is a table, the number of values that is wanted of it decides."""
    try:
        with _opened(path) as file:
            if (table := tables.as_table(path, file)) is None:
                return None
        with _opened(path) as file:
            lines = table.lines(file)
            blocks = iter(lambda: "".join(islice(lines, _TABLE_LINES)), "")
            values, sample = _parsed((block, 1 + _TABLE_LINES * number) for number, block in enumerate(blocks))
    except csv.Error as error:
        raise OvdebugError(f"it is no table ({error}). Check its quotes.") from error
    if table.doubt is not None and _count(wanted) is None:
        tables.refuse_or_warn(path, table)
    return _stored(values, sample) if table.doubt is None or values.size == _count(wanted) else None


def _read_flat(path: Path, titles: list[str], wanted: Wanted, indexed: bool) -> Stored:
    count, skip = _count(wanted), len(titles)
    # Column names that commas part show what the commas below them do.
    separators = Separators(False if titles and re.fullmatch(r"[^\s,;]+,[^\s,;]+\s*", titles[-1]) else None)
    values, sample = _values(path, skip, separators, indexed)
    if separators.doubt and values.size != count:
        try:
            values, sample = _values(path, skip, Separators(decimal_comma=True), indexed)
        except OvdebugError:
            raise OvdebugError(separators.doubt) from None
        if values.size != count:
            raise OvdebugError(separators.doubt)
    if not values.size and count != 0:
        raise OvdebugError("it holds no numbers. Write the reference again.")
    return _stored(values, sample)


def _stored(values: np.ndarray, sample: list[str]) -> Stored:
    rounding = numerals.rounding_of(sample) if values.dtype.kind == "f" else None
    return Stored(View.of_array(values), has_shape=False, has_type=False, rounding=rounding)


def _values(path: Path, skip: int, separators: Separators, indexed: bool) -> tuple[np.ndarray, list[str]]:
    indices = counting()
    return _parsed(
        (_without_indices(block, line, indices) if indexed else separators.spaced(block, line), line)
        for block, line in _blocks(path, skip)
    )


def _parsed(blocks: Iterable[tuple[str, int]]) -> tuple[np.ndarray, list[str]]:
    """Return all the numbers of blocks that come with their first lines, and some of their words."""
    parts: list[np.ndarray] = [np.empty(0, np.int64)]
    sample: list[str] = []
    for block, line in blocks:
        values, words = numerals.parse(block, line)
        sample += words[:: len(words) // (4 if sample else 256) + 1]
        parts.append(values)
    return numerals.joined(parts), sample


def _without_indices(block: str, first_line: int, indices: Iterator[int]) -> str:
    """Drop the `index:` before each value, as llama.cpp's text has it."""
    rows = block.split("\n")
    for at, row in enumerate(rows):
        if row.strip():
            index, _, rows[at] = row.partition(":")
            if index.strip() != str(count := next(indices)) or len(rows[at].split()) != 1:
                raise OvdebugError(
                    f"line {first_line + at} should read '{count}: <value>'. Write every value, in order."
                )
    return "\n".join(rows)


def _opened(path: Path) -> TextIO:
    require_parsable(path.stat().st_size, "text")
    return as_text(path.open("rb"), errors="replace")


def _blocks(path: Path, skip: int) -> Iterator[tuple[str, int]]:
    """Yield the text after `skip` lines, without comments, in blocks that split no word, with their first lines."""
    with _opened(path) as file:
        for _ in range(skip):
            file.readline()
        line, rest = skip + 1, ""
        while block := rest + (more := file.read(_BLOCK)):
            cut = len(block)
            if len(more) == _BLOCK:
                cut = block.rfind("\n") + 1
                if not cut and "#" in block:
                    block += file.readline()
                    cut = len(block)
                cut = cut or max(map(block.rfind, " \t;")) + 1 or block.rfind(",") + 1
                if not cut:
                    raise OvdebugError(f"line {line} has {block[:20]!r}..., which is not a number. Check the file.")
            block, rest = block[:cut], block[cut:]
            yield _COMMENT.sub("", block) if "#" in block or "`" in block else block, line
            line += block.count("\n")


def _split_titles(start: str) -> tuple[list[str], str]:
    """Return the lines before the first that holds values, and the text from there on."""
    lines = start.split("\n")
    filled = [at for at, line in enumerate(lines) if _has_content(line)][: _MAX_TITLES + 1]
    for at, following in zip(filled, [*filled[1:], None], strict=False):
        if not _is_title(_COMMENT.sub("", lines[at]).strip(), "" if following is None else lines[following]):
            first = at - 1 if at and lines[at - 1] == '""' else at  # An empty cell is part of the values.
            return lines[:first], "\n".join(lines[first:]).lstrip()
    return [], start


def _has_content(line: str) -> bool:
    return bool(_COMMENT.sub("", line).strip(' \t,;"'))


def _is_title(line: str, following: str) -> bool:
    """Whether a line is words. One that could be damaged values is not, so that it is refused and not dropped."""
    label = printed.LABEL.match(line)
    if printed.START.match(line, label.end() if label else 0):
        # `shape: [2, 3]` above bare numbers describes them.
        return bool(label and line.endswith("]") and line.count("[") == 1 and re.match(r"\s*[-+.\d]", following))
    words = re.findall(r'[^\s,;"]+', line[:1000])
    if not words or re.match(r"\W?\.?\d", words[0]) or _MISSING.fullmatch(words[0]) or numerals.is_number(words[0]):
        return False
    numbers = [word for word in words if numerals.is_number(word)]
    return 2 * len(numbers) <= len(words) and not (len(words) == 2 and numbers and "." in numbers[0])
