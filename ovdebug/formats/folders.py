"""Folders of tensor files: which file holds which tensor at which step."""

import re
from dataclasses import dataclass
from pathlib import Path

from ovdebug.files import file_stem
from ovdebug.formats.registry import READERS

_STEP_FOLDER = re.compile(r"(?:step[ _-]?)?(\d+)", re.IGNORECASE)
_STEP_SUFFIX = re.compile(r"(.+)[._-]step[_-]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Dump:
    """One tensor of a folder. `member` names it within a file that holds several."""

    step: int
    name: str
    path: Path
    kind: str = "layer"
    member: str | None = None


def step_file(folder: Path, run: int, step: int, name: str, suffix: str) -> Path:
    """Return where a reference folder keeps a tensor."""
    return run_folder(folder, run) / f"step{step:04d}" / f"{file_stem(name)}{suffix}"


def run_folder(folder: Path, run: int) -> Path:
    """Return the folder of one run. The first run needs none of its own."""
    return folder / f"run{run}" if run else folder


def scan(folder: Path) -> list[Dump]:
    """List the tensors in `step3/NAME.npy`, `3/NAME.npy`, `NAME_step3.npy` and, for step 0, `NAME.npy`."""
    dumps = []
    for path in sorted(folder.iterdir()):
        if path.is_dir() and (match := _STEP_FOLDER.fullmatch(path.name)):
            dumps += [Dump(int(match[1]), file.stem, file) for file in sorted(path.iterdir()) if _is_tensor(file)]
        elif _is_tensor(path):
            match = _STEP_SUFFIX.fullmatch(path.stem)
            dumps.append(Dump(int(match[2]), match[1], path) if match else Dump(0, path.stem, path))
    return dumps


def _is_tensor(path: Path) -> bool:
    return path.suffix.lower() in READERS and not path.name.startswith(".") and path.is_file()
