"""What the commas of a text mean: they may part values, mark decimals or group thousands."""

import re
from dataclasses import dataclass

from ovdebug.errors import OvdebugError

_DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?\d+,\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|(\.\d{3})+,\d+)")
# No program prints the integers 05 or -0.
_SURELY_DECIMAL = re.compile(r",0\d|-0,\d")
_QUOTED = re.compile(r'"([^"\n]*)"')
_POINTED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_EMPTY_CELL = re.compile(r"[,\n],[^,\n]")
# How a table of one column marks an empty cell.
_EMPTY_LINE_CELL = re.compile(r'^""\n(?=[^"\s]|"[^"])', re.MULTILINE)
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}[\xa0\u202f\u2009]\d{3}(?!\d)")
_UNGROUP = "which may have its thousands grouped. Save it without grouping, and with decimal points."


@dataclass(slots=True)
class Separators:
    """Turns the separators of a text into spaces, a block at a time. The first block with a comma sets its meaning."""

    decimal_comma: bool | None = None
    # Set where the commas were taken to part values although they could be read otherwise.
    doubt: str | None = None
    _tail: str | None = None

    def spaced(self, block: str, first_line: int) -> str:
        if not block.isascii() and (match := _SPACED_THOUSANDS.search(block)):
            raise OvdebugError(f"{_at(block, match[0], first_line)}, {_UNGROUP}")
        if '""' in block and (match := _EMPTY_LINE_CELL.search(block)):
            raise _empty_cell(first_line + block.count("\n", 0, match.start()))
        if '"' in block and ";" not in block:
            block = _without_quoted_commas(block, first_line)
        if self._tail is None and ";" in block and "," not in block:
            _refuse_grouping_points(block, first_line)
        if "," in block and self.decimal_comma is None:
            self._decide(block, first_line)
        if self.decimal_comma:
            if match := re.search(r"\d{0,20}\.\d*", block) if "." in block else None:
                raise OvdebugError(
                    f"{_at(block, match[0], first_line)}, but other numbers have decimal commas. Use one mark for all."
                )
            block = block.replace(",", ".")
        block = block.replace(";", ",").replace('"', " ")
        if "," in block:
            self._require_cells(block, first_line)
        self._tail = block[-16:]
        return block.replace(",", " ")

    def _decide(self, block: str, first_line: int) -> None:
        self.decimal_comma = False
        words = re.split(r'[\s;"]+', block.strip())
        joint = [word for word in words if "," in word]
        if not all(_DECIMAL_COMMA.fullmatch(word) or _GROUPED.fullmatch(word) for word in joint):
            return
        could_be_decimal = "." not in block and all(map(_DECIMAL_COMMA.fullmatch, joint))
        in_cells = ";" in block or '"' in block or ("\t" in block and len(joint) > 1)
        cells_are_single = not re.search(r"\d +[-+]?\d" + (r"|\d\t+[-+]?\d" if ";" in block else ""), block)
        if could_be_decimal and (cells_are_single if in_cells else _SURELY_DECIMAL.search(block)):
            self.decimal_comma = True
            return
        is_table = not in_cells and len(joint) == len(words) and len({word.count(",") for word in joint}) == 1
        if is_table and (len(words) == 1 or not (could_be_decimal or "." in block or _SURELY_DECIMAL.search(block))):
            return
        self.doubt = (
            f"{_at(block, joint[0], first_line)}, which may be one number or several. "
            "Give --shape, or save it with decimal points, no grouping and a space between values."
        )

    def _require_cells(self, block: str, first_line: int) -> None:
        """Refuse a gap in a row, which would move every later value. Empty cells at its end move nothing."""
        tail, rows = (part.replace(" ", "").replace("\t", "") for part in (self._tail or "\n", block))
        rows = tail[-1:] + rows
        if (",," in rows or "\n," in rows) and (match := _EMPTY_CELL.search(rows)):
            raise _empty_cell(first_line + rows.count("\n", len(tail[-1:]), match.end()))


def _without_quoted_commas(block: str, first_line: int) -> str:
    """A comma within a quoted cell belongs to its number."""
    cells = [cell.strip() for cell in _QUOTED.findall(block) if "," in cell]
    if not cells:
        return block
    if "." in block or all(map(_GROUPED.fullmatch, cells)) or not all(map(_DECIMAL_COMMA.fullmatch, cells)):
        raise OvdebugError(f"{_at(block, cells[0], first_line)}, {_UNGROUP}")
    return _QUOTED.sub(lambda cell: cell[0].replace(",", "."), block)


def _refuse_grouping_points(block: str, first_line: int) -> None:
    """Where semicolons part the cells, `504;16.376` is how a spreadsheet writes two whole numbers."""
    words = re.findall(r'[^\s;"]+', block)
    pointed = [word for word in words if "." in word]
    if 0 < len(pointed) < len(words) and all(map(_POINTED.fullmatch, pointed)):
        raise OvdebugError(f"{_at(block, pointed[0], first_line)}, {_UNGROUP}")


def _empty_cell(line: int) -> OvdebugError:
    return OvdebugError(f"line {line} has an empty cell before a value. Fill it in, with nan if need be.")


def _at(block: str, word: str, first_line: int) -> str:
    line = first_line + block.count("\n", 0, block.index(word))
    return f"line {line} has {word[:40]!r}"
