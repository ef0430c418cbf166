"""A printed command gives each shell the words that it was made of."""

import json
import shutil
import subprocess
import sys

import pytest

from ovdebug.shell import command_line, for_a_shell
from tests import interpreters

ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"
PATHS = [r"C:\Users\Jörg 模型\my case", r"a&b|c<d>^e(1)", "it's; a,b", "@x", "1kb", "-a.b", "--tap=kv.**", "{x}#~"]
ACTIVE = ["$HOME $(echo 1) `n", "%PATH%", "it's \u2019 \u201c", "two\nlines\x1b \u202e\U0001f600"]


@pytest.fixture
def echo(tmp_path):
    (tmp_path / "echo me.py").write_text(ECHO)
    return tmp_path / "echo me.py"


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_bash_gets_the_same_words(echo):
    words = [*PATHS, *ACTIVE, "", "~", "\"\\ '!"]
    command = command_line([sys.executable, echo, *words], windows=False)
    assert command.isprintable()
    assert json.loads(subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout) == words


@pytest.mark.skipif(sys.platform == "win32", reason="Wine has no PowerShell")
@pytest.mark.parametrize(("words", "shell"), [(PATHS, "cmd, or in PowerShell after an &"), (ACTIVE, "PowerShell")])
def test_powershell_gets_the_same_words(words, shell, echo, tmp_path):
    (program := tmp_path / "my python").symlink_to(shutil.which(sys.executable))
    named, command = for_a_shell([program, echo, *words], windows=True)
    assert (named, command.isprintable()) == (shell, True)
    assert json.loads(interpreters.in_powershell("& " * shell.endswith("&") + command)) == words


@pytest.mark.portable
@pytest.mark.skipif(sys.platform != "win32", reason="needs cmd")
def test_cmd_gets_the_same_words(echo):
    words = [*PATHS, "a folder\\"]
    command = for_a_shell([sys.executable, echo, *words])[1]
    assert json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout) == words


def test_what_cmd_would_read_otherwise_says_that_it_is_for_powershell():
    assert command_line(["ovdebug", "diagnose", "a b"], windows=True) == 'ovdebug diagnose "a b"'
    assert command_line(["ovdebug", "diagnose", "a$b"], windows=True) == "(in PowerShell) ovdebug diagnose 'a$b'"
