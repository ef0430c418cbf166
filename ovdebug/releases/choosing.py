"""What `--release` and `--python` stand for."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.files import StrPath
from ovdebug.releases.installing import install
from ovdebug.releases.processes import command, ending, talk_to
from ovdebug.releases.release import OLDEST, Release, loaded, name_of, number_in, parse_release, supported

_ANSWER = "ovdebug found: "
_PYTHON = (3, 10)
# With compiled code, they can be lent only to a Python of the same version.
_COMPILED = ("ml_dtypes", "safetensors.numpy", "fastnumbers")
_SECONDS = 120


def choose_release(
    release: str | None, python: StrPath | None, with_genai: bool, progress: Callable[[str], object]
) -> Release | None:
    """Return None where neither is given."""
    if release is not None and python is not None:
        raise OvdebugError("--release and --python each choose the OpenVINO. Keep one.")
    if release is not None:
        return install(parse_release(release), with_genai, progress)
    return None if python is None else _interpreter(python, with_genai, progress)


def _interpreter(given: StrPath, with_genai: bool, progress: Callable[[str], object]) -> Release:
    # A virtual environment's interpreter is a link, which must not be followed.
    inside = (str(Path(given, name)) for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    if not (found := next(filter(None, map(shutil.which, (str(given), *inside))), None)):
        raise OvdebugError(f"{given} is no program. Give --python an interpreter, such as venv/bin/python.")
    python = str(Path(found).absolute())
    progress(f"Looking at {python}")
    version = _ask([python, "-c", f"import sys; print({_ANSWER!r} + '%d.%d' % sys.version_info[:2])"], given)
    if tuple(map(int, version.split("."))) < _PYTHON:
        raise OvdebugError(f"{given} is Python {version}. Give one of {'.'.join(map(str, _PYTHON))} or later.")
    asking = command(Release(OLDEST, python=python), f"{__name__}:look_around", None)
    answer = _ask([*asking, "openvino_genai"] if with_genai else asking, given)
    if (number := number_in(answer)) is None:
        raise OvdebugError(f"{given} {answer}")
    return Release(supported(number, with_genai), python=python)


def _ask(question: list[str], given: StrPath) -> str:
    try:
        done = talk_to(question, timeout=_SECONDS)
        answers = [line.removeprefix(_ANSWER) for line in done.stdout.splitlines() if line.startswith(_ANSWER)]
        cause = next(reversed(done.stderr.strip().splitlines()), ending(done.returncode))
    except (OSError, subprocess.TimeoutExpired) as error:
        answers, cause = [], getattr(error, "strerror", None) or "it gave no answer"
    if not answers:
        raise OvdebugError(f"{given} does not run as a Python: {cause[:200].rstrip('.')}. Give --python another.")
    return answers[0]


def look_around() -> None:
    """In the other interpreter: print its release, or what it lacks."""
    for module in ("openvino", *sys.argv[1:], *_COMPILED):
        try:
            import_module(module)
        except ImportError as error:
            package = module.partition(".")[0].replace("openvino_", "openvino-")
            advice = f"Install {package} there" + (", or use --release" if module.startswith("openvino") else "")
            print(f"{_ANSWER}cannot import {module}: {native_reason(error)[:200]}. {advice}.")
            return
    if (numpy := import_module("numpy").__version__).startswith("1."):
        print(f"{_ANSWER}has NumPy {numpy}. Install NumPy 2 there, or use --release.")
    else:
        print(f"{_ANSWER}{name_of(loaded())}")
