"""Running pip with the user's settings for where packages come from, and with no other of them."""

import ast
import os
import re
import sys
from collections.abc import Mapping

from ovdebug.errors import OvdebugError
from ovdebug.releases.processes import running_code, talk_to

_ORIGINALS = (
    *("index-url", "extra-index-url", "no-index", "find-links", "uploaded-prior-to", "trusted-host", "proxy", "cert"),
    *("client-cert", "keyring-provider", "timeout", "default-timeout", "retries", "cache-dir", "no-cache-dir"),
)
# A later one overrides an earlier one.
_SECTIONS = ("global", "install", ":env:")
_MAIN = "import runpy; runpy.run_module('pip', run_name='__main__', alter_sys=True)"
_NETWORK = "Check the network and pip's settings, and try again"


def pip(arguments: list[str], purpose: str) -> str:
    """Return what pip prints. `purpose` ends the sentence 'pip could not'."""
    others = {key: None for key in os.environ if key.startswith("PIP_")}
    return _run(arguments, purpose, others | _originals(purpose) | {"PIP_CONFIG_FILE": os.devnull})


def _originals(purpose: str) -> dict[str, str]:
    listing = dict.fromkeys(("PIP_QUIET", "PIP_USER", "PIP_GLOBAL", "PIP_SITE", "PIP_ISOLATED"), "0")
    said = _run(["config", "list"], purpose, listing)
    found = {(section, key): value for section, key, value in re.findall(r"^([^.\n]+)\.([\w-]+)=(.*)$", said, re.M)}
    return {
        "PIP_" + key.removeprefix("default-").upper().replace("-", "_"): " ".join(ast.literal_eval(value).splitlines())
        for section in _SECTIONS
        for key in _ORIGINALS
        if (value := found.get((section, key)))
    }


def _run(arguments: list[str], purpose: str, environment: Mapping[str, str | None]) -> str:
    options = ["--disable-pip-version-check", "--no-input"]
    done = talk_to([*running_code(sys.executable, _MAIN), *options, *arguments], environment)
    if done.returncode:
        cause = next(reversed(done.stderr.strip().splitlines()), f"exit status {done.returncode}")
        advice = "Add pip with `python -m ensurepip`" if cause.endswith("No module named pip") else _NETWORK
        raise OvdebugError(f"pip could not {purpose}: {cause.removeprefix('ERROR: ')[:300].rstrip('.')}. {advice}.")
    return done.stdout
