"""Running the command line as a user does."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*args, timeout=600, executable=sys.executable, **kwargs):
    command = [executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=timeout, check=False, **kwargs)


def ovdebug(*args, **kwargs):
    return python("-m", "ovdebug", *args, **kwargs)


def strict_json(result):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(result.stdout, parse_constant=refuse)


def assert_refused(result, *words):
    """Exit status 2 and one message that holds all the words."""
    errors = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert result.returncode == 2, result.stdout + result.stderr
    assert len(errors) == 1, result.stderr
    assert "traceback" not in result.stderr.lower()
    for word in words:
        assert str(word) in errors[0]
