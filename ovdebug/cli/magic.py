"""The `%%ovdebug` cell magic."""

import tempfile
from pathlib import Path
from typing import Any

from ovdebug.cases.capture import Capture, capture
from ovdebug.cli import app
from ovdebug.errors import OvdebugError
from ovdebug.report.console import say


def load(shell: Any) -> None:
    """From now on, what is built is noted, so that a later cell can be captured alone."""
    from IPython.utils.process import arg_split

    def ovdebug(line: str, cell: str) -> None:
        """Run the cell, and diagnose what it asked of OpenVINO. The first line takes the options of `diagnose`."""
        with tempfile.TemporaryDirectory(prefix="ovdebug-", ignore_cleanup_errors=True) as scratch:
            case = Path(scratch, "cell")
            with capture(case):
                outcome = shell.run_cell(cell)
            if outcome.error_before_exec or isinstance(outcome.error_in_exec, KeyboardInterrupt):
                return
            try:
                app(["diagnose", str(case), *arg_split(line, posix=True)], "%%ovdebug")
            except OvdebugError as error:
                say(f"error: {str(error).replace(str(case), 'The cell')}")
            except SystemExit:
                pass  # A notebook has no exit status.

    Capture.resident = Capture.resident or Capture()
    shell.register_magic_function(ovdebug, "cell")


def unload() -> None:
    if Capture.resident:
        Capture.resident.close()
    Capture.resident = None
