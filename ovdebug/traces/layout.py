"""The trace format on disk, version 1.

A recording that was closed, also by an error in the run, has this format. Every later ovdebug opens it. The folder
holds `manifest.json` and the safetensors files that it lists.

The manifest's keys:
- `format`, `version`: `"ovdebug-trace"` and 1.
- `complete`: False when the run was killed or failed.
- `statistics_only`, `versions`: A boolean; package names with their versions.
- `runs`: For each run: `producer`, `model`, `device`, `backend`, `weights` (their narrowest type), `emulate`, `prompt`,
  `text`, `properties`, `generation`, `notes`, `sequences` with `prompt_ids` and the `tokens` taken at each step, and
  optionally the `error` of a call that failed, the ids that a pipeline `returned`, the `scores` of beams, the patterns
  of its `taps`, and the `build`: the processor, and a hash of the tapped layers.
- `steps`: `{"run": 0, "step": 3, "files": [...]}`. A large step has several files; of two tensors with one name, the
  later counts.

A tensor's key is its name. In a pipeline of several models it starts with `model/`. Sequences after the first add `#1`,
and beams `#0.1` (sequence and beam, with `?` for an unknown sequence).

Each file's metadata has `tensors`, a JSON list in the order of the run, with each tensor's `name`, `kind`, OpenVINO
`type` and `shape`, and where they apply its first `position`, `assigned` and `statistics`. Types under 8 bits are
stored as flat U8 in OpenVINO's bit order, and string tensors as `strings` in that list.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.formats.buffers import require_parsable
from ovdebug.formats.detection import refuse_pointer
from ovdebug.formats.registry import reading
from ovdebug.traces import journal
from ovdebug.traces.event import Run, Tokens

FORMAT = "ovdebug-trace"
# A recording has version 2 while it lasts: its runs and steps are in the journal. Closed, it needs only version 1.
VERSION, CLOSED_VERSION = 2, 1
MANIFEST = "manifest.json"
JOURNAL = "journal.jsonl"
# The key, in each safetensors file's metadata, of the JSON list that describes its tensors.
INDEX = "tensors"


@dataclass(frozen=True, slots=True)
class Manifest:
    """What a trace says of itself. `files` maps a run's number, and then a step, to the files that hold it."""

    complete: bool
    statistics_only: bool
    versions: dict[str, str]
    runs: list[Run]
    files: dict[int, dict[int, list[Path]]]


def part_name(run: int, step: int, serial: int) -> str:
    return f"run{run}-step{step:05d}-{serial}.safetensors"


def is_part(name: str) -> bool:
    """Whether `part_name` gives such a name."""
    return bool(re.fullmatch(r"run\d+-step\d{5,}-\d+\.safetensors", name))


def is_trace(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    """Read and check a trace's manifest."""
    path, what = folder / MANIFEST, "manifest"
    try:
        data = json.loads(content := _read(path))
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] > VERSION:
            raise OvdebugError(
                f"{path} is a trace of format {data['version']}, but this ovdebug reads up to {VERSION}. "
                "Upgrade ovdebug."
            )
        if data["version"] > CLOSED_VERSION:
            try:
                lines = _read(folder / JOURNAL)
            except OvdebugError:
                if _read(path) == content:
                    raise
                return read_manifest(folder)  # The recording has closed just now.
            path, what = folder / JOURNAL, "journal"
            data["runs"], data["steps"] = journal.replay(lines)
        runs = [_run(entry) for entry in data["runs"]]
        files: dict[int, dict[int, list[Path]]] = {}
        for step in data["steps"]:
            files.setdefault(int(step["run"]), {})[int(step["step"])] = [_inside(path, name) for name in step["files"]]
        return Manifest(bool(data["complete"]), bool(data["statistics_only"]), dict(data["versions"]), runs, files)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise OvdebugError(f"{path} is not the {what} of a trace ({cause}). Copy or record it again.") from error


def _read(path: Path) -> bytes:
    with reading(path):
        require_parsable(path.stat().st_size, "JSON")
        refuse_pointer(content := path.read_bytes())
    return content


def _run(entry: dict[str, Any]) -> Run:
    sequences = [Tokens([*map(int, one["prompt_ids"])], [*map(int, one["tokens"])]) for one in entry["sequences"]]
    known = {key: entry[key] for key in Run.__slots__ if key in entry}
    known.update(properties=dict(entry["properties"]), generation=dict(entry["generation"]))
    known.update(build=dict(entry.get("build", {})), taps=[*map(str, entry.get("taps", []))])
    known.update(notes=[*map(str, entry["notes"])], sequences=sequences)
    if known.get("returned") is not None:
        known.update(returned=[[*map(int, ids)] for ids in entry["returned"]])
    if known.get("scores") is not None:
        known.update(scores=[*map(float, entry["scores"])])
    return Run(**known)


def _inside(listing: Path, name: str) -> Path:
    if not isinstance(name, str) or any(mark in name for mark in "/\\:\0") or not name.endswith(".safetensors"):
        raise OvdebugError(f"{listing} names {name!r}, which is outside the trace. Record it again.")
    return listing.parent / name
