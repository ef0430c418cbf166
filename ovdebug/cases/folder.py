"""The case format on disk, version 2.

Every later ovdebug opens this format, and version 1, which lacks `fingerprint`, `intact`, an entry's keys from `line`
on, compiled models and child processes.

The files:
- `case.json`: `format` (`"ovdebug-case"`), `version`, the `script`, the `machine` as `ovdebug env --json` gives it, the
  number of `entries` (null if the process died), a `failure` if one could not be written, and why it is `empty`.
- `entries/00000.json`, ...: One build or call each, in order.
- `entries/00000.safetensors`, ...: That entry's tensors, if it has any.
- `entries/00000.jsonl`, ...: The inferences of a language model in that entry: a line with the inputs, and one with the
  outcome.
- `entries/crashed`, `entries/stopped`: Empty while the process runs. They get its stack at a crash or at SIGTERM.
- `processes/*/`: A case for each child process, in order.
- `unheard-*.txt`: Why a child's Python could not run ovdebug.
- `entries/intact`: One byte while the capture runs, and none once it has lost an entry. It is removed when `case.json`
  says how the capture ended.

An entry's keys:
- `pipeline`, `method`, `arguments`: The pipeline's number, and the call with its arguments by name.
- `result`, `error`: What came back.
- `finished`, `refused`: Whether the call ended by itself, and whether GenAI refused its arguments' types.
- `ending`: `hung` for a call that `check` had to end. A replay of such a case ends it too.
- `line`: The innermost line of the user's code, such as `app.py:12`.
- `ignored`: Each keyword that GenAI did not read: the name `given`, the name to use `instead`, and its `line`.
- `clock`: If the template prints the time: the local time with its offset and its zone, such as
  `2026-03-01T09:30:00+01:00 CET`.
- `streamed`, `parsers`: The text or the tokens that its streamer was given, and its parsers with their arguments.
- `files`: For each picture or sound that was found in a `file`: its `errors` as it is, as BGR and as GRB, or its
  `rate`.

A model that the script compiled has the `kind` `CompiledModel`. Its methods are `infer`, with `inputs`, `request` and
`state`; `infer_tokens` and optimum-intel's `generate`, each with a `.jsonl`; and the notes `unrecorded` and
`overwritten`. A line of inputs has `ids`, `positions`, `beams`, the shape of the `mask` with its `hidden` runs, the
`request`, the `line`, and how many tokens the script `kept` in the state. An outcome has each row's `top` ids, their
`logits`, the `totals` of the softmax and each column's `best`; or an `error`.

The method `build` has the arguments `kind`, `model`, `device` and `properties`. One from before the capture is
`earlier`. A model in memory has an empty `model`, and a `fingerprint` of its graph and a sample of its weights. A text
whose name suggests a secret, such as `HF_TOKEN` or `api_key`, is stored as `unknown`. `step` has the `count` of steps
in a row, and `stop` and `cancel` the pipeline's `call` whose handle they act on; dropping a handle is a `stop`. A
`streamer` that ended a reply has its `status`, the number of its `writes`, and whether it was `threaded`; for
`VLMPipeline` also how many tokens were `generated`. What JSON lacks is an object with the key `$`:

`$` - stands for:
- `Native`: One of GenAI's objects: its `type` and `fields`. A config has only the fields that are not the default. The
  type `unknown` says `what` could not be held.
- `Chat`: A `ChatHistory`: `messages`, `tools`, `extra_context`.
- `array`, `floats`: The tensor, or the list of floats, of this `name` in the safetensors file.
- `set`, `tuple`, `dict`, `float`: Their `items`, or the `value` `nan` or `inf`.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from ovdebug.cases.endings import Ending, ending_of
from ovdebug.cases.secrets import without_secrets
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import ASKING, Call, Native, Setup, Workload
from ovdebug.experiments.documents import read_document, write_document
from ovdebug.files import make_private_folder, read_text, write_text, writing
from ovdebug.releases.release import Number, number_in
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.clock import moment_of

FORMAT = "ovdebug-case"
VERSION = 2
MANIFEST = "case.json"
BUILD = "build"
# The folder that has a case for each child process.
PROCESSES = "processes"
# The kind of a model that the script has compiled itself, and its entries: one inference, one sequence of tokens, the
# end of what was kept of it, and an output that was written over.
COMPILED, INFER, INFER_TOKENS = "CompiledModel", "infer", "infer_tokens"
UNRECORDED, OVERWRITTEN = "unrecorded", "overwritten"
# How the methods that give a result begin. Those calls are numbered.
NUMBERED = (*ASKING, "embed", "rerank", "start_embed", "start_rerank", INFER)
_INTACT = "entries/intact"
_LOST = "the capture could not write all that the script did, as on a full disk"
_CLASSES = {kind.__name__: kind for kind in (Native, Chat)}


@dataclass(frozen=True)
class Entry:
    """A pipeline's build, or one of its calls.

    One that is not `finished` was interrupted if it has an `error`. Without one, the script's process ended in it.
    `refused` means that GenAI did not take the arguments' types, so nothing ran.
    """

    pipeline: int
    method: str
    arguments: dict[str, Any]
    finished: bool = False
    result: Any = None
    error: str | None = None
    refused: bool = False
    # Where the script made it, such as "app.py:12".
    line: str | None = None
    # The keywords of the call or of its configs that GenAI did not read: `given`, `instead` and `line`.
    ignored: list[dict[str, Any]] = field(default_factory=list)
    # When it was made, if the chat template prints the time.
    clock: str | None = None
    # The text or the tokens that its streamer was given, and the parsers of its config or its streamer.
    streamed: str | list[int] | None = None
    parsers: list[Native] = field(default_factory=list)
    # For each of its pictures or sounds that was found in a file: how the two compare.
    files: list[dict[str, Any]] = field(default_factory=list)
    # The inferences of a language model that it made, as passes.py reads them.
    passes: list[dict[str, Any]] = field(default_factory=list)
    # How its process ended, if that was in this call.
    ending: Ending | None = None

    @property
    def call(self) -> Call:
        return Call(self.method, self.arguments)

    @property
    def setup(self) -> Setup:
        return Setup(*(self.arguments[key] for key in ("kind", "model", "device", "properties")))


@dataclass(frozen=True)
class Case:
    folder: Path
    entries: list[Entry]
    # The facts of each device that the script's machine had.
    devices: list[dict[str, Any]]
    # The release of its OpenVINO.
    release: Number | None
    # Why something that the script did could not be written.
    failure: str | None
    # Why the script is thought to have run no model.
    empty: str | None = None


class CaseWriter:
    """Each entry is on disk before its call starts, and again with the outcome."""

    def __init__(self, folder: Path, script: str | None = None) -> None:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            holds = "holds a case already" if is_case(folder) else "exists and is not empty"
            raise OvdebugError(f"{folder} {holds}. Capture into a new folder, or remove this one.")
        self.folder, self.count = folder.absolute(), 0
        self._lock = threading.Lock()
        self._journal: tuple[int, BinaryIO] | None = None
        make_private_folder(folder)
        # A script's arguments may hold secrets, and no replay needs them.
        name = [Path(script).name] if script else None
        self._manifest = {"format": FORMAT, "version": VERSION, "script": name, "machine": {}, "entries": None}
        self.note()

    def note(self, **facts: Any) -> None:
        """Add to the manifest."""
        self._manifest |= facts
        write_text(self.folder / MANIFEST, json.dumps(self._manifest, indent=2))

    def write(self, entry: Entry, number: int | None = None) -> int:
        """Add an entry, or replace the one of this number. Return its number."""
        with self._lock:
            place = self.count if number is None else number
            write_document(_entry_path(self.folder, place), vars(entry), lambda kind: kind.__name__)
            self.count = max(self.count, place + 1)
        return place

    def append(self, number: int, item: dict[str, Any]) -> None:
        """Add a line to an entry's journal. That is quicker than writing the entry again, and survives a crash."""
        line = json.dumps(item, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        with self._lock:
            if self._journal is None or self._journal[0] != number:
                self.close()
                with writing(path := _entry_path(self.folder, number).with_suffix(".jsonl")):
                    self._journal = number, path.open("ab")
            with writing(self.folder):
                self._journal[1].write(line)
                self._journal[1].flush()

    def close(self) -> None:
        if journal := self._journal:
            self._journal = None
            with suppress(OSError):  # Whoever wrote the line has heard of it.
                journal[1].close()


class Seal:
    """A file that a running capture empties when it loses an entry. That needs neither space nor a right to write."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _INTACT
        with writing(self._path):
            self._path.parent.mkdir(exist_ok=True)
            self._file: BinaryIO = self._path.open("wb", buffering=0)
            self._file.write(b"1")

    def tear(self) -> None:
        with suppress(OSError, ValueError):
            self._file.truncate(0)

    def close(self, is_noted: bool) -> None:
        """The file is needed until the manifest says how the capture ended."""
        with suppress(OSError):
            self._file.close()
            if is_noted:
                self._path.unlink()


def entries_of(setup: Setup, workload: Workload) -> list[Entry]:
    """Return those of calls that ovdebug makes itself. They have no results."""
    built = {"kind": setup.kind, "model": setup.model, "device": setup.device, "properties": setup.properties}
    calls = [Call(BUILD, without_secrets(built)), *workload.calls]
    return [Entry(0, one.method, one.arguments, finished=True) for one in calls]


def is_case(path: Path) -> bool:
    """A reproducer has a case.json too, but no entries."""
    return (path / MANIFEST).is_file() and not (path / "module.xml").exists()


def read_case(folder: Path) -> Case:
    """Return the script's own entries, and then those of each process that it started."""
    case = _read_process(folder)
    for child in (_read_process(one.parent) for one in sorted((folder / PROCESSES).glob(f"*/{MANIFEST}"))):
        first = max((one.pipeline + 1 for one in case.entries), default=0)
        entries = [*case.entries, *(replace(one, pipeline=one.pipeline + first) for one in child.entries)]
        machine = case if case.devices else child
        case = Case(folder, entries, machine.devices, machine.release, case.failure or child.failure, case.empty)
    if note := next(folder.glob("unheard-*.txt"), None):
        why = f"a child process used OpenVINO, and its Python could not run ovdebug ({read_text(note)[:200]})."
        return replace(case, failure=case.failure or why)
    return case


def _read_process(folder: Path) -> Case:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] > VERSION:
            raise OvdebugError(
                f"{path} is a case of format {manifest['version']}, but this ovdebug reads up to {VERSION}. "
                "Upgrade ovdebug."
            )
        present = len(list((folder / "entries").glob("[0-9]*.json")))
        entries, built = [], set()
        for number in range(max(present, manifest["entries"] or 0)):
            path = _entry_path(folder, number)
            entries.append(_checked(Entry(**read_document(path, _CLASSES.__getitem__))))
            if (path := path.with_suffix(".jsonl")).is_file():
                entries[-1] = replace(entries[-1], passes=_read_journal(path))
            built |= {entries[-1].pipeline} if entries[-1].method == BUILD else set()
            if entries[-1].pipeline not in built:
                raise ValueError("its pipeline was never built")
        path = folder / MANIFEST
        devices = [dict(facts) for facts in manifest["machine"].get("devices", {}).values()]
        release = number_in(manifest["machine"].get("versions", {}).get("openvino", ""))
        is_torn = (folder / _INTACT).is_file() and not (folder / _INTACT).stat().st_size
        failure = manifest.get("failure") or (_LOST if is_torn else None)
        if failure and entries and not (entries[-1].finished or entries[-1].error):
            entries.pop()  # Its outcome was lost, which must not pass for a crash.
        ending = "stopped" if failure else ending_of(folder, manifest["entries"] is not None)
        entries = [replace(one, ending=one.ending or ending) if _is_open(one) else one for one in entries]
        return Case(folder, entries, devices, release, failure and str(failure), manifest.get("empty"))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else getattr(error, "strerror", None)
        raise OvdebugError(
            f"Cannot read {path} of the case: {cause or error}. Copy the whole folder, or capture the script again."
        ) from error


