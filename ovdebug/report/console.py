"""Results go to stdout and everything else to stderr. Colour and spinners appear only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from ovdebug.text import Told, print_text, visible

_STYLES = {
    r"MISMATCH|!! .*|(?m:^error:)": "bold red",
    r"(?m:^match\b|^Healthy\b)|(?<=: )match\b|\bconfirmed\b(?<!not confirmed)": "bold green",
    r"(?m:^ *(Whose fault|What to do|Evidence|Fixed):)": "bold",
    r"(?m:^note:|^Incomplete\b)|>>>": "bold yellow",
}


def show_text(text: object, stream: TextIO | None = None) -> None:
    """Print a result. Nothing in it is read as markup, and control characters are shown, not obeyed."""
    stream = stream or sys.stdout
    safe = visible(str(text), keep="\n\t")
    if not stream.isatty():
        print_text(safe, stream)
        stream.flush()
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(safe)
    for pattern, style in _STYLES.items():
        styled.highlight_regex(pattern, style)
    Console(file=stream).print(styled, soft_wrap=True)


def say(text: object) -> None:
    """Print a note or an error."""
    show_text(text, sys.stderr)


def show_json(document: Any) -> None:
    """Print one strict JSON document."""
    from ovdebug.report.documents import dumps

    print(dumps(document), flush=True)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that says what is being done: a spinner on a terminal, else a line each time."""
    if not sys.stderr.isatty():
        yield lambda line: say(line if isinstance(line, Told) else f"{line} ...")
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting")

        def show(line: str) -> None:
            if isinstance(line, Told):
                bar.console.print(visible(line), markup=False, highlight=False, emoji=False)
            else:
                bar.update(task, description=visible(line))

        yield show
