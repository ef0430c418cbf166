"""`ovdebug capture`."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ovdebug.cli import options
from ovdebug.cli.elsewhere import rerun
from ovdebug.errors import OvdebugError
from ovdebug.releases.processes import ending
from ovdebug.report.console import say
from ovdebug.shell import command_line
from ovdebug.text import counted

if TYPE_CHECKING:
    from ovdebug.traces.event import Hook

# What follows CASE and SCRIPT belongs to the script, also where it looks like one of our options.
SETTINGS = {"allow_interspersed_args": False}


class HandOver(BaseException):
    """Leaves the command line with the function that takes over the process, so that nothing of ours catches for it."""


def capture(
    case: Annotated[Path, typer.Argument(metavar="CASE", help="A new folder for the case.")],
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script that uses OpenVINO, or -m MODULE.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...", help="The script's own.")] = None,
    tap: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Layers to show. Repeatable.")] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Print values of inputs, layers and logits.")] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Record a trace of every layer, or of --tap.")
    ] = None,
    release: options.Release = None,
    python: options.Python = None,
) -> None:
    """Run a script unchanged, and record its calls for `diagnose`.

    The exit status is the script's. Give ovdebug's options before CASE.
    """
    from ovdebug.cases.capture import Capture
    from ovdebug.cases.endings import watch_ending
    from ovdebug.cases.folder import PROCESSES, CaseWriter
    from ovdebug.cases.script import has_module, run_module, run_script
    from ovdebug.traces.hooks import PrintHook
    from ovdebug.traces.patterns import EVERY_LAYER
    from ovdebug.traces.recorder import record as recording

    run: Callable[[str, Sequence[str]], None] = run_script
    given = arguments or []
    if script == "-m":
        run, script, given = run_module, next(iter(given), ""), given[1:]
        if not has_module(script):
            raise OvdebugError(f"There is no module {script!r}. Give what follows `python -m`, in the same folder.")
    elif not Path(script).is_file():
        cause = "Give ovdebug's options before CASE" if script.startswith("-") else "Give CASE, then the script's path"
        raise OvdebugError(f"There is no script {script}. {cause}: ovdebug capture --tap PATTERN CASE app.py.")
    if (status := rerun(release, python, with_genai=True)) is not None:
        raise typer.Exit(_as_a_shell_shows_it(status, script))
    stack, hooks = ExitStack(), list["Hook"]()
    if preview or (tap and not record):
        hooks.append(PrintHook(None if preview else tap, values=preview, file=sys.stderr))
    if record:
        hooks.append(stack.enter_context(recording(record.absolute())))
    writer = CaseWriter(case, script)
    listeners = Capture(tap or (EVERY_LAYER if record else ()), hooks)
    captured = stack.enter_context(listeners.into(writer))
    stack.callback(listeners.close)
    watch_ending(writer.folder)
    process = os.getpid()

    def finish() -> None:
        if os.getpid() != process:
            return listeners.finish()
        try:
            stack.close()
        except OvdebugError as error:
            say(f"ovdebug: {error}")
        children = len([*writer.folder.glob(f"{PROCESSES}/*")])
        counts = [f"{counted(captured.pipelines, 'pipeline')}, {counted(captured.calls, 'call')}"] * bool(
            captured.pipelines or not children
        )
        held = "; ".join([*counts, *[f"{children} child process{'es' * (children > 1)}"] * bool(children)])
        if captured.failure:
            say(f"ovdebug: {case} is incomplete. It has only what came before the failure ({held}).")
        elif any(writer.folder.glob("unheard-*")):
            why = "A child process used OpenVINO, but its Python cannot run ovdebug. Install ovdebug there."
            say(f"ovdebug: {case} is incomplete ({held}). {why}")
        elif captured.calls or children:
            following = command_line(["ovdebug", "diagnose", case])
            say(f"ovdebug: wrote {case} ({held}). It holds the prompts and replies. Next: {following}")
        else:
            why = _why_nothing(captured.pipelines)
            with suppress(OvdebugError):
                writer.note(empty=why)
            say(f"ovdebug: {case} is empty: no model was seen to run. {why}")

    # The script's threads and exit handlers may still generate after its last line.
    atexit.register(finish)
    raise HandOver(partial(run, script, given))


def _why_nothing(built: int) -> str:
    if built:
        return "The script built a model, and ended before it used it."
    if getattr(sys, "last_value", None):
        return "The script failed before it built a model."
    if "openvino" in sys.modules:
        return "The script imported OpenVINO, but compiled no model. Check the arguments that it needs."
    return (
        "The script did not import OpenVINO, and nor did a Python that it started with its own environment. "
        "If it calls a server or a program in another language, give its reply to `diagnose --reply`."
    )


def _as_a_shell_shows_it(status: int, script: str) -> int:
    if status < 0:
        say(f"ovdebug: {script} died of {ending(status)}. The case has what it did until then.")
    return 128 - status if status < 0 else status
