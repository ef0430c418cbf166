"""`ovdebug show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ovdebug.cli import options
from ovdebug.cli.console import show_json, show_text
from ovdebug.errors import OvdebugError

_LISTED = 20


def show(
    file: Annotated[Path, typer.Argument(help="A tensor file, a folder of them, or a trace.")],
    name: Annotated[str | None, typer.Option(help="Which tensor of several. In a folder, a pattern.")] = None,
    step: Annotated[int | None, typer.Option(help="Which step of a folder or a trace. Default: the first.")] = None,
    run: Annotated[int, typer.Option(help="Which run of a trace that holds several.")] = 0,
    dtype: options.Dtype = None,
    shape: options.Shape = None,
    flat: Annotated[bool, typer.Option("--flat", help="One line: head, middle and tail.")] = False,
    as_json: options.Json = False,
) -> None:
    """Preview a tensor file, a dump folder or a trace."""
    if file.is_dir():
        _show_folder(file, name, step, run, as_json)
        return
    from ovdebug.formats.registry import read_as
    from ovdebug.tensors.preview import flat_preview, preview

    view = read_as(file, name, dtype, options.parse_shape(shape)).view
    if as_json:
        show_json(preview(view, name or file.name))
    else:
        show_text((flat_preview if flat else preview)(view, name or file.name))


def _show_folder(folder: Path, pattern: str | None, step: int | None, run: int, as_json: bool) -> None:
    from ovdebug.report.traces import entry_text, trace_text
    from ovdebug.tensors.preview import preview
    from ovdebug.text import listing
    from ovdebug.traces.patterns import select
    from ovdebug.traces.trace import Trace

    trace = Trace(folder, run)
    step = trace.steps[0] if step is None else step
    if step not in trace.steps:
        raise OvdebugError(f"{folder} has no step {step}. It has {listing(trace.steps)}.")
    entries = trace.entries(step)
    names = list(entries) if pattern is None else select(pattern, list(entries))
    if as_json:
        tensors: dict[str, Any] = {n: entries[n].statistics or preview(entries[n].open(None).view, n) for n in names}
        show_json({"trace": trace, "step": step, "tensors": tensors})
        return
    if pattern is None:
        show_text(trace_text(trace) + "\n")
    for name in names[: _LISTED if pattern is None else None]:
        show_text(entry_text(step, entries[name], values=pattern is not None and len(names) <= 4))
    if pattern is None and len(names) > _LISTED:
        show_text(f"... and {len(names) - _LISTED} more. Choose with --name PATTERN ('**' for all) and --step N.")
