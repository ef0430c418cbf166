"""`ovdebug recipe`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ovdebug.cli import options
from ovdebug.errors import OvdebugError
from ovdebug.files import write_text
from ovdebug.report.console import progress, show_json, show_text
from ovdebug.shell import command_line


def recipe(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A 4-bit export, or a Hugging Face id to export once.")],
    output: Annotated[Path, typer.Option(metavar="FILE.py", help="Where to write the winner's script.")],
    reference: Annotated[
        str | None, typer.Option(metavar="REF", help="The original model: a Hugging Face id or folder.")
    ] = None,
    budget: Annotated[float, typer.Option(metavar="PERCENT", help="By how many percent the model may grow.")] = 7.0,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="One prompt a line. Every third is kept unseen, to measure on.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="How to export a Hugging Face id: int4 (default).")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find which weights of a 4-bit model are worth 8 bits."""
    _check_output(output)
    texts = None if prompts is None else options.read_prompts(prompts)

    from ovdebug.recipe.search import find_recipe
    from ovdebug.report.documents import plain
    from ovdebug.report.recipes import recipe_text

    with progress() as doing:
        found = find_recipe(model, reference, budget=budget, prompts=texts, weights=weights, progress=doing)
    if found.script:
        write_text(output, found.script)
    if as_json:
        show_json(plain(found) | {"output": output if found.script else None})
    else:
        outcome = f"Wrote {output}. Build the model with: {command_line(['python', output, 'FOLDER'])}"
        show_text(f"{recipe_text(found)}\n\n{outcome if found.script else 'Nothing was written.'}")
    raise typer.Exit(0 if found.script else 1)


def _check_output(output: Path) -> None:
    """Refuse now what would fail after minutes of work."""
    if output.suffix != ".py" or output.is_dir():
        raise OvdebugError(f"--output names the Python script to write, not {output}. Give a name such as recipe.py.")
    # Python imports from a script's folder first.
    if output.stem in ("nncf", "numpy", "openvino", "optimum", "torch"):
        raise OvdebugError(f"A script called {output.name} would hide the package that it needs. Choose another name.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OvdebugError(f"Cannot write {output}: {folder} is not a writable folder. Choose another place.")
