"""Windows' own Python with the stock Windows wheels, under Wine, in a profile folder that is hard on paths.

It needs Linux on x86-64, micromamba, and Debian's wine, wine64 and binutils. It has no torch.

Wine is not Windows. The interpreter, the wheels' libraries, paths and code pages are real. File locking, consoles,
access rights and the limit on a path's length are Wine's version of them, and there is no driver and no virus scanner.
torch is not installed there, so nothing that exports a model or runs its original has been tried.

- Letters outside the code page: GenAI 2026.4.1 opens no VLM, image pipeline or GGUF file from such a path. ovdebug
  gives it the folder's short name. On a drive without short names, set `TEMP` to a plain folder.
- Letters outside ASCII: The NPU's compiler does not load from such a Python, and GenAI writes no `BLOB_PATH` there.
- A pipe or a file as the output: It has the console's code page, with an escape for each letter that this lacks. JSON
  is ASCII. `PYTHONUTF8=1` makes it UTF-8.
- A file that a program has open or mapped: It is not replaced, and the error says so. A scratch folder goes once its
  files are let go.
- Paths beyond 260 characters: They need Windows' `LongPathsEnabled`, which the error names.
- Printed commands: They can be pasted into PowerShell and cmd, or else say which of the two they are for. Tested with
  Wine's cmd, and PowerShell 7 on Linux.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import threading

from ovdebug.files import cache_root
from ovdebug.models import hub
from tests.commands import ROOT
from tests.interpreters import beside_ovdebug

PYTHON = "3.11"
USER = "Jörg 模型"
# The tests open models with GenAI itself too, which takes only the letters of the code page in some paths.
_MODELS = "Jörg's files"
# Rust's standard library wants a function that Wine 8 has only under its older name.
_FORWARD = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def home():
    return cache_root() / f"soft-windows-{PYTHON}"


def _drive():
    return home() / "wine" / "drive_c"


def _venv():
    """The NPU's compiler loads only from a path in ASCII."""
    return _drive() / "my venv"


def environment():
    dropped = ("TMPDIR", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
    own = {key: value for key, value in os.environ.items() if key not in dropped}
    return own | {
        "WINEPREFIX": str(home() / "wine"),
        "WINEDEBUG": "-all",
        # NumPy needs Microsoft's C runtime, which comes with this Python. The others would open a window.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
        "USER": USER,
        "HF_HUB_ETAG_TIMEOUT": "600",  # Windows' sockets refuse a far longer one.
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine says that it has made one, and has not.
        "OVDEBUG_CACHE": rf"C:\{_MODELS}",
        "PYTEST_DEBUG_TEMPROOT": rf"C:\{_MODELS}",
        "LOGNAME": "tests",
        "HOME": str(home()),
        "LC_ALL": "C.UTF-8",
    }


def wine(*command):
    """Return a Windows program's exit status. It writes into pipes, since Wine 8 gives it no handle for a file."""

    def relay(source, target):
        while block := source.read1():
            target.buffer.write(block)
            target.flush()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(["wine", *command], env=environment(), **pipes)
    process.stdin.close()
    # Wine's server outlives the program for seconds, and keeps its stderr open.
    threading.Thread(target=relay, args=(process.stderr, sys.stderr), daemon=True).start()
    relay(process.stdout, sys.stdout)
    return process.wait()


def python(*arguments):
    return wine(_venv() / "Scripts" / "python.exe", *arguments)


def prepare():
    """Install what is missing, and let Windows' ovdebug find the models that this one has made."""
    if missing := [tool for tool in ("wine", "ld", "micromamba") if not shutil.which(tool)]:
        sys.exit(f"{missing[0]} is not installed. Get micromamba, and run: apt-get install wine wine64 binutils")
    if not (made := home() / "made").is_file():
        _install_python()
        made.touch()
    wanted = hashlib.sha256(repr([ROOT, beside_ovdebug(), (ROOT / "pyproject.toml").read_bytes()]).encode()).hexdigest()
    if made.read_text() != wanted:
        if python(
            "-m", "pip", "install", "--quiet", "--no-compile", "--editable", f"Z:{ROOT}[media]", *beside_ovdebug()
        ):
            sys.exit("Windows' pip could not install ovdebug.")
        made.write_text(wanted)
    theirs = _drive() / _MODELS / hub.cache_folder().name
    if not theirs.is_symlink():
        theirs.parent.mkdir(parents=True, exist_ok=True)
        theirs.symlink_to(hub.cache_folder())


def _install_python():
    print("Installing Windows' Python, once.", file=sys.stderr, flush=True)
    shutil.rmtree(home(), ignore_errors=True)
    home().mkdir(parents=True)
    subprocess.run(["wineboot", "--init"], env=environment(), capture_output=True, check=True)
    subprocess.run(["winecfg", "-v", "win10"], env=environment(), capture_output=True, check=True)
    place = ["--prefix", _drive() / "Python", "--platform", "win-64", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", "--quiet", "--yes", *place, f"python={PYTHON}"], check=True)
    (definition := home() / "forward.def").write_text(_FORWARD)
    library = _drive() / "windows" / "system32" / "bcryptprimitives.dll"
    subprocess.run(["ld", "-m", "i386pep", "--shared", "-e", "0", definition, "-o", library], check=True)
    if wine(_drive() / "Python" / "python.exe", "-m", "venv", rf"C:\{_venv().name}"):
        sys.exit("Windows' Python could not make a virtual environment.")
