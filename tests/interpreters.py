"""Other Pythons for the tests."""

import hashlib
import os
import shutil
import sys
import tomllib
import venv

from ovdebug.files import cache_root
from ovdebug.models.tokenizers import convert
from ovdebug.releases.processes import command
from ovdebug.releases.release import Release, parse_release
from tests.commands import ROOT, ovdebug, python
from tests.models import copy_of

FLOOR = "2025.4"


def interpreter_of(folder):
    return folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def floor():
    """Return a Python with the oldest OpenVINO that ovdebug installs beside, its other requirements, and no torch."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    needed += [f"{package}=={FLOOR}.0.*" for package in ("openvino", "openvino-genai", "openvino-tokenizers")]
    folder = cache_root() / f"floor-{hashlib.sha256(repr([sys.version, needed]).encode()).hexdigest()[:12]}"
    if not (done := folder / ".installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder)
        installed = python("-m", "pip", "--python", interpreter_of(folder), "install", "--quiet", *needed)
        assert installed.returncode == 0, installed.stderr[-3000:]
        done.touch()
    return interpreter_of(folder)


def on_the_floor(*args):
    """Run this checkout's command line there."""
    return ovdebug(*args, executable=floor(), env=os.environ | {"PYTHONPATH": str(ROOT)})


def for_the_floor(export, work):
    """Return a copy of an export whose tokenizer the floor's release has converted."""
    folder = copy_of(export, work / "for-the-floor")
    converting = command(
        Release(parse_release(FLOOR), python=str(floor())), f"{convert.__module__}:convert", None, True
    )
    converted = python(*converting[1:], export, folder, executable=converting[0])
    assert converted.returncode == 0, converted.stderr
    return folder
