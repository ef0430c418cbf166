"""Lets a result show itself in a notebook, without knowing what renders it."""

from collections.abc import Callable

_renderers: list[Callable[[object], str]] = []


def render_with(renderer: Callable[[object], str]) -> None:
    """Set the function that turns a result into HTML."""
    _renderers[:] = [renderer]


class Displayed:
    """A result that Jupyter renders as HTML."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return _renderers[0](self) if _renderers else None
