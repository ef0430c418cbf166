"""Laying text out: tables, and wrapped lines."""

import textwrap
from collections.abc import Sequence

from ovdebug.text import visible

_WIDTH = 110


def table(rows: Sequence[Sequence[object]], align: str = "") -> str:
    """Lay out rows. `align` has a `>` for each column that is flush right."""
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = align.ljust(len(widths), "<")
    lines = ("  ".join(f"{c:{side}{w}}" for c, side, w in zip(row, sides, widths, strict=True)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        visible(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
