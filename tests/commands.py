"""Running the command line as a user does."""

import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def python(*args, timeout=600, executable=sys.executable, **kwargs):
    command = [executable, *map(str, args)]
    kwargs["env"] = {"PYTHONIOENCODING": "utf-8", **kwargs.get("env", os.environ)}
    done = subprocess.run(command, capture_output=True, timeout=timeout, check=False, **{"encoding": "utf-8"} | kwargs)
    logging.getLogger(__name__).warning("%s", done.stderr[-2000:])  # pytest shows it beside a failure.
    return done


def start(*args, **kwargs):
    """Start Python in a terminal of its own, for `press_ctrl_c`."""
    own = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {"start_new_session": True}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, *map(str, args)], encoding="utf-8", errors="replace", **pipes | own | kwargs
    )


def press_ctrl_c(process):
    """A terminal sends it to all of its processes."""
    if sys.platform == "win32":
        assert python("-c", _CTRL_C, process.pid).returncode == 0
    else:
        os.killpg(process.pid, signal.SIGINT)


def ovdebug(*args, **kwargs):
    return python("-m", "ovdebug", *args, **kwargs)


def strict_json(result):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(result.stdout, parse_constant=refuse)


def assert_refused(result, *words):
    """Exit status 2 and one message that holds all the words."""
    errors = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert result.returncode == 2, result.stdout + result.stderr
    assert len(errors) == 1, result.stderr
    assert "traceback" not in result.stderr.lower()
    for word in words:
        assert str(word) in errors[0]
