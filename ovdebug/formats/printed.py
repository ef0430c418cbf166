"""A pasted `print(array)`, `tensor([...])`, Python list or C initialiser. Its brackets give its shape."""

import re

from ovdebug.errors import OvdebugError
from ovdebug.formats import numerals
from ovdebug.formats.buffers import MAX_RANK, reshaped
from ovdebug.formats.stored import Stored
from ovdebug.tensors.view import View

_CALL = r"(?:\w{1,9}\.)?(?:array|tensor)\("
LABEL = re.compile(r"[^\W\d][\w .]{0,80}[=:][ \t]*")
START = re.compile(rf"{_CALL}|[\[{{][\s\[{{]*(?:[-+.\d\]}}]|$|(?i:nan|inf|true|false)\b|np\.|{_CALL})")
# What stands around the values: the calls, and arguments such as dtype=float32 or grad_fn=<AddBackward0>.
_WRAPPING = re.compile(rf"\b{_CALL}|\bnp\.\w{{1,12}}\(|\b(?:dtype|device|grad_fn|requires_grad)=[^\s,)]+|\)")
_BRACKETS = re.compile(r"([\[\]{}])")
_PIECE = 1 << 16


def parse(text: str, first_line: int = 1) -> Stored:
    """Read one printed tensor, or several of one shape, which are stacked."""
    text = _WRAPPING.sub(" ", numerals.respelled(text)).replace(",", " ").replace(";", " ")
    flat, parts, sample = _BRACKETS.sub(" ", text), [], []
    start, line = 0, first_line
    while start < len(flat):
        gap = re.compile(r"\s").search(flat, start + _PIECE)
        piece = flat[start : gap.end() if gap else len(flat)]
        values, words = numerals.parse(piece, line)
        parts.append(values)
        sample += words[:: len(words) // (4 if start else 256) + 1]
        start, line = start + len(piece), line + piece.count("\n")
    if not any(part.size for part in parts):
        raise OvdebugError("it holds no numbers. Write the reference again.")
    view = reshaped(View.of_array(numerals.joined(parts)), _shape(text, first_line))
    rounding = numerals.rounding_of(sample) if view.element.kind == "float" else None
    # A list of numbers is how people type any flat tensor, so only nesting counts as a shape.
    return Stored(view, has_shape=len(view.shape) > 1, has_type=False, rounding=rounding)


def _shape(text: str, line: int) -> tuple[int, ...]:
    lengths: dict[int, int] = {}
    open_lists = [0]
    value_depth = None
    for piece in _BRACKETS.split(text):
        depth = len(open_lists) - 1
        if piece in ("[", "{") and depth < MAX_RANK:
            open_lists[-1] += 1
            open_lists.append(0)
        elif piece in ("]", "}") and depth:
            if lengths.setdefault(depth, length := open_lists.pop()) != length:
                raise OvdebugError(
                    f"the list that ends in line {line} has {length} items, but those before it have "
                    f"{lengths[depth]}. A tensor's rows are equally long: paste it again."
                )
        elif count := len(piece.split()):
            if _BRACKETS.match(piece) or value_depth not in (None, depth):
                raise OvdebugError(f"the brackets from line {line} on do not nest like a tensor's. Paste it again.")
            value_depth = depth
            open_lists[-1] += count
        line += piece.count("\n")
    if len(open_lists) > 1:
        raise OvdebugError("it is cut short: a bracket is never closed. Paste the whole print.")
    return (*open_lists[: open_lists[0] > 1], *(lengths[depth] for depth in sorted(lengths)))
