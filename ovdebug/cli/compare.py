"""`ovdebug compare`."""

from pathlib import Path
from typing import Annotated

import typer

from ovdebug.cli import options, pages
from ovdebug.errors import OvdebugError
from ovdebug.report.console import show_json, show_text


def compare(
    actual: Annotated[Path, typer.Argument(help="The file, folder or trace under test.")],
    expected: Annotated[Path, typer.Argument(help="Its reference.")],
    name: Annotated[str | None, typer.Option(help="Which tensor of several. In folders, a pattern.")] = None,
    dtype: options.Dtype = None,
    shape: options.Shape = None,
    layout: options.Layout = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    name_map: options.NameMap = None,
    partial: options.Partial = False,
    everything: Annotated[bool, typer.Option("--all", help="Show every layer and step.")] = False,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Compare two tensor files, folders or traces."""
    for path in (actual, expected):
        if not path.exists():
            raise OvdebugError(f"Cannot read {path}: No such file or directory. Check the path.")
    from ovdebug.formats.registry import holds_several

    several = (holds_several(path, dtype is not None) for path in (actual, expected))
    if actual.is_dir() or expected.is_dir() or (name is None and all(several)):
        options.refuse_file_options(None if actual.is_dir() or expected.is_dir() else dtype, shape, layout)
        from ovdebug.report.traces import diff_text
        from ovdebug.traces.diff import diff

        names = options.parse_name_map(name_map)
        found = diff(actual, expected, only=name, names=names, rtol=rtol, atol=atol, partial=partial, dtype=dtype)
        show_json(found) if as_json else show_text(diff_text(found, everything))
        if html:
            pages.write_diff(html, found)
        raise typer.Exit(0 if found else 1)
    from ovdebug.checks.files import compare_files

    described = dtype, options.parse_shape(shape), options.parse_layout(layout)
    result = compare_files(actual, expected, name, *described, rtol=rtol, atol=atol)
    if not result.size:
        raise OvdebugError(f"{actual} and {expected} hold no values, so nothing was compared.")
    show_json(result) if as_json else show_text(result)
    if html:
        pages.write_files(html, result, (actual, expected), name, *described)
    raise typer.Exit(0 if result else 1)
