"""Numbers as text: separated by whitespace, or by commas on one line."""

from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.tensors.view import View


def read(path: Path, wanted: Wanted) -> Stored:
    """Read a flat list of numbers. Whole numbers stay exact."""
    words = path.read_text(encoding="utf-8-sig", errors="replace").replace(",", " ").split()
    if not words:
        raise OvdebugError("it holds no numbers. Write the reference again.")
    for dtype in (np.int64, np.uint64, np.float64):
        try:
            return Stored(View.of_array(np.array(words, dtype=dtype)), has_shape=False, has_type=False)
        except (ValueError, OverflowError) as error:
            reason = error
    raise OvdebugError(f"{reason}. A text tensor holds numbers only.")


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
