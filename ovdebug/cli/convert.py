"""`ovdebug convert`."""

from pathlib import Path
from typing import Annotated

import typer

from ovdebug.cli import options
from ovdebug.report.console import show_json, show_text


def convert(
    source: Annotated[Path, typer.Argument(help="A tensor file of any format.")],
    target: Annotated[Path, typer.Argument(help="The file to write: .npy, .npz, .safetensors, .bin, .txt or .csv.")],
    name: Annotated[str | None, typer.Option(help="Which tensor of several. Default: all.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="Type of raw bytes, or type to convert to.")] = None,
    shape: options.Shape = None,
    layout: options.Layout = None,
    as_json: options.Json = False,
) -> None:
    """Write a tensor file in another format."""
    from ovdebug.formats.conversion import convert_file

    result = convert_file(source, target, name, dtype, options.parse_shape(shape), options.parse_layout(layout))
    show_json(result) if as_json else show_text(result)
