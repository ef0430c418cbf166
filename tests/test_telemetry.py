"""Nothing is sent beside an openvino-telemetry that ignores the opt-out variable. No request leaves a process."""

import os
from pathlib import Path

import pytest

from ovdebug.files import cache_root, new_folder
from tests.commands import ROOT, python
from tests.models import PROMPT

# The oldest that openvino accepts, and the last without the variable.
VERSIONS = ("2023.2.1", "2025.2.0")
INTERCEPT = """
import os, sys

def refuse(event, arguments):
    if event in ("urllib.Request", "socket.getaddrinfo", "socket.connect"):
        with open(os.path.join(os.environ["HOME"], "sent"), "a") as file:
            print(event, arguments[0], file=file)
        raise OSError("intercepted")

sys.addaudithook(refuse)
"""
# The sender works in a thread, which a process that is about to end would cut short.
WAIT = "from concurrent.futures import thread; thread._python_exit()"


@pytest.fixture
def run(request, tmp_path):
    """Return a function that runs Python, and gives its output and what it has sent or stored in the home folder."""
    version = getattr(request, "param", VERSIONS[-1])
    if not (package := cache_root() / f"telemetry-{version}").is_dir():
        with new_folder(package) as draft:
            done = python("-m", "pip", "install", "--no-deps", "--target", draft, f"openvino-telemetry=={version}")
            assert done.returncode == 0, done.stderr
    (home := tmp_path / "home").mkdir()
    (tmp_path / "sitecustomize.py").write_text(INTERCEPT)
    unset = ("CI", "TF_BUILD", "JENKINS_URL", "NNCF_CI", "OPENVINO_TELEMETRY_OPTOUT")
    env = {key: value for key, value in os.environ.items() if key not in unset}
    env |= dict.fromkeys(("HOME", "LOCALAPPDATA"), str(home))
    env["PYTHONPATH"] = os.pathsep.join(map(str, (tmp_path, package, ROOT)))

    def run(*arguments, **more):
        done = python(*arguments, env=env | more, cwd=tmp_path)
        return done.stdout + done.stderr, sorted(path.name for path in home.iterdir())

    return run


@pytest.mark.parametrize("run", VERSIONS, indirect=True)
def test_the_library_sends_nothing_where_the_variable_alone_does_not_help(run):
    code = f"import openvino; {WAIT}; print('imported')"
    assert run("-c", f"import ovdebug.graph; {code}") == ("imported\n", [])
    assert "sent" in run("-c", code, OPENVINO_TELEMETRY_OPTOUT="1")[1]


def test_a_diagnosis_and_its_workers_send_nothing(run, tiny):
    said, left = run("-m", "ovdebug", "diagnose", tiny, "-p", PROMPT, "-n", 1)
    assert ("Healthy" in said, left) == (True, [])


def test_a_captured_script_can_use_the_package_and_sends_nothing(run, tmp_path):
    event = "openvino_telemetry.Telemetry().send_event('a', 'b', 'c', force_send=True)"
    (tmp_path / "app.py").write_text(f"import openvino_genai, openvino_telemetry; {event}; {WAIT}; print('ended')")
    said, left = run("-m", "ovdebug", "capture", "case", "app.py")
    assert ("ended" in said, left) == (True, [])


def test_an_exporter_sends_nothing(run):
    code = f"import openvino; {WAIT}; print('imported')"
    assert run("-c", f"from ovdebug.models.exporters import *; print(run_with(None, {code!r}).stdout.strip())") == (
        "imported\n",
        [],
    )


@pytest.mark.parametrize("script", sorted(Path(ROOT, "ovdebug").rglob("reproduce.py")), ids=lambda x: x.parent.name)
def test_a_reproducer_sends_nothing(script, run):
    said, left = run(script)
    assert ("case.json" in said, left) == (True, [])  # It has imported openvino, and found no case beside it.
