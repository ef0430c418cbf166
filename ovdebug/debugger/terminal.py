"""Where commands come from: a terminal with history and completion, or a pipe."""

import os
import re
import sys
from collections.abc import Callable, Iterator

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from ovdebug.debugger.breakpoints import KINDS
from ovdebug.debugger.commands import ALIASES, Commands
from ovdebug.errors import OvdebugError, native_reason
from ovdebug.files import as_text
from ovdebug.report.console import say, show_text
from ovdebug.text import counted, visible

PROMPT = "(ovdebug) "


def converse(commands: Commands) -> None:
    """Run commands until `quit` or the end of the input. Neither an error nor Ctrl-C ends it."""
    stepper, reference = commands.stepper, commands.reference
    show_text(
        f"{stepper.export.name} on {stepper.device}: {counted(len(stepper.prompt_ids), 'prompt token')}, "
        f"{counted(len(stepper.layers), 'layer')}.\nReference: {reference.name} ({reference.kind}).\n"
        "`step` reads the prompt, `help` lists the commands."
    )
    read = _terminal(commands) if sys.stdin.isatty() and sys.stdout.isatty() else _pipe()
    while not commands.done:
        try:
            _run(commands, read())
        except EOFError:
            return
        except KeyboardInterrupt:
            show_text(f"\nInterrupted {commands.position}")


def _run(commands: Commands, line: str) -> None:
    try:
        commands.run(line)
    except OvdebugError as error:
        say(f"error: {error}")
    except Exception as error:  # A generation that took minutes to reach is worth more than a traceback.
        if os.environ.get("OVDEBUG_TRACEBACK"):
            raise
        say(f"error: {type(error).__name__}: {native_reason(error)}. Set OVDEBUG_TRACEBACK=1 to see where.")


class _Names(Completer):
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        *words, typed = document.text_before_cursor.lstrip().split(" ")
        words = [ALIASES.get(word, word) for word in words if word]
        if words[:1] == ["print"]:
            # In an expression, the name begins after the last operator or bracket.
            words, typed = ["print"], re.split(r"[^\w.:]", typed)[-1].removeprefix("ref.")
        options = self._options(words)
        # A part from the middle, such as `3.mlp`, finds the names that hold it.
        found = [one for one in options if one.startswith(typed)] or [one for one in options if typed in one]
        return (Completion(one, -len(typed), display=visible(one)) for one in found)

    def _options(self, words: list[str]) -> list[str]:
        match words:
            case [] | ["help"]:
                return list(self._commands.table)
            case ["break"]:
                return list(KINDS)
            case ["print" | "compare" | "assign" | "save" | "layers"] | ["break", "mismatch"]:
                return [*self._commands.timeline.names, *self._commands.timeline.cache_names]
        return []


def _terminal(commands: Commands) -> Callable[[], str]:
    session: PromptSession[str] = PromptSession(
        PROMPT, history=_history(), completer=_Names(commands), complete_while_typing=False
    )

    def read() -> str:
        try:
            return session.prompt()
        except KeyboardInterrupt:
            return ""

    return read


def _history() -> History:
    try:
        path = platformdirs.user_state_path("ovdebug", appauthor=False, ensure_exists=True) / "history"
        path.open("ab").close()
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def _pipe() -> Callable[[], str]:
    script = as_text(open(sys.stdin.fileno(), "rb", closefd=False), errors="replace")  # noqa: SIM115

    def read() -> str:
        if not (line := script.readline()):
            raise EOFError
        if line.strip():
            show_text(PROMPT + line.strip())
        return line

    return read
