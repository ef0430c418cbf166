"""Folders of tensor files: which file holds which tensor at which step."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ovdebug.files import file_stem
from ovdebug.formats import debug_tree, gpu, ieb, llamacpp, nodes, npuw, registry
from ovdebug.formats.detection import SUFFIXES

_STEP_FOLDER = re.compile(r"(?:step[ _-]?)?(\d+)", re.IGNORECASE)
_STEP_SUFFIX = re.compile(r"(.+)[._-]step[_-]?(\d+)", re.IGNORECASE)
_ARCHIVES = (".npz", ".safetensors", ".pt", ".pth", ".json")
_INPUT_NODES = ("Input", "parameter")


@dataclass(frozen=True, slots=True)
class Dump:
    """One tensor of a folder. `member` names it within a file that holds several."""

    step: int
    name: str
    path: Path
    kind: str = "layer"
    member: str | None = None
    # The shape of a flat file's tensor, where its tool always gives the same one.
    shape: tuple[int, ...] | None = None
    # The tool that wrote it, where that dumps a whole run: "GPU", "CPU", "NPUW", "transformers" or "llama.cpp".
    tool: str | None = None


def step_file(folder: Path, run: int, step: int, name: str, suffix: str) -> Path:
    """Return where a reference folder keeps a tensor."""
    return run_folder(folder, run) / f"step{step:04d}" / f"{file_stem(name)}{suffix}"


def run_folder(folder: Path, run: int) -> Path:
    """Return the folder of one run. The first run needs none of its own."""
    return folder / f"run{run}" if run else folder


def scan(folder: Path) -> list[Dump]:
    """List a tool's dumps, and the tensors in `step3/NAME.npy`, `3/NAME.npy`, `NAME_step3.npy` and `NAME.npy`."""
    with registry.reading(folder):
        subfolders = [path for path in _listed(folder) if path.is_dir()]
    dumps = _scan_files(folder)
    for path in subfolders:
        if match := _STEP_FOLDER.fullmatch(path.name):
            dumps += _scan_files(path, int(match[1]))
    return dumps


def scan_archive(path: Path, step: int = 0) -> list[Dump]:
    """List the tensors of one file under the names that it gives them. A file of a format without names has none."""
    tool = "transformers" if path.name.endswith(debug_tree.SUFFIX) else None
    return [
        Dump(step + (member.step or 0), member.name, path, member=member.key, tool=tool)
        for member in registry.members(path) or []
    ]


def _scan_files(folder: Path, step: int | None = None) -> list[Dump]:
    with registry.reading(folder):
        files = [path for path in _listed(folder) if path.suffix.lower() in SUFFIXES and path.is_file()]
    if trees := [path for path in files if path.name.endswith(debug_tree.SUFFIX)]:
        return [dump for tree in trees for dump in scan_archive(tree, step or 0)]
    ports: dict[int, list[nodes.Port]] = defaultdict(list)
    dumps: list[Dump] = []
    for path in files:
        if port := ieb.port_of(path) or gpu.port_of(path):
            ports[port.step].append(port)
        else:
            dumps += _file_dumps(path, step)
    for iteration in ports.values():
        iteration.sort(key=lambda port: port.order)
        for port, name in zip(iteration, nodes.name_ports(iteration), strict=True):
            kind = "input" if port.kind in _INPUT_NODES else "layer"
            dumps.append(Dump(port.step if step is None else step, name, port.path, kind, tool=port.plugin))
    return dumps


def _file_dumps(path: Path, step: int | None) -> Iterator[Dump]:
    suffix = path.suffix.lower()
    dump = Dump(step or 0, path.stem, path)
    if step is None and (match := _STEP_SUFFIX.fullmatch(path.stem)):
        dump = Dump(int(match[2]), match[1], path)
    if suffix in _ARCHIVES:
        if suffix != ".json" or _is_polygraphy(path):
            whole_step = _STEP_FOLDER.fullmatch(path.stem) if step is None else None
            found = scan_archive(path, int(whole_step[1]) if whole_step else dump.step)
            # One tensor in a file is known by the file's name, like a .npy file's.
            yield from found if len(found) > 1 or whole_step or suffix == ".json" else [dump]
    elif path.name.startswith(llamacpp.PREFIX):
        if known := llamacpp.place(path):
            yield replace(dump, name=known[0], shape=known[1], tool="llama.cpp")
    elif npuw.sidecar_of(path):
        if suffix == ".bin" or not path.with_suffix(".bin").exists():
            number, name = npuw.place(path) or (dump.step, dump.name)
            yield Dump(number, name, path, tool="NPUW")
    elif not npuw.is_index(path):
        yield dump


def _is_polygraphy(path: Path) -> bool:
    """Tell results from the configurations that lie in many a folder."""
    with registry.reading(path), path.open("rb") as file:
        return re.match(rb'[^{]*\{\s*"lst"', file.read(64)) is not None


def _listed(folder: Path) -> list[Path]:
    """Return what a folder shows, with layer 2 before layer 10."""
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name))
