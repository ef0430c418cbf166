"""Which transformers exports an architecture. optimum-intel vouches for each under some versions only."""

import os
import re
import subprocess
from pathlib import Path

from ovdebug.files import cache_root
from ovdebug.releases.processes import home, running_code, talk_to
from ovdebug.telemetry import WITHOUT_TELEMETRY

# As optimum-intel 2.2 says it, and as later ones do, whose last bound is the upper one.
_LIMIT = re.compile(r"(?:(?:Minimum|Maximum) required is |requires `transformers\S*[<>=]=)(\d+\.\d+)(\.[\d*]+)?")


def wanted_by(refusal: str) -> str | None:
    """Return the version that optimum-intel's refusal names, in pip's words."""
    if not (match := _LIMIT.search(refusal)):
        return None
    is_floor = "Minimum" in match[0] or (">=" in match[0] and "<=" not in match[0])
    return match[1] + (".*" if is_floor else match[2] or ".0")


def folder_of(version: str) -> Path:
    return cache_root() / "transformers" / version.removesuffix(".*")


def install_command(version: str) -> list[str]:
    """Return the command that puts a version into the cache folder, and leaves the installed one alone."""
    packages = [f"transformers=={version}"]
    if version.startswith("4."):
        # Version 4 refuses to start beside the newer ones of these.
        packages += ["huggingface_hub<1", "tokenizers<0.22" if int(version.split(".")[1]) < 56 else "tokenizers<0.23"]
    return [home().python, "-m", "pip", "install", "--no-deps", "--target", str(folder_of(version)), *packages]


def run_with(
    version: str | None, code: str, *arguments: str, offline: bool = False
) -> subprocess.CompletedProcess[str]:
    """Run Python code with a version from the cache folder, or else with the installed one."""
    if version and "diffusers" not in arguments:
        # optimum-intel imports diffusers wherever it is installed, and that fails beside an older transformers.
        code = f"import sys; sys.modules['diffusers'] = None; {code}"
    paths = [str(folder_of(version))] if version else []
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(paths)} if version else {}
    environment |= {"HF_HUB_OFFLINE": "1"} if offline else {}
    return talk_to([*running_code(home().python, f"{WITHOUT_TELEMETRY}; {code}"), *arguments], environment)
