"""Writing events to a trace as they come."""

import json
import platform
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath, replacing, write_text, writing
from ovdebug.formats.safetensors import write_arrays
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.packing import pack
from ovdebug.tensors.statistics import measure
from ovdebug.traces import layout
from ovdebug.traces.event import Event, Run
from ovdebug.traces.hooks import Selection
from ovdebug.traces.journal import Journal, facts_of
from ovdebug.traces.patterns import Patterns

# A step that is larger than this, such as a long prompt, is written in several files.
_BUFFER_BYTES = 32 << 20
_element_of = cache(element_type)
_PACKAGES = ("ovdebug", "openvino", "openvino_genai", "openvino_tokenizers", "numpy", "torch", "transformers")


class Recorder:
    """The hook that `record` yields."""

    def __init__(
        self, folder: Path, only: Patterns | None, steps: Container[int] | None, statistics_only: bool, overwrite: bool
    ) -> None:
        if layout.is_trace(folder) and not overwrite:
            raise OvdebugError(f"{folder} already holds a trace. Choose another folder, or ask to overwrite it.")
        if not layout.is_trace(folder) and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise OvdebugError(f"{folder} exists and is not a trace. Record into a new or an empty folder.")
        if layout.is_trace(folder):
            layout.read_manifest(folder)  # Another program's manifest.json is not ours to replace.
        self.folder = folder
        self.recorded = 0
        self._selection = Selection(only)
        self._steps = steps
        self._statistics_only = statistics_only
        self._stale = [path for path in folder.glob("*") if layout.is_part(path.name)]
        self._journal: Journal | None = None
        self._runs: list[Run] = []
        self._numbers: dict[int, int] = {}
        # The run whose step was finished last. Its producer chooses that step's token only afterwards.
        self._awaits_token: int | None = None
        self._finished: dict[tuple[int, int], list[str]] = {}
        self._current: tuple[int, int] | None = None
        self._files: list[str] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._index: dict[str, dict[str, Any]] = {}
        self._buffered = self._serial = 0
        self._closed = False

    def __call__(self, event: Event) -> None:
        if self._closed:
            raise OvdebugError(f"The recording in {self.folder} is closed. Run inside the `with record(...)` block.")
        if (self._steps is None or event.step in self._steps) and self._selection.wants(event):
            self._add(event)
        if event.ends_step:
            self._end_step()
        elif (number := self._awaits_token) is not None:
            self._begin().note(number, self._runs[number])
            # A pipeline learns the token from the next step's inputs, once the hooks have seen those.
            self._awaits_token = number if event.kind == "input" else None

    def close(self, complete: bool) -> None:
        """Write what is left. A step that an error cut short is kept too: it shows how far the run got."""
        self._closed = True
        if self.recorded:
            try:
                self._end_step()
            except OvdebugError:
                self._fold_journal(complete=False)
                raise
            self._fold_journal(complete)
        elif complete:
            self._selection.require_match()
            raise OvdebugError(
                f"Nothing was recorded in {self.folder}. Pass the hook to a Stepper, open_pipeline or watch, "
                "and check that the run reaches the steps asked for."
            )

    def _add(self, event: Event) -> None:
        if (self._numbers.get(id(event.run)), event.step) != self._current:
            self._end_step()
            self._current = self._number_of(event.run), event.step
        name, array = event.key, event.array
        element = event.element or _element_of(array.dtype)
        entry: dict[str, Any] = {"name": name, "kind": event.kind, "type": element.name, "shape": array.shape}
        if positions := event.rows.positions:
            entry["position"] = positions[0]
        if event.assigned:
            entry["assigned"] = True
        if self._statistics_only:
            if element.kind != "string":
                entry["statistics"] = asdict(measure(event.view))
        elif element.kind == "string":
            entry["strings"] = array.reshape(-1).tolist()
        else:
            self._arrays[name] = pack(array, element) if element.packed else array
            self._buffered += array.nbytes
        self._index[name] = entry
        self.recorded += 1
        if self._buffered > _BUFFER_BYTES:
            self._write_part()

    def _number_of(self, run: Run) -> int:
        if id(run) not in self._numbers:
            self._numbers[id(run)] = len(self._runs)
            self._runs.append(run)
        return self._numbers[id(run)]

    def _write_part(self) -> None:
        if not self._index or self._current is None:
            return
        arrays, index, self._arrays, self._index, self._buffered = self._arrays, self._index, {}, {}, 0
        self._begin()
        name = layout.part_name(*self._current, self._serial)
        described = json.dumps([*index.values()], check_circular=False, separators=(",", ":"))
        with replacing(self.folder / name) as scratch:
            write_arrays(scratch, arrays, {layout.INDEX: described})
        self._serial += 1
        self._files.append(name)

    def _end_step(self) -> None:
        self._write_part()
        if self._files and self._current is not None:
            number, step = self._current
            self._finished.setdefault(self._current, []).extend(self._files)
            files, self._files = self._files, []
            if (earlier := self._awaits_token) is not None and earlier != number:
                self._begin().note(earlier, self._runs[earlier])
            self._begin().note(number, self._runs[number], step, files)
            self._awaits_token = number

    def _begin(self) -> Journal:
        """Make the folder a trace without steps, unless that was done. Until then an earlier trace stays whole."""
        if self._journal is None:
            journal = Journal(self.folder / layout.JOURNAL)
            self._write_manifest({"version": layout.VERSION, "complete": False})
            for path in self._stale:
                with writing(path):
                    path.unlink(missing_ok=True)
            self._journal = journal
        return self._journal

    def _fold_journal(self, complete: bool) -> None:
        """Put all that the journal says into the manifest, with whatever the runs have learnt since."""
        self._begin()
        runs = [_run_entry(run, number) for number, run in enumerate(self._runs)]
        steps = [{"run": run, "step": step, "files": files} for (run, step), files in self._finished.items()]
        self._write_manifest({"version": layout.CLOSED_VERSION, "complete": complete, "runs": runs, "steps": steps})
        with suppress(OSError):  # Windows refuses while a reader has it open. The manifest no longer refers to it.
            (self.folder / layout.JOURNAL).unlink()

    def _write_manifest(self, members: dict[str, Any]) -> None:
        manifest = {"format": layout.FORMAT, **members, "statistics_only": self._statistics_only}
        write_text(self.folder / layout.MANIFEST, json.dumps(manifest | {"versions": versions()}, default=str))


