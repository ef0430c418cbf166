"""The command line: parse arguments, call the library, show the result."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from ovdebug import __version__, telemetry
from ovdebug.cli import (
    cache,
    capture,
    check,
    compare,
    convert,
    debug,
    diagnose,
    env,
    explain,
    layers,
    recipe,
    run,
    show,
    tokens,
)
from ovdebug.cli.help import GroupedCommand
from ovdebug.cli.streams import outlive_readers
from ovdebug.errors import OvdebugError, OvdebugWarning, native_reason
from ovdebug.files import advice_on
from ovdebug.report.console import say, show_text
from ovdebug.signals import repeating_dropped_signals

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings=capture.SETTINGS)(capture.capture)
for command in (
    diagnose.diagnose,
    explain.explain,
    check.check,
    diagnose.bisect,
    recipe.recipe,
    run.run,
    debug.debug,
    layers.layers,
    tokens.tokens,
    show.show,
    compare.compare,
    convert.convert,
    env.env,
    cache.cache,
):
    app.command(cls=GroupedCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        show_text(f"ovdebug {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A debugger for OpenVINO GenAI. Start with `ovdebug capture case app.py`, then `ovdebug diagnose case`.

    Exit status: 0 fine, 1 a fault was found or not all was compared, 2 could not run.
    """


def main() -> None:
    """Run the command line. Whatever stops it gives one message and exit status 2, so that 1 always is a result."""
    telemetry.opt_out()
    outlive_readers()
    streams = {stream: stream.errors for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)}
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")
    show_warning = warnings.showwarning

    def show_note(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, OvdebugWarning):
            say(f"note: {message}")
        else:
            show_warning(message, category, *args, **kwargs)

    warnings.showwarning = show_note
    try:
        with repeating_dropped_signals():
            app(prog_name="ovdebug", windows_expand_args=False)
        return
    except KeyboardInterrupt:
        sys.exit(130)
    except capture.HandOver as request:
        [take_over] = request.args
    except Exception as error:
        if os.environ.get("OVDEBUG_TRACEBACK"):
            raise
        advice = advice_on(error) or "Set OVDEBUG_TRACEBACK=1 to see where."
        unexpected = f"{type(error).__name__}: {native_reason(error)}. {advice}"
        say(f"error: {error if isinstance(error, OvdebugError) else unexpected}")
        sys.exit(2)
    for stream, errors in streams.items():
        stream.reconfigure(errors=errors)
    take_over()
