"""Output that nobody reads, that cannot be written, or that the console's encoding lacks."""

import io
import os
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ovdebug as od
from ovdebug.traces.event import Run
from tests.commands import ovdebug, strict_json
from tests.models import F32_FLAG, PROMPT

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a device of Linux")


def into(output, *arguments, errors=subprocess.STDOUT, flags=(), **options):
    command = [sys.executable, *flags, "-m", "ovdebug", *map(str, arguments)]
    return subprocess.run(command, stdout=output, stderr=errors, text=True, timeout=300, check=False, **options)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def files(tmp_path):
    for name, values in (("a", [1.0, 2.0]), ("b", [1.0, 3.0])):
        od.save(tmp_path / f"{name}.npy", values)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("compare a.npy a.npy", 0),
        ("compare a.npy a.npy --json", 0),
        ("compare a.npy b.npy", 1),
        ("compare a.npy absent.npy", 2),
        ("compare --no-such-flag", 2),
        ("show a.npy", 0),
        ("--help", 0),
        ("--version", 0),
    ],
)
def test_a_closed_pipe_leaves_the_exit_status_alone(arguments, status, closed_pipe, files):
    assert into(closed_pipe, *arguments.split(), cwd=files).returncode == status


@pytest.mark.parametrize("flags", [[], ["-u"]], ids=["buffered", "unbuffered"])
def test_a_page_is_written_after_a_closed_pipe_with_no_word_of_it(flags, closed_pipe, files):
    arguments = "compare", "a.npy", "a.npy", "--html", "page.html"
    result = into(closed_pipe, *arguments, errors=subprocess.PIPE, flags=flags, cwd=files)
    assert (result.returncode, result.stderr) == (0, "wrote page.html\n")
    assert (files / "page.html").is_file()


def test_a_run_is_checked_and_recorded_to_its_end_after_a_closed_pipe(closed_pipe, tiny, tiny_reference, tmp_path):
    run = "run", tiny, "-p", PROMPT, "-n", 6, F32_FLAG, "--preview"
    assert into(closed_pipe, *run, "--check", tiny_reference.folder, "--record", tmp_path).returncode == 0
    assert od.Trace(tmp_path).complete
    assert od.Trace(tmp_path).tokens == tiny_reference.tokens


def test_a_captured_script_runs_to_its_end_after_a_closed_pipe(closed_pipe, tmp_path):
    (tmp_path / "app.py").write_text("print('x' * 100_000)\nraise SystemExit(7)\n")
    assert into(closed_pipe, "capture", "case", "app.py", cwd=tmp_path).returncode == 7


@on_linux
def test_the_error_that_windows_gives_for_a_closed_pipe_is_taken_as_one(files):
    with select.epoll() as unwritable:
        with pytest.raises(OSError, match="Invalid argument"):
            os.write(unwritable.fileno(), b"x")
        assert into(unwritable.fileno(), "compare", "a.npy", "a.npy", cwd=files).returncode == 0


@on_linux
@pytest.mark.parametrize("more", [[], ["--json"]], ids=["text", "json"])
def test_a_full_disk_is_an_error_and_no_verdict(more, files):
    with Path("/dev/full").open("wb") as full:
        result = into(full, "compare", "a.npy", "a.npy", *more, errors=subprocess.PIPE, cwd=files)
    assert result.returncode == 2
    assert "No space left" in result.stderr


@on_linux
def test_a_command_runs_without_any_stdout(files):
    assert into(None, "compare", "a.npy", "a.npy", cwd=files, preexec_fn=lambda: os.close(1)).returncode == 0


def test_json_stays_json_in_any_encoding(tmp_path):
    od.save(tmp_path / "é🙂.npy", [1])
    result = ovdebug("show", tmp_path / "é🙂.npy", "--json", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert strict_json(result)["name"] == "é🙂.npy"


def event_of(name):
    return od.Event("layer", name, 0, np.ones(2), Run("stepper"))


def check_a_mismatch(name, folder):
    od.SaveHook(folder)(event := event_of(name))
    event.assign(np.zeros(2))
    od.CheckHook(folder)(event)


def read_a_tensor(name, folder):
    od.save(folder / f"{name}.npy", np.ones(2))
    od.read_tensor(folder / f"{name}.npy", np.zeros(2), assign=True)


PRINTERS = {
    "print_tensor": lambda name, folder: od.print_tensor(name, [1]),
    "strings": lambda name, folder: od.print_tensor("x", np.array([name])),
    "print_array": lambda name, folder: od.print_array([1], name),
    "print_expr": lambda name, folder: od.print_expr(len("é你")),
    "PrintHook": lambda name, folder: od.PrintHook()(event_of(name)),
    "PrintHook to a file": lambda name, folder: od.PrintHook(file=sys.stdout, values=False)(event_of(name)),
    "CheckHook": check_a_mismatch,
    "read_tensor": read_a_tensor,
}


@pytest.mark.parametrize(("encoding", "shown"), [("cp1252", "é\\u4f60"), ("utf-8", "é你")])
@pytest.mark.parametrize("printer", PRINTERS)
def test_a_printer_escapes_only_what_the_console_lacks(printer, encoding, shown, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    PRINTERS[printer]("é你", tmp_path)
    assert shown in console.buffer.getvalue().decode(encoding)
    assert console.errors == "strict"
