"""Folders of tensor files: which file holds which tensor at which step.

A folder of dumps, or a file of named tensors, opens as a trace for `show`, `compare`, `--check` and `Trace`. A plugin's
iteration is the step. Other files go by `step3/NAME.npy`, `NAME_step3.npy`, `step3.npz` or, for step 0, `NAME.npy`. Any
other subfolder becomes part of the name. Dumps of whole runs get the limits of traces, unless a tolerance is given.

GPU and CPU dumps pair by node name and port; of a node's inputs, only the first pairs across plugins. A node takes its
module's path, and so pairs with a trace, where its name shows that it ends the module: an embedding, an RMS norm, an
activation module, a block's second residual add, or a projection with one of the usual names (`q_proj`, `down_proj`,
`lm_head`). The first input of a projection or a norm is `<path>:input`. Other nodes keep their names; `--map` pairs
them.

Plugins fold an operation into the node before it, and a dump does not say so:

- `gate_proj` and `fc1` pair only if the activation has a file of its own.
- On GPU, `up_proj`, `o_proj` and `down_proj` do not pair if the dump has the block's norms but lacks the multiply or
  add that follows them. A dump of chosen layers cannot show that, so they pair, and a mismatch comes with a warning.

A file whose layout is refused, or that no reader takes, is listed and makes the comparison incomplete; `--dtype` reads
the latter as raw values. Documents, scripts, and logs or JSON files without a list of values are left out. A damaged
file stops the comparison.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ovdebug.files import as_text, file_stem
from ovdebug.formats import debug_tree, gpu, ieb, llamacpp, nodes, npuw, registry
from ovdebug.formats.detection import SUFFIXES

_STEP_FOLDER = re.compile(r"(?:step[ _-]?)?(\d+)", re.IGNORECASE)
_STEP_SUFFIX = re.compile(r"(.+)[._-]step[_-]?(\d+)", re.IGNORECASE)
_ARCHIVES = (".npz", ".safetensors", ".pt", ".pth", ".json")
_RUN_FOLDER = re.compile(r"run(0|[1-9]\d{0,4})")
_DOCUMENTS = (".md", ".rst", ".log", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".py", ".sh", ".bat", ".xml", ".html")
# A configuration may list an id or two. A log begins with words or a time.
_VALUES = {
    ".json": re.compile(r'^\s*\[[\s\[]*-?\d|":\s*\[[\s\[]*-?\d+([.eE]|(\s*,\s*-?\d+){2})'),
    ".log": re.compile(r"\A(?=\D*\d)[-+\d\s.,eEnaif]*\Z"),
}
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
    return folder / f"run{run}" if run or (folder / "run0").is_dir() else folder


def scan(folder: Path, run: int, raw: bool) -> tuple[list[Dump], list[Path]]:
    """List one run's tensors, and the files that may hold values but that no reader takes. `raw` takes those as bytes.

    Besides a tool's dumps, tensors are `step3/NAME.npy`, `3/NAME.npy`, `NAME_step3.npy` and `NAME.npy`. Any other
    subfolder becomes part of the name.
    """
    dumps: list[Dump] = []
    unread: list[Path] = []
    seen: set[Path] = set()

    def walk(place: Path, step: int | None, prefix: str) -> None:
        seen.add(place.resolve())
        with registry.reading(place):
            paths = _listed(place)
            files = [path for path in paths if path.is_file() and not _is_document(path)]
            known = [path for path in files if _has_reader(path, raw)]
        unread.extend(sorted({*files} - {*known}))
        dumps.extend(replace(dump, name=prefix + dump.name) for dump in _scan_files(known, step))
        for path in paths:
            if not path.is_dir() or path.resolve() in seen or (place == folder and _RUN_FOLDER.fullmatch(path.name)):
                continue
            if step is None and (match := _STEP_FOLDER.fullmatch(path.name)):
                walk(path, int(match[1]), prefix)
            elif path.name != "__pycache__":
                walk(path, step, f"{prefix}{path.name}/")

    if not run and (folder / "run0").is_dir():
        walk(folder, None, "")
    walk(run_folder(folder, run), None, "")
    return dumps, unread


def count_runs(folder: Path) -> int:
    """The folder itself is run 0, unless there is a `run0` in it."""
    numbers = (_RUN_FOLDER.fullmatch(path.name) for path in folder.glob("run*") if path.is_dir())
    return 1 + max((int(match[1]) for match in numbers if match), default=0)


def scan_archive(path: Path, step: int = 0) -> list[Dump]:
    """List the tensors of one file under the names that it gives them. A file of a format without names has none."""
    tool = "transformers" if path.name.endswith(debug_tree.SUFFIX) else None
    return [
        Dump(step + (member.step or 0), member.name, path, member=member.key, tool=tool)
        for member in registry.members(path) or []
    ]


def _is_document(path: Path) -> bool:
    """Tell what lies beside tensors in many a folder, unless it holds a list of values after all."""
    suffix = path.suffix.lower()
    if suffix not in _VALUES or path.name.endswith(debug_tree.SUFFIX) or (suffix == ".json" and _is_polygraphy(path)):
        return suffix in _DOCUMENTS
    with as_text(path.open("rb"), errors="replace") as file:
        return not _VALUES[suffix].search(file.read(1 << 16))


def _has_reader(path: Path, raw: bool) -> bool:
    if path.suffix.lower() == ".json":
        return path.name.endswith(debug_tree.SUFFIX) or _is_polygraphy(path)
    return path.suffix.lower() in SUFFIXES or raw


def _scan_files(files: list[Path], step: int | None) -> list[Dump]:
    if trees := [path for path in files if path.name.endswith(debug_tree.SUFFIX)]:
        return [dump for tree in trees for dump in scan_archive(tree, step or 0)]
    ports: dict[int, list[nodes.DumpedPort]] = defaultdict(list)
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
    with registry.reading(path), path.open("rb") as file:
        return re.match(rb'[^{]*\{\s*"lst"', file.read(64)) is not None


def _listed(folder: Path) -> list[Path]:
    """Return what a folder shows, with layer 2 before layer 10."""
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name))
