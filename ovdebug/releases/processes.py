"""Starting a process under a release, and what such a process knows of the one that the user started."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ovdebug.files import StrPath, native_path
from ovdebug.imports import AfterImport
from ovdebug.releases.backports import backport
from ovdebug.releases.release import Release

_PR_SET_PDEATHSIG = 1
# On Windows, a pipe has a code page that cannot hold every path.
IN_UTF8 = {"PYTHONIOENCODING": "utf-8"}
# What another interpreter borrows from this one if it has none: ovdebug's requirements, and typer's and rich's.
LENT = [
    *("executing", "fastnumbers", "lazy_loader", "ml_dtypes", "platformdirs", "safetensors", "typer", "rich"),
    *("annotated_doc", "click", "colorama", "markdown_it", "mdurl", "pygments", "shellingham", "typing_extensions"),
    *("pydantic", "pydantic_core", "annotated_types", "typing_inspection"),
]


@dataclass(frozen=True)
class Home:
    """The interpreter that ovdebug is installed in. It runs references, and its OpenVINO names the cache."""

    python: str
    paths: list[str]
    openvino: str


@dataclass
class _Here:
    home: Home | None = None
    release: Release | None = None
    # Where tokenizers that are too new for this process are converted to. Without it they are left as they are.
    tokenizers: Path | None = None
    # Whether a model's own Python code may run.
    trusts: bool = False


here = _Here()


@contextmanager
def trusting(is_asked: bool) -> Iterator[None]:
    earlier, here.trusts = here.trusts, here.trusts or is_asked
    try:
        yield
    finally:
        here.trusts = earlier


def home() -> Home:
    return here.home or Home(sys.executable, [str(Path(path).absolute()) for path in sys.path], _installed())


def command(release: Release | None, function: str, tokenizers: Path | None, lend_all: bool = False) -> list[str]:
    """Return the command that calls a `module:function` under a release, or with None at home."""
    if release and release.folder:  # GenAI 2025.2 loads its tokenizer's library only from a path in ASCII.
        release = replace(release, folder=str(native_path(Path(release.folder))))
    place = {
        "home": asdict(home()),
        "release": release and asdict(release),
        "lent": None if lend_all else LENT,
        "tokenizers": tokenizers and str(tokenizers),
        "trusts": here.trusts,
    }
    python = (release and release.python) or home().python
    return [python, str(Path(__file__).with_name("boot.py")), json.dumps(place), function]


def running_code(python: str, code: str) -> list[str]:
    """Return `python -c`, without the working folder among the places that modules are imported from."""
    return [python, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {code}"]


def talk_to(
    python: Sequence[StrPath], environment: Mapping[str, str | None] | None = None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a Python's command line to its end, and keep what it prints. None takes a variable out of the environment."""
    merged = {**os.environ, **IN_UTF8, **(environment or {})}
    return subprocess.run(
        python,
        env={key: value for key, value in merged.items() if value is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        check=False,
    )


def arrive(place: dict[str, Any]) -> None:
    """Take note of what `command` has sent."""
    if sys.platform == "linux":
        # A thread could not act on the parent's death while native code holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    release = place["release"]
    here.home, here.release = Home(**place["home"]), release and Release(**release | {"number": (*release["number"],)})
    here.tokenizers = place["tokenizers"] and Path(place["tokenizers"])
    here.trusts = place["trusts"]
    AfterImport("openvino", backport)


def run_under(release: Release, function: str, arguments: list[str]) -> int:
    """Run a function in the user's terminal, and return its process's status. Ctrl-C and SIGTERM are its business."""
    with (
        tempfile.TemporaryDirectory(prefix="ovdebug-", ignore_cleanup_errors=True) as scratch,
        subprocess.Popen([*command(release, function, Path(scratch)), *arguments]) as process,
    ):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        return process.wait()


def ending(status: int) -> str:
    """Say how a process ended, such as SIGSEGV."""
    if -status in list(signal.Signals):
        return signal.Signals(-status).name
    return f"exit status {status:#x}" if status > 255 else f"exit status {status}"


@cache
def _installed() -> str:
    return metadata.version("openvino")
