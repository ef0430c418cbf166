"""A recipe as a script that stands alone. What gets measured is built by running that script."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.files import write_text
from ovdebug.models import hub
from ovdebug.releases.processes import running_code, talk_to

_EXPORT = "import pathlib, runpy, sys; runpy.run_path(sys.argv[1])['export'](pathlib.Path(sys.argv[2]))"
# NNCF imports torch where it finds it, which takes seconds and is of no use for an IR.
_BUILD = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


@dataclass(frozen=True)
class Script:
    """The settings of template.py. `keep` names nodes of the original's fp32 export."""

    original: str
    options: Mapping[str, Any]
    runtime_options: Mapping[str, str] = field(default_factory=dict)
    keep: Sequence[str] = ()
    calibration: Sequence[Sequence[int]] = ()

    def with_options(self, **options: Any) -> "Script":
        return replace(self, options={**self.options, **options})

    @property
    def text(self) -> str:
        template = resources.files(__package__).joinpath("template.py").read_text("utf-8")
        # Every value goes through ascii(), so no name or path can become code.
        settings = [
            f"ORIGINAL = {self.original!a}",
            "# Arguments of nncf.compress_weights.",
            f"OPTIONS = {dict(self.options)!a}",
            "# These get 8 bits instead of 4. The costliest per byte is first.",
            f"KEEP_INT8 = {_list(self.keep)}",
            "# The hints to OpenVINO's plugins that the model had before.",
            f"RUNTIME_OPTIONS = {dict(self.runtime_options)!a}",
            "# Token ids of prompts, each with the original's reply.",
            f"CALIBRATION = {_list([' '.join(map(str, ids)) for ids in self.calibration])}",
        ]
        return template.partition("# <settings>")[0] + "\n".join(settings) + template.partition("# </settings>")[2]

    def export(self, folder: Path) -> Path:
        """Return the original's fp32 export: the cached one of a Hugging Face id, else a new one in `folder`."""
        if hub.is_hub_id(self.original):
            return hub.export(self.original, "fp32")
        _run(f"Exporting {self.original}", _EXPORT, self._save_beside(folder), folder)
        return folder

    def build(self, exported: Path, folder: Path) -> Path:
        """Run the script. In a process of its own, NNCF's memory is given back and its output stays off stdout."""
        _run(f"Compressing {self.original}", _BUILD, self._save_beside(folder), folder, "--from", exported)
        return folder

    def _save_beside(self, folder: Path) -> Path:
        write_text(path := folder.with_suffix(".py"), self.text)
        return path


def _list(items: Sequence[str]) -> str:
    return "[\n" + "".join(f"    {item!a},\n" for item in items) + "]" if items else "[]"


def _run(doing: str, code: str, *arguments: str | Path) -> None:
    done = talk_to([*running_code(sys.executable, code), *arguments])
    if done.returncode:
        lines = done.stderr.strip().splitlines() if done.returncode > 0 else []
        errors = [line for line in lines if "Error: " in line] or lines or [f"exit status {done.returncode}"]
        raise OvdebugError(
            f"{doing} failed: {errors[-1][:400].rstrip('.')}. "
            "Check free memory and disk, and that `optimum-cli export openvino` can compress this model."
        )
