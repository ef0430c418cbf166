"""`python -m tests.pythons VERSION [PYTEST-ARGUMENT]...` runs tests under another Python, on ovdebug from a wheel."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.commands import ROOT
from tests.interpreters import beside_ovdebug, from_conda


def main(version, *arguments):
    python = from_conda("python", version) / "bin" / "python"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
        [wheel] = Path(folder).glob("*.whl")
        installing = [python, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
        subprocess.run([*installing, f"{wheel}[media]", *beside_ovdebug()], check=True)
        subprocess.run([*installing, "--force-reinstall", "--no-deps", wheel], check=True)
        # Without the source beside them, the tests can import only what was installed.
        shutil.copytree(ROOT, copy := Path(folder, "checkout"), ignore=shutil.ignore_patterns(".*", "ovdebug"))
        return subprocess.run([python, "-m", "pytest", "--without-torch", *arguments], cwd=copy, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
