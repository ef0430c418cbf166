"""Tables as pandas writes them: a row of column names, a column of row numbers, and an empty cell for NaN."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.formats import numerals

_SAMPLED_LINES = 20
_LONGEST_LINE = 1 << 23
_LONGEST_CELL = 200
_SETTLE = "Give --shape, or save it as .npy."
_FRACTION = re.compile(r"|[-+]?(\d*\.\d+|\d+\.|\d+(?=e))(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """One way to read a file. `doubt` says what it takes for granted that the file does not show.

    An `unlikely` reading is taken only where the number of values that is wanted calls for it.
    """

    delimiter: str
    header: bool
    index: bool
    doubt: str | None = None
    unlikely: bool = False

    def lines(self, file: Iterable[str]) -> Iterator[str]:
        """Yield each line's values with spaces between them. A line without any stays, so that numbers hold."""
        rows, width = csv.reader(file, delimiter=self.delimiter), None
        for row in rows:
            is_first, width = width is None, width or len(row) or None
            if row and len(row) != width:
                raise OvdebugError(f"line {rows.line_num} has {len(row)} cells, and the first has {width}. Correct it.")
            cells = [] if is_first and self.header else [cell.strip() or "nan" for cell in row[self.index :]]
            if self.delimiter == ";":
                cells = [cell.replace(",", ".") for cell in cells]
            if odd := next((cell for cell in cells if " " in cell), None):
                raise OvdebugError(f"line {rows.line_num} has {odd[:40]!r}, which is not a number. Correct it.")
            yield " ".join(cells) + "\n"


def as_table(path: Path, file: TextIO) -> Table | None:
    """Return how to read a file as a table, or None if it is plain values in rows."""
    lines = [line.rstrip("\n") for line in islice(iter(lambda: file.readline(_LONGEST_LINE), ""), _SAMPLED_LINES)]
    lines = [line for line in lines if line.strip()]
    if len(lines) < 2 or any(len(line) == _LONGEST_LINE or re.search("[#[{`]", line) for line in lines):
        return None
    is_csv = path.suffix.lower() in (".csv", ".tsv")
    spaced = is_csv and _counts(lines[0].split()) and " " in lines[0].strip()
    delimiter = next((one for one in ";\t," if one in lines[0]), " " if spaced else ",")
    if any(len(cell) > _LONGEST_CELL for line in lines for cell in line.split(delimiter)):
        return None
    first, *body = ([cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter))
    if not body or any(len(row) != len(first) for row in body):
        return None
    width = len(first)
    if any(first) and not first[0] and (_counts(first[1:]) or not any(map(numerals.is_number, first[1:]))):
        return Table(delimiter, True, True)
    if _counts(first) and width > 1 and _are_fractions(body) and (is_csv or delimiter != "\t"):
        return Table(delimiter, True, False)
    if _counts(first) and is_csv:
        said = f"its first line, {lines[0][:30]!r}, may be values or pandas' column names"
        # A column of whole numbers may well begin with 0.
        return Table(delimiter, True, False, said, unlikely=width == 1 and not _are_fractions(body))
    if is_csv and width > 2 and _are_consecutive(first) and _are_fractions(body):
        return Table(delimiter, True, False, "its first line may be values or pandas' column names", unlikely=True)
    named = not any(map(numerals.is_number, " ".join(first).replace(",", " ").split())) or (
        width > 1 and not any(numerals.is_number(cell.replace(",", ".")) for cell in first)
    )
    named &= any(first)
    rows = body if named else [first, *body]
    if is_csv and width > 1 < len(rows) and _counts([x[0] for x in rows]) and _are_fractions(x[1:] for x in rows):
        return Table(delimiter, named, True, "its first column may be values or pandas' row numbers")
    is_numbered = is_csv and width > 1 and len(rows) > 2 and _are_consecutive([x[0] for x in rows])
    if is_numbered and all(map(all, rows)) and (rows[0][0] == "0" or _are_fractions(x[1:] for x in rows)):
        return Table(delimiter, named, True, "its first column may be values or pandas' row numbers", unlikely=True)
    if width == 1 and not is_csv:
        return None
    if not any(row[-1] for row in [first, *body]):
        # Where every row ends in a separator, that is a habit, which needs no warning.
        return Table(delimiter, named, False, "", unlikely=True) if is_csv and all(x[0] for x in body) else None
    gap = re.compile(rf'(^|{delimiter}) *("")? *{delimiter}|{delimiter} *$|^""$' if named else f"{delimiter} *$")
    if not (any(map(gap.search, lines)) or any(map(gap.search, file))):
        return None
    if named and is_csv:
        return Table(delimiter, True, False)
    return Table(delimiter, named, False, "some rows end in an empty cell, which may be NaN or no value")


def refuse_or_warn(path: Path, table: Table) -> None:
    """Of a reading that nothing settles."""
    if not table.unlikely:
        raise OvdebugError(f"{table.doubt}. {_SETTLE}")
    if table.doubt:
        warnings.warn(f"{path}: {table.doubt}. All was read as values. {_SETTLE}", OvdebugWarning, stacklevel=2)


def _are_consecutive(cells: list[str]) -> bool:
    return cells[0].isdecimal() and cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def _counts(cells: list[str]) -> bool:
    return cells == [str(number) for number in range(len(cells))]


def _are_fractions(rows: Iterable[list[str]]) -> bool:
    """Whether every cell is spelt as Python spells a float, which a column's or a row's number never is."""
    return all(_FRACTION.fullmatch(cell.replace(",", ".")) for row in rows for cell in row)
