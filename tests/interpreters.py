"""Other Pythons for the tests."""

import hashlib
import os
import shutil
import sys
import tomllib
import venv

from ovdebug.files import cache_root
from tests.commands import ROOT, python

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


def on_the_floor(*args, **kwargs):
    """Run Python there, with this checkout's ovdebug."""
    return python(*args, executable=floor(), env=os.environ | {"PYTHONPATH": str(ROOT)}, **kwargs)
