"""From a case to what can be replayed. A case may come from anyone, so it is data and nothing more.

Methods and classes come from fixed lists, properties that hold a path or load a library are left out, and paths that
remain are only read. Whatever is left out is named.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ovdebug.cases.folder import BUILD, NUMBERED, Case, Entry
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import ASKING, Call, Native, Setup, Workload
from ovdebug.experiments.describing import UNKNOWN, defaults
from ovdebug.experiments.reviving import REVIVABLE
from ovdebug.models.pipelines import IMAGE, INSTRUCTIONS, STAGED
from ovdebug.runners.pipelines.building import KINDS
from ovdebug.text import counted
from ovdebug.tokens.chat import Chat

# Each method with the arguments that it must have.
_METHODS = {
    "generate": ("inputs",),
    "add_request": ("request_id", "inputs", "generation_config"),
    "step": ("count",),
    "stop": ("call",),
    "cancel": ("call",),
    "start_chat": (),
    "finish_chat": (),
    "set_generation_config": ("config",),
    "set_chat_template": ("template",),
}
_TYPES: dict[str, Any] = {
    "inputs": str | Chat | np.ndarray | Native,
    **dict.fromkeys(("generation_config", "config", "streamer", "adapters", "structured_output_config"), Native),
    **dict.fromkeys(("request_id", "count", "call"), int),
    **dict.fromkeys(("system_message", "template"), str),
    **dict.fromkeys(("stop_strings", "stop_token_ids"), set | list),
}
_STAGED_METHODS = (
    *("generate", "start_chat", "finish_chat", "set_generation_config", "set_chat_template", "reshape", "compile"),
    *("embed", "embed_query", "embed_documents", "start_embed_query_async", "start_embed_documents_async"),
    *("rerank", "start_rerank_async"),
)
_STAGED_ARGUMENTS = (
    *("prompt", "history", "image", "images", "videos", "raw_speech_input", "text", "texts", "query"),
    *("generation_config", "config", "system_message", "template", "chat_template"),
)
_STAGED_CONFIGS = ("GenerationConfig", "WhisperGenerationConfig", "ImageGenerationConfig")
_OPTIONAL = ("generation_config", "streamer", "system_message")
_NEVER = ("extensions", "enable_save_ov_model", "config", "tokenizer_properties", "vision_encoder_properties")
# Such a value names no place outside the worker's own folder.
_WORD = re.compile(r"(?!.*\.\.)[\w+=,. -]*")
_DEVICES = re.compile(r"[A-Z]*(\.\d+)?(:[A-Z0-9.,() -]+)?")
# A call that had to be interrupted may never end by itself.
_INTERRUPTED_LIMIT = 512


@dataclass
class Replayable:
    """One pipeline of a case. `numbers` and `captured` have an item for each call that gives a reply."""

    setup: Setup
    calls: list[Call] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    captured: list[Entry] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    # The build's entry.
    built: Entry | None = None

    @property
    def workload(self) -> Workload:
        return Workload(tuple(self.calls))


def screen(case: Case, model: Path | None) -> tuple[list[Replayable], list[str]]:
    """Return the pipelines that can be replayed, and a sentence on each that cannot. `model` is where it has moved."""
    builds = {entry.pipeline: entry for entry in case.entries if entry.method == BUILD}
    moved = _moved({entry.setup.model for entry in builds.values() if entry.setup.kind in KINDS}, model)
    found, refused = {}, [f"The case is incomplete: {case.failure}"] if case.failure else []
    for number, entry in builds.items():
        if why := _refusal(entry, moved):
            calls = sum(one.pipeline == number and one.method.startswith(NUMBERED) for one in case.entries)
            refused.append(
                f"Pipeline {number}, a {entry.setup.kind} with {counted(calls, 'call')}, was not replayed: {why}."
            )
        else:
            found[number] = Replayable(entry.setup, built=entry)
    screens = {number: _Screen(case.folder, moved, model, one.omitted) for number, one in found.items()}
    for number, one in found.items():
        properties = screens[number].properties(one.setup.properties)
        one.setup = replace(one.setup, model=screens[number].path(one.setup.model), properties=properties)
    for number, entry in _numbered(case):
        if (owner := found.get(entry.pipeline)) is None:
            continue
        screened = screens[entry.pipeline]
        if call := (screened.staged_call if owner.setup.kind in STAGED else screened.call)(entry, number):
            owner.calls.append(call)
            if call.method.startswith(NUMBERED):
                owner.numbers.append(number)
                owner.captured.append(entry)
    return list(found.values()), refused


def _numbered(case: Case) -> Iterator[tuple[int, Entry]]:
    number = 0
    for entry in case.entries:
        if entry.method != BUILD:
            yield number, entry
            number += entry.method.startswith(NUMBERED)


def _refusal(build: Entry, moved: dict[str, str]) -> str | None:
    if build.setup.kind not in KINDS:
        return "ovdebug does not know its stages. Each of its IRs can be diagnosed with --input"
    if build.error:
        return f"building it failed ({build.error})"
    if not (build.setup.device or (build.setup.kind == IMAGE and build.setup.model)):  # That one may compile later.
        return "it was built before the capture began"
    if not (build.setup.model or "" in moved):
        return "its model was given in memory. Give the folder with --model"
    return None


def _moved(models: set[str], model: Path | None) -> dict[str, str]:
    if model is None:
        return {}
    gone = models if len(models) == 1 else {one for one in models if is_remote(one) or not (one and Path(one).exists())}
    if len(gone) != 1:
        raise OvdebugError(
            f"The case has {len(models)} models, of which {len(gone)} are not here, so it is unclear which --model "
            "stands for. Put all but one where the script had them."
        )
    return dict.fromkeys(gone, str(model.absolute()))


def _well_typed(arguments: dict[str, Any]) -> bool:
    empty = defaults("GenerationConfig")
    for key, value in arguments.items():
        items = value if isinstance(value, list) and key in ("inputs", "generation_config") else [value]
        wanted = _TYPES.get(key) or (int | float if isinstance(empty.get(key), int | float) else object)
        if not items or not all(isinstance(item, wanted) for item in items):
            return False
        if key in ("generation_config", "config") and not all(_well_typed(item.fields) for item in items):
            return False
    return True


def is_remote(path: str) -> bool:
    return re.match(r"[\\/]{2}", path) is not None


@dataclass
class _Screen:
    case: Path
    moved: dict[str, str]
    model: Path | None
    omitted: list[str]

    def path(self, given: Any) -> str:
        """Return where a model or an adapter is now: where it was, or by its name in or beside the moved model."""
        if (path := str(given)) in self.moved:
            return self.moved[path]
        name = PureWindowsPath(path).name
        near = [self.model / name, self.model.absolute().parent / name] if self.model else []
        # Looking at a network path would already send something.
        for place in [*([] if is_remote(path) else [Path(path)]), *near]:
            if path and place.exists():
                return str(place.absolute())
        raise OvdebugError(
            f"The case needs {path}, which is not on this machine. Give the model's folder with --model, and put "
            "adapters and a draft model in it or beside it."
        )

    def call(self, entry: Entry, number: int) -> Call | None:
        needed, known = _METHODS.get(entry.method), (*_OPTIONAL, *defaults("GenerationConfig"))
        label = f"call {number}" if entry.method in ASKING else entry.method
        arguments = self._values(entry.arguments, f" of {label}")
        if needed is None or not {*needed} <= {*arguments} or entry.refused or not _well_typed(arguments):
            self.omitted.append(f"{label} ({entry.error or 'its method or arguments are not those of a text model'})")
            return None
        self.omitted += [f"the argument {key} of {label}" for key in arguments if key not in (*needed, *known)]
        call = Call(entry.method, {key: value for key, value in arguments.items() if key in (*needed, *known)})
        config = arguments.get("generation_config", Native(""))
        unlimited = isinstance(config, Native) and not {"max_new_tokens", "max_length"} & {*arguments, *config.fields}
        if not entry.finished and entry.method == "generate" and unlimited:
            self.omitted.append(f"whatever {label} would generate after {_INTERRUPTED_LIMIT} tokens")
            return call.changed(max_new_tokens=_INTERRUPTED_LIMIT)
        return call

    def staged_call(self, entry: Entry, number: int) -> Call | None:
        """Its arguments keep their order, for the pipeline's kind to name. A streamer only looks on."""
        if entry.method.startswith("wait_"):
            return None
        label = f"call {number}" if entry.method.startswith(NUMBERED) else entry.method
        if entry.method not in _STAGED_METHODS or entry.refused:
            self.omitted.append(f"{label} ({entry.error or 'ovdebug does not replay its method'})")
            return None
        given = {key: value for key, value in entry.arguments.items() if key not in ("streamer", "callback")}
        listed = [None if isinstance(x, Native) and x.type == UNKNOWN else x for x in given.pop("args", [])]
        if entry.method == "compile":
            if not all(isinstance(x, str) and _DEVICES.fullmatch(x) for x in (*listed, given.get("device", ""))):
                self.omitted.append("compile (its device is unknown)")
                return None
            return Call(entry.method, self.properties(given) | {"args": listed})
        known = {*_STAGED_ARGUMENTS, *(key for config in _STAGED_CONFIGS for key in defaults(config))}
        self.omitted += [f"the argument {key} of {label}" for key in given if key not in known]
        kept = {key: value for key, value in given.items() if key in known}
        return Call(entry.method, self._values(kept | {"args": listed}, f" of {label}"))

    def properties(self, given: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in self._values(given, "").items():
            if isinstance(value, dict) and key not in _NEVER:
                kept[key] = self.properties(value)
            elif self._is_harmless(key, value):
                kept[key] = value
            else:
                self.omitted.append(f"the property {key}")
        return kept

    def _is_harmless(self, key: str, value: Any) -> bool:
        if key == "CACHE_DIR":
            # The cache is read through a copy. A compiled model is code, so one that came with the case is not read.
            return isinstance(value, str) and not (
                is_remote(value) or Path(value).resolve().is_relative_to(self.case.resolve())
            )
        if (key == "config" and isinstance(value, Native)) or (key in INSTRUCTIONS and isinstance(value, str)):
            return True
        if isinstance(value, list):
            return all(self._is_harmless(key, item) for item in value) and key not in _NEVER
        is_word = isinstance(value, str) and _WORD.fullmatch(value) is not None
        return key not in _NEVER and (is_word or isinstance(value, Native | int | float))

    def _values(self, given: dict[str, Any], whose: str) -> dict[str, Any]:
        """Return the items that can be made again, with their paths and properties screened."""
        kept = {}
        for key, value in given.items():
            try:
                kept[key] = self._value(value, whose)
            except LookupError as error:
                self.omitted.append(f"{key}{whose} ({error.args[0]})")
        return kept

    def _value(self, value: Any, whose: str) -> Any:
        if isinstance(value, list):
            return [self._value(item, whose) for item in value]
        if isinstance(value, dict):
            return self._values(value, whose)
        if not isinstance(value, Native):
            return value
        if value.type not in REVIVABLE:
            raise LookupError(value.fields.get("what") if value.type == UNKNOWN else f"a {value.type}")
        if value.type in ("Tokenizer", "draft_model"):
            if not _DEVICES.fullmatch(str(value.fields["device"])):
                raise LookupError("its device is unknown")
            return value.changed(
                model=self.path(value.fields["model"]), properties=self.properties(value.fields["properties"])
            )
        fields = self._values(value.fields, whose)
        if value.type == "AdapterConfig":
            fields["adapters"] = [one | {"path": self.path(one["path"])} for one in fields["adapters"]]
        return Native(value.type, fields)
