"""Lets a result show itself in a notebook."""


class Displayed:
    """A result that Jupyter renders as HTML."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        # Jupyter asks the object itself, so this one import points up the layers. It runs only when Jupyter asks.
        from ovdebug.report.html.notebook import fragment

        return fragment(self)
