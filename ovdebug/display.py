"""Lets a result show itself, as text or in a notebook, without knowing what renders it."""

from collections.abc import Callable
from typing import Any

_renderers: dict[str, Callable[[object], Any]] = {}


def render_with(**renderers: Callable[[object], Any]) -> None:
    """Set the functions that turn a result into `html`, `text`, `words` or `python`, and `check`'s into text."""
    _renderers.update(renderers)


def rendered(form: str, result: object) -> Any:
    return _renderers[form](result)


class Displayed:
    """A result that Jupyter renders as HTML."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return rendered("html", self)
