"""Naming a release or an interpreter, and downloads that go wrong. pip's index is a folder or a server of the test."""

import http.server
import os
import sys
import threading
import venv
import zipfile
from pathlib import Path

import pytest

from ovdebug.errors import OvdebugError
from ovdebug.releases.choosing import choose_release
from ovdebug.releases.installing import available, install, releases_folder
from ovdebug.releases.release import parse_release
from tests.commands import assert_refused, ovdebug, press_ctrl_c, start
from tests.interpreters import interpreter_of

WHEEL = "openvino-2025.2.0-py3-none-any.whl"


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An empty cache, and a folder that is all that pip can see."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "index").mkdir()
    settings = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": folder.as_uri(),
        "PIP_NO_CACHE_DIR": 1,
    }
    for name, value in (settings | {"OVDEBUG_CACHE": tmp_path / "cache"}).items():
        monkeypatch.setenv(name, str(value))
    return folder


def write_wheel(path):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("openvino/__init__.py", "")
        wheel.writestr(
            "openvino-2025.2.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: openvino\nVersion: 2025.2.0"
        )
        wheel.writestr("openvino-2025.2.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("openvino-2025.2.0.dist-info/RECORD", "")


@pytest.mark.parametrize("typed", ["2025.2", "2025.2.0", "2025.2.0.0", "v2025.2", " 2025.2\n"])
def test_a_release_is_read_as_users_type_it(typed):
    assert parse_release(typed) == (2025, 2, 0)


@pytest.mark.parametrize(
    ("typed", "with_genai", "why"),
    [
        ("latest", False, "not a release"),
        ("2025.2 --pre", False, "not a release"),
        ("2025.0", True, "too old. Choose 2025.1 or later"),
        ("2024.1", False, "too old.* 2024.2 or later for a plain IR"),
    ],
)
def test_what_is_no_supported_release_is_refused(typed, with_genai, why):
    with pytest.raises(OvdebugError, match=why):
        choose_release(typed, None, with_genai, print)


@pytest.mark.portable
@pytest.mark.parametrize("where", ["variables", "file"])
def test_of_pips_settings_only_those_of_its_index_count(where, index, tmp_path, monkeypatch):
    write_wheel(index / WHEEL)
    (tmp_path / "pins.txt").write_text("openvino==1.0")
    settings = {"quiet": 2, "dry-run": 1, "require-hashes": 1, "user": 1, "json": 1, "python-version": "2.7"}
    settings |= {"constraint": (tmp_path / "pins.txt").as_uri(), "prefix": "elsewhere"}
    if where == "file":
        monkeypatch.delenv("PIP_FIND_LINKS")
        lines = [f"{key} = {value}" for key, value in settings.items()]
        (tmp_path / "pip.ini").write_text(
            "\n".join(["[global]", *lines, "[install]", f"find-links = {index.as_uri()}"])
        )
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.ini"))
    for key, value in settings.items() if where == "variables" else ():
        monkeypatch.setenv(f"PIP_{key.upper().replace('-', '_')}", str(value))

    assert available(False) == [(2025, 2, 0)]
    assert Path(install((2025, 2, 0), False, print).folder, "openvino").is_dir()


def test_a_failed_download_leaves_nothing_and_a_good_one_is_made_once(index):
    said = []
    (index / WHEEL).write_bytes(b"half a wheel")
    with pytest.raises(OvdebugError, match=r"pip could not install openvino 2025\.2: .*try again"):
        install((2025, 2, 0), False, said.append)
    assert list(releases_folder().iterdir()) == []

    write_wheel(index / WHEEL)
    with pytest.raises(OvdebugError, match=r"no openvino 2025\.9 .* Choose one of 2025\.2\."):
        install((2025, 9, 0), False, said.append)
    (killed := releases_folder() / ".ovdebug-draft-killed").mkdir()
    (other := releases_folder() / ".partial-download").mkdir()
    for folder in (killed, other):
        os.utime(folder, (0, 0))
    release = install((2025, 2, 0), False, said.append)
    assert {str(path) for path in releases_folder().iterdir()} == {release.folder, str(other)}

    (index / WHEEL).unlink()
    assert install((2025, 2, 0), False, said.append) == release
    assert len(said) == 2


@pytest.mark.portable
def test_an_interrupted_download_leaves_nothing(index, monkeypatch):
    downloading, over = threading.Event(), threading.Event()

    class Stalling(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            if self.path.endswith(".whl"):
                downloading.set()
                over.wait(60)
            else:
                self.wfile.write(f'<a href="{WHEEL}">{WHEEL}</a>'.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_FIND_LINKS", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with start("-m", "ovdebug", "run", "m.xml", "--input", "x=x.npy", "--release", "2025.2") as process:
            assert downloading.wait(60)
            press_ctrl_c(process)
            said = process.communicate(timeout=60)[1]
        over.set()
        server.shutdown()
    assert process.returncode == 130
    assert "Traceback" not in said and "nterrupted" in said
    assert list(releases_folder().iterdir()) == []


def test_an_interpreter_without_openvino_or_no_interpreter_gets_one_message(tiny, tmp_path):
    venv.create(tmp_path / "empty")
    result = ovdebug("diagnose", tiny, "-p", "Hi", "--python", interpreter_of(tmp_path / "empty"))
    assert_refused(result, "empty", "cannot import openvino", "--release")
    with pytest.raises(OvdebugError, match="is no program"):
        choose_release(None, tmp_path / "absent", True, print)
    with pytest.raises(OvdebugError, match="Keep one"):
        choose_release("2025.2", sys.executable, True, print)
