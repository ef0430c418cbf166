"""Other Pythons for the tests."""

import base64
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata

import tomli

from ovdebug.files import cache_root
from ovdebug.models.tokenizers import convert
from ovdebug.releases.processes import command
from ovdebug.releases.release import Release, parse_release
from tests.commands import ROOT, ovdebug, python
from tests.models import copy_of

FLOOR = "2025.4"
_FOR_SOME = ("build", "ipython", "mypy", "pandas", "pexpect", "polygraphy", "scipy")


def interpreter_of(folder):
    return folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def beside_ovdebug():
    """Return what the tests need in a Python without torch. The models in the cache are those of this OpenVINO."""
    pinned = [f"{name}=={metadata.version(name)}" for name in ("openvino", "openvino-genai", "openvino-tokenizers")]
    return [*pinned, "huggingface_hub", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "tomli", *_FOR_SOME]


def from_conda(package, version):
    """Return the folder of a program from conda-forge, installed once."""
    folder = cache_root() / f"conda-{package}-{version}"
    if not (done := folder / ".installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        place = ["--prefix", folder, "--channel", "conda-forge"]
        subprocess.run(
            [
                "micromamba",
                "create",
                "--quiet",
                "--yes",
                *place,
                f"{package}={version}",
                *["pip"] * (package == "python"),
            ],
            check=True,
        )
        done.touch()
    return folder


def in_powershell(command):
    folder = from_conda("powershell", "7")
    quiet = {
        "POWERSHELL_TELEMETRY_OPTOUT": "1",
        "POWERSHELL_UPDATECHECK": "Off",
        "DOTNET_ROOT": str(folder / "lib/dotnet"),
    }
    encoded = base64.b64encode(command.encode("utf-16-le")).decode()
    running = [folder / "bin/pwsh", "-NoProfile", "-EncodedCommand", encoded]
    return subprocess.run(running, env=os.environ | quiet, capture_output=True, check=True).stdout


def floor():
    """Return a Python with the oldest OpenVINO that ovdebug installs beside, its other requirements, and no torch."""
    needed = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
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