@contextmanager
def record(
    folder: StrPath,
    *,
    only: Patterns | None = None,
    steps: Container[int] | None = None,
    statistics_only: bool = False,
    overwrite: bool = False,
) -> Iterator[Recorder]:
    """Yield a hook that writes its events to a trace. Each finished step is on disk before the next one starts."""
    recorder = Recorder(Path(folder), only, steps, statistics_only, overwrite)
    try:
        yield recorder
    except BaseException:
        with suppress(OvdebugError):
            recorder.close(complete=False)
        raise
    recorder.close(complete=True)


_VERSIONS: dict[str, str] = {}


def versions() -> dict[str, str]:
    """Return the versions of Python, the system and the libraries that this process has loaded."""
    if not _VERSIONS:
        _VERSIONS.update(python=platform.python_version(), system=f"{platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        loaded = "openvino_genai" if package == "openvino_tokenizers" else package
        if package not in _VERSIONS and (module := sys.modules.get(loaded)):
            try:
                _VERSIONS[package] = metadata.version(package)
            except metadata.PackageNotFoundError:
                _VERSIONS[package] = getattr(module, "__version__", "unknown")  # A source build has no metadata.
    return dict(_VERSIONS)


def _run_entry(run: Run, number: int) -> dict[str, Any]:
    sequences = [{"prompt_ids": one.prompt_ids, "tokens": one.tokens} for one in run.sequences]
    return facts_of(run) | {"number": number, "sequences": sequences}
