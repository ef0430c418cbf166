"""`ovdebug cache`."""

from typing import Annotated

import typer

from ovdebug.cli import options
from ovdebug.report.console import show_json, show_text


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove the kept references. Exports stay.")] = False,
    as_json: options.Json = False,
) -> None:
    """List or remove the reference results that are kept."""
    from ovdebug import kept
    from ovdebug.report.cache import cache_document, cache_text

    removed = kept.clear() if clear else None
    document = cache_document(removed)
    show_json(document) if as_json else show_text(cache_text(document))
