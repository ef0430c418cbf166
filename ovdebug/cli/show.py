"""`ovdebug show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ovdebug.cli import options
from ovdebug.errors import OvdebugError
from ovdebug.report.console import show_json, show_text

_LISTED = 20


def show(
    file: Annotated[Path, typer.Argument(help="A tensor file, a folder of them, or a trace.")],
    name: Annotated[str | None, typer.Option(help="Which tensor of several. In a folder, a pattern.")] = None,
    step: Annotated[int | None, typer.Option(help="Which step of a folder or a trace. Default: the first.")] = None,
    run: Annotated[int, typer.Option(help="Which run of a trace that holds several.")] = 0,
    dtype: options.Dtype = None,
    shape: options.Shape = None,
    layout: options.Layout = None,
    flat: Annotated[bool, typer.Option("--flat", help="One line: head, middle and tail.")] = False,
    as_json: options.Json = False,
) -> None:
    """Preview a tensor file, a dump folder or a trace."""
    from ovdebug.formats.registry import holds_several, read_as
    from ovdebug.tensors.preview import flat_preview, text_preview

    if file.is_dir() or ((name is None or "*" in name or step is not None) and holds_several(file, dtype is not None)):
        options.refuse_file_options(dtype, shape, layout)
        _show_folder(file, name, step, run, as_json)
        return
    view = read_as(file, name, dtype, options.parse_shape(shape), options.parse_layout(layout)).view
    if as_json:
        show_json(text_preview(view, name or file.name))
    else:
        show_text((flat_preview if flat else text_preview)(view, name or file.name))


def _show_folder(folder: Path, pattern: str | None, step: int | None, run: int, as_json: bool) -> None:
    from ovdebug.formats.stored import UndecodableError, UntypedError
    from ovdebug.report.traces import entry_text, trace_text
    from ovdebug.tensors.preview import text_preview
    from ovdebug.text import listing, visible
    from ovdebug.traces.patterns import select
    from ovdebug.traces.trace import Trace

    trace = Trace(folder, run)
    step = trace.steps[0] if step is None else step
    if step not in trace.steps:
        raise OvdebugError(f"{folder} has no step {step}. It has {listing(trace.steps)}.")
    entries = trace.entries(step)
    names = list(entries) if pattern is None else select(pattern, list(entries))
    if as_json:
        tensors: dict[str, Any] = {}
        for name in names:
            try:
                tensors[name] = entries[name].statistics or text_preview(entries[name].open(None).view, name)
            except (UndecodableError, UntypedError) as error:
                tensors[name] = {"unread": str(error)}
        show_json({"trace": trace, "step": step, "tensors": tensors})
        return
    if pattern is None:
        show_text(trace_text(trace) + "\n")
    for name in names[: _LISTED if pattern is None else None]:
        try:
            show_text(entry_text(step, entries[name], values=pattern is not None and len(names) <= 4))
        except (UndecodableError, UntypedError) as error:
            # Such files are part of a healthy dump, and must not hide the others.
            if len(names) == 1:
                raise
            show_text(f"step {step} {visible(name)}: {error}")
    if pattern is None and len(names) > _LISTED:
        show_text(f"... and {len(names) - _LISTED} more. Choose with --name PATTERN ('**' for all) and --step N.")
