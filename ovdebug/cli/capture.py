"""`ovdebug capture`."""

import atexit
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ovdebug.cli import options
from ovdebug.cli.elsewhere import rerun
from ovdebug.errors import OvdebugError
from ovdebug.releases.processes import ending
from ovdebug.report.console import say
from ovdebug.text import counted

if TYPE_CHECKING:
    from ovdebug.traces.event import Hook

# What follows CASE and SCRIPT belongs to the script, also where it looks like one of our options.
SETTINGS = {"allow_interspersed_args": False}


class HandOver(BaseException):
    """Leaves the command line with the function that takes over the process, so that nothing of ours catches for it."""


def capture(
    case: Annotated[Path, typer.Argument(metavar="CASE", help="A new folder for the case.")],
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script that uses openvino_genai.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...", help="The script's own.")] = None,
    tap: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Layers to show. Repeatable.")] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Print the values of inputs, layers and logits.")] = False,
    record: Annotated[Path | None, typer.Option(metavar="DIR", help="Record a trace: every layer, or --tap's.")] = None,
    release: options.Release = None,
    python: options.Python = None,
) -> None:
    """Run a script unchanged, and write its pipelines, calls and results to a case for `diagnose`.

    The exit status is the script's. Give ovdebug's options before CASE.
    """
    from ovdebug.cases.capture import Capture
    from ovdebug.cases.folder import CaseWriter
    from ovdebug.cases.script import run_script
    from ovdebug.traces.hooks import PrintHook
    from ovdebug.traces.patterns import EVERY_LAYER
    from ovdebug.traces.recorder import record as recording

    if not Path(script).is_file():
        cause = "Give ovdebug's options before CASE" if script.startswith("-") else "Give CASE, then the script's path"
        raise OvdebugError(f"There is no script {script}. {cause}: ovdebug capture --tap PATTERN CASE app.py.")
    if (status := rerun(release, python, with_genai=True)) is not None:
        raise typer.Exit(_as_a_shell_shows_it(status, script))
    stack, hooks = ExitStack(), list["Hook"]()
    if preview or (tap and not record):
        hooks.append(PrintHook(None if preview else tap, values=preview, file=sys.stderr))
    if record:
        hooks.append(stack.enter_context(recording(record.absolute())))
    captured = Capture(CaseWriter(case, script), tap or (EVERY_LAYER if record else ()), hooks)

    def finish() -> None:
        captured.close()
        try:
            stack.close()
        except OvdebugError as error:
            say(f"ovdebug: {error}")
        counts = f"{counted(captured.pipelines, 'pipeline')}, {counted(captured.calls, 'call')}"
        if captured.failure:
            say(f"ovdebug: {case} is incomplete. It has only what came before the failure ({counts}).")
        elif captured.pipelines:
            say(f"ovdebug: wrote {case} ({counts}). It holds the prompts and replies. Next: ovdebug diagnose {case}")
        else:
            say(f"ovdebug: {script} built no GenAI pipeline in its own process, so {case} is empty.")

    # The script's threads and exit handlers may still generate after its last line.
    atexit.register(finish)
    raise HandOver(partial(run_script, script, arguments or [], captured.listen))


def _as_a_shell_shows_it(status: int, script: str) -> int:
    if status < 0:
        say(f"ovdebug: {script} died of {ending(status)}. The case has what it did until then.")
    return 128 - status if status < 0 else status
