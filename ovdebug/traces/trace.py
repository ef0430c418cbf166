"""Reading a recorded trace, or a folder or an archive of tensors as if it were one."""

import json
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath, file_stem
from ovdebug.formats import folders
from ovdebug.formats.detection import refuse_pointer
from ovdebug.formats.nodes import node_key
from ovdebug.formats.safetensors import Archive
from ovdebug.formats.stored import Stored
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.statistics import Statistics
from ovdebug.tensors.view import View
from ovdebug.text import counted, listing, nearest, visible
from ovdebug.traces import layout
from ovdebug.traces.dumps import DumpOpener, notes_on
from ovdebug.traces.event import Run


@dataclass(frozen=True, slots=True)
class TraceEntry:
    """One tensor of a trace, not yet read. In a statistics-only trace it has `statistics` and no values."""

    name: str
    kind: str
    # Takes the tensor that this one will be compared with, if any, which lends its shape to a file without one.
    open: Callable[[View | None], Stored]
    statistics: Statistics | None = None
    type: str | None = None
    shape: tuple[int, ...] | None = None
    # The position in the sequence of the first row.
    position: int | None = None


class Trace:
    """The tensors of one run, by step and name: `trace[0, "logits"]`. Files are read when asked for.

    A file is mapped only while the values that an entry gave are in use, so the folder can be removed in between.
    Without `run` it shows the first, and a comparison takes them all. `dtype` is the type of a folder's raw files.
    """

    def __init__(self, folder: StrPath, run: int | None = None, *, dtype: Any = None) -> None:
        self.folder, self.chosen, self._dtype = Path(folder), run is not None, dtype
        if not self.folder.exists():
            raise OvdebugError(f"{folder} does not exist. Give a recorded trace, a folder of tensor files or a file.")
        self._manifest = layout.read_manifest(self.folder) if layout.is_trace(self.folder) else None
        self.runs = len(self._manifest.runs) if self._manifest else folders.count_runs(self.folder)
        self._show(run or 0)

    def at(self, run: int) -> "Trace":
        """Return another run of the same folder, as one of them all. The manifest is not read again."""
        other = copy(self)
        other._show(run)
        return other

    def _show(self, run: int) -> None:
        folder, dtype = self.folder, self._dtype
        if not 0 <= run < self.runs:
            raise OvdebugError(f"{folder} holds {counted(self.runs, 'run')}, so there is no run {run}.")
        # The files of a folder that may hold values, and that no reader takes.
        self.skipped: list[str] = []
        self._cache: dict[int, dict[str, TraceEntry]] = {}
        self._files = self._manifest.files.get(run, {}) if self._manifest else {}
        self._dumps: dict[int, list[folders.Dump]] = {}
        if folder.is_file():
            dumps = folders.scan_archive(folder) or [folders.Dump(0, folder.stem, folder)]
        else:
            dumps, unread = ([], []) if self._manifest else folders.scan(folder, run, raw=dtype is not None)
            self.skipped = [path.relative_to(folder).as_posix() for path in unread]
        for dump in dumps:
            self._dumps.setdefault(dump.step, []).append(dump)
        self._open_dump = DumpOpener(None if dtype is None else element_type(dtype))
        self._tools = {dump.tool for dump in dumps if dump.tool}
        self.run = self._manifest.runs[run] if self._manifest else Run("files", run, notes=notes_on(self._tools))
        self.steps = sorted(self._files or self._dumps)
        if not self.steps and self.skipped:
            raise OvdebugError(f"{folder} has only files of no known format: {listing(self.skipped)}. Give --dtype.")
        if not self.steps:
            raise OvdebugError(
                f"{folder} holds no tensors. Expected a trace, or files such as step0/logits.npy. Check the path."
            )

    @property
    def recorded(self) -> bool:
        """Whether this is a trace of `record`, rather than a folder of files."""
        return self._manifest is not None

    @property
    def whole_run(self) -> bool:
        """Whether the tensors come from another run of a whole model, so that rounding has added up in them."""
        return self.recorded or bool(self._tools)

    @property
    def ordered(self) -> bool:
        """Whether a step's tensors are listed in the order in which they were computed."""
        return self.recorded or self._tools == {"CPU"}

    @property
    def complete(self) -> bool:
        """False when the recording was killed or ended in an error."""
        return self._manifest is None or self._manifest.complete

    @property
    def statistics_only(self) -> bool:
        return self._manifest is not None and self._manifest.statistics_only

    @property
    def versions(self) -> dict[str, str]:
        return self._manifest.versions if self._manifest else {}

    @property
    def prompt_ids(self) -> list[int]:
        """The ids that the first sequence was fed at step 0."""
        return self.run.sequences[0].prompt_ids if self.run.sequences else []

    @property
    def tokens(self) -> list[int]:
        """The token that the first sequence took at each step."""
        return self.run.sequences[0].tokens if self.run.sequences else []

    def names(self, step: int | None = None) -> list[str]:
        """Return the names at one step, or at any, in the order of the run."""
        steps = self.steps if step is None else [step]
        return list(dict.fromkeys(name for one in steps for name in self.entries(one)))

    def entries(self, step: int) -> dict[str, TraceEntry]:
        """Return a step's tensors by name; none for a step that the trace lacks."""
        if step not in self._cache:
            # One step at a time, so that memory does not grow with the trace.
            self._cache = {step: self._recorded_entries(step) if self._manifest else self._file_entries(step)}
        return self._cache[step]

    def find(self, step: int, name: str) -> TraceEntry | None:
        """Return a tensor's entry, also where a file name had to stand in for its name."""
        entries = self.entries(step)
        if self._manifest or name in entries:
            return entries.get(name)
        return entries.get(file_stem(name)) or entries.get(node_key(name))

    def __getitem__(self, key: tuple[int, str]) -> np.ndarray:
        step, name = key
        if step not in self.steps:
            raise OvdebugError(f"{self.folder} has no step {step}. It has {listing(self.steps)}.")
        if (entry := self.find(step, name)) is None:
            closest = nearest(name, self.entries(step))
            raise OvdebugError(f"{self.folder} has no {name!r} at step {step}. Closest: {closest}.")
        return np.array(entry.open(None).view.array())

    def __contains__(self, key: tuple[int, str]) -> bool:
        return self.find(*key) is not None

    def __repr__(self) -> str:
        return f"<Trace {visible(str(self.folder))}: {counted(len(self.steps), 'step')}>"

    def _file_entries(self, step: int) -> dict[str, TraceEntry]:
        dumps: dict[str, folders.Dump] = {}
        for dump in self._dumps.get(step, []):
            if (first := dumps.setdefault(dump.name, dump)) is not dump:
                raise OvdebugError(f"{first.path} and {dump.path} both hold {dump.name!r} at step {step}. Remove one.")
        return {name: TraceEntry(name, dump.kind, partial(self._open_dump, dump)) for name, dump in dumps.items()}

    def _recorded_entries(self, step: int) -> dict[str, TraceEntry]:
        entries = {}
        for path in self._files.get(step, []):
            try:
                with path.open("rb") as file:
                    refuse_pointer(file.read(64))
                archive = Archive(path)
                for item in json.loads(archive.metadata[layout.INDEX]):
                    statistics = Statistics(**item["statistics"]) if "statistics" in item else None
                    opener = partial(self._open_recorded, path, archive, item)
                    described = item["type"], tuple(item["shape"]), item.get("position")
                    entries[item["name"]] = TraceEntry(str(item["name"]), item["kind"], opener, statistics, *described)
            except (OSError, OvdebugError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise _damaged(path, error) from error
        return entries

    def _open_recorded(self, path: Path, archive: Archive, item: dict[str, Any], like: View | None) -> Stored:
        if self.statistics_only:
            raise OvdebugError(f"{self.folder} holds statistics and no values. Record it again with values.")
        try:
            element = element_type(item["type"])
            if element.kind == "string":
                return Stored(View.of_array(np.array(item["strings"], dtype=str).reshape(item["shape"])))
            view = archive.view(item["name"])
            if not element.packed:
                return Stored(view)
            packed = View.of_bytes(view.storage, element, item["shape"])
            if view.shape != (element.nbytes(packed.size),):
                raise ValueError(f"{item['name']!r} has the wrong length")
            return Stored(packed)
        except (OSError, OvdebugError, ValueError, KeyError, TypeError) as error:
            raise _damaged(path, error) from error


def as_trace(trace: "Trace | StrPath", dtype: Any = None) -> Trace:
    return trace if isinstance(trace, Trace) else Trace(trace, dtype=dtype)


def _damaged(path: Path, error: Exception) -> OvdebugError:
    cause = str(error).rstrip(".") if not isinstance(error, KeyError) else f"it lacks {error}"
    return OvdebugError(f"Cannot read {path} of the trace: {cause}. Copy the whole folder, or record it again.")
