"""`--release` and `--python` for the commands whose hooks need the model in their own process."""

import sys
from pathlib import Path

from ovdebug.releases.choosing import choose_release
from ovdebug.releases.processes import here, run_under
from ovdebug.report.console import progress


def rerun(release: str | None, python: Path | None, with_genai: bool) -> int | None:
    """Run this command line again under the release, and return its status. None means to go on here."""
    if here.release is not None or (release is None and python is None):
        return None
    with progress() as doing:
        chosen = choose_release(release, python, with_genai, doing)
    assert chosen is not None
    return run_under(chosen, "ovdebug.cli:main", sys.argv[1:])