def _read_journal(path: Path) -> list[dict[str, Any]]:
    """A line with a pass's inputs is followed by one with its outcome. The last may have been cut off."""
    passes: list[dict[str, Any]] = []
    for item in map(json.loads, path.read_bytes().split(b"\n")[:-1]):
        passes.append(item if "ids" in item else passes.pop() | item)
    return passes


def _is_open(entry: Entry) -> bool:
    if entry.method == INFER_TOKENS:
        return bool(entry.passes) and not {"top", "error"} & {*entry.passes[-1]}
    return not (entry.finished or entry.error)


def _checked(entry: Entry) -> Entry:
    if not (isinstance(entry.pipeline, int) and isinstance(entry.method, str) and isinstance(entry.arguments, dict)):
        raise ValueError("it is not an entry")
    texts = [entry.line, entry.clock, *(one[key] for one in entry.ignored for key in ("given", "instead", "line"))]
    if not all(isinstance(text, str | None) for text in texts):
        raise ValueError("it is not an entry")
    if not (isinstance(entry.streamed, str | list | None) and all(isinstance(x, Native) for x in entry.parsers)):
        raise ValueError("it is not an entry")
    for one in entry.files:
        figures = one["errors"] if "errors" in one else [one["rate"]] * 3
        if not (
            isinstance(one["file"], str) and len(figures) == 3 and all(isinstance(x, int | float) for x in figures)
        ):
            raise ValueError("it is not an entry")
    if entry.clock:
        moment_of(entry.clock)
    if entry.method == BUILD:
        setup = entry.setup
        if (
            not all(isinstance(x, str) for x in (setup.kind, setup.model, setup.device))
            or type(setup.properties) is not dict
        ):
            raise ValueError("it is not a pipeline's setup")
    return entry


def _entry_path(folder: Path, number: int) -> Path:
    return folder / "entries" / f"{number:05d}.json"
