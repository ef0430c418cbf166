"""Bounded text for a tensor of any type, rank and size."""

import ast
import inspect
import math
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import executing
import numpy as np

from ovdebug.display import Displayed
from ovdebug.tensors.convert import as_view
from ovdebug.tensors.statistics import Statistics, measure
from ovdebug.tensors.thumbnail import thumbnail
from ovdebug.tensors.view import View, describe
from ovdebug.text import print_text, visible

_MAX_ROWS = 18
_MAX_COLUMNS = 8
_MAX_STRING = 40


@dataclass(frozen=True, slots=True)
class Preview(Displayed):
    """A summary line and some values, taken when the preview was made."""

    name: str | None
    type: str
    shape: tuple[int, ...]
    statistics: Statistics | None
    values: str
    thumbnail: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def summary(self) -> str:
        """Name, type, shape, range, mean, spread and alarms, on one line."""
        name = f"{visible(self.name)}: " if self.name else ""
        statistics = self.statistics or ("" if math.prod(self.shape) else "empty")
        return f"{name}{describe(self.type, self.shape)} {statistics}".rstrip()

    def __str__(self) -> str:
        return f"{self.summary}\n{self.values}"

    __repr__ = __str__


def preview(x: Any, name: str | None = None) -> Preview:
    """Describe a tensor: one summary line, then its values nested by shape and cut on every axis."""
    x, name = _in_order(x, name)
    view = as_view(x)
    shown = text_preview(view, name)
    return replace(shown, thumbnail=thumbnail(view.shape, view.flat)) if shown.statistics and view.size else shown


def text_preview(x: Any, name: str | None = None) -> Preview:
    """Return a preview without the picture for a notebook, which takes another pass over the values."""
    view = as_view(x)
    statistics = None if view.element.kind == "string" else measure(view)
    return Preview(name, view.element.name, view.shape, statistics, _nested_values(view))


def print_tensor(name: str, x: Any) -> None:
    """Print a tensor's preview under a name."""
    print_text(text_preview(*_in_order(x, name)))


def _in_order(x: Any, name: Any) -> tuple[Any, Any]:
    """`preview` and `print_tensor` take a tensor and its name in opposite orders, so each takes both."""
    return (name, x) if isinstance(x, str) and not isinstance(name, str | None) else (x, name)


def print_array(x: Any, name: str = "array") -> None:
    """Print a tensor on one line, as `flat_preview` gives it."""
    print_text(flat_preview(*_in_order(x, name)))


def flat_preview(x: Any, name: str = "array", count: int = 5) -> str:
    """Return `name(size=N): head ... middle ... tail`, with `count` values in each part, or all of a short tensor."""
    view = as_view(x)
    size = view.size
    starts = [0, (size - count) // 2, size - count]
    parts = [range(size)] if size <= 3 * count + 1 else [range(start, start + count) for start in starts]
    values = " ... ".join(" ".join(_cell(view, index) for index in part) for part in parts)
    return f"{visible(name)}(size={size}): {values}".rstrip()


def print_expr(x: Any) -> Any:
    """Print the source text of the argument with its preview, and return the argument."""
    print_text(text_preview(x, _argument_source(inspect.stack(context=0)[1].frame) or "<source unknown>"))
    return x


def format_value(value: Any, digits: int = 4) -> str:
    """Return one value as previews show it: booleans and small integers as numbers, strings quoted."""
    if isinstance(value, str):
        return repr(value if len(value) <= _MAX_STRING else value[:_MAX_STRING] + "...")
    return f"{value:.{digits}g}" if isinstance(value, float) else str(int(value))


def _cell(view: View, index: int) -> str:
    return format_value(view.wide(index, index + 1).item())


def _nested_values(view: View) -> str:
    if not view.size:
        return "[]"
    if not view.shape:
        return _cell(view, 0)
    # The inner axes spend the budget of rows first, so a high rank cuts the outer ones harder.
    shown, rows = [_MAX_COLUMNS], _MAX_ROWS
    for size in reversed(view.shape[:-1]):
        shown.insert(0, min(size, rows, 4 if size > 6 else 6))
        rows //= shown[0]
    picks = [_pick(size, limit) for size, limit in zip(view.shape, shown, strict=True)]

    def cells(axis: int, offset: int) -> Any:
        if axis == len(picks):
            text = _cell(view, offset)
            widths.append(len(text))
            return text
        return [None if i is None else cells(axis + 1, offset * view.shape[axis] + i) for i in picks[axis]]

    def render(node: Any, depth: int) -> str:
        if not isinstance(node, list):
            return "..." if node is None else node.rjust(width)
        gap = " " if depth == len(picks) else "\n" + " " * depth
        return "[" + gap.join(render(child, depth + 1) for child in node) + "]"

    widths: list[int] = []
    tree = cells(0, 0)
    width = 0 if view.element.kind == "string" or len(view.shape) == 1 else max(widths)
    return render(tree, 1)


def _pick(size: int, limit: int) -> list[int | None]:
    if size <= limit:
        return list(range(size))
    return [*range((limit + 1) // 2), None, *range(size - limit // 2, size)]


def _argument_source(caller: FrameType) -> str | None:
    running = executing.Source.executing(caller)
    if not isinstance(call := running.node, ast.Call) or len(call.args) + len(call.keywords) != 1:
        return None
    argument = call.args[0] if call.args else call.keywords[0].value
    return " ".join((ast.get_source_segment(running.source.text, argument) or "").split())
