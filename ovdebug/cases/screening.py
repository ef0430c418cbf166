"""From a case to what can be replayed. A case may come from anyone, so it is data and nothing more.

Methods and classes come from fixed lists, properties that hold a path or load a library are left out, and paths that
remain are only read. Whatever is left out is named.

A case that you receive is data:

- Only listed methods are called and only listed classes are made. Nothing is unpickled or downloaded.
- Extensions, and any property whose value is a path, are left out and named. Network paths are not opened.
- `CACHE_DIR` is read through a copy in the scratch folder, unless it lies inside the case: a compiled model is code.
- The worker's working folder is the scratch folder.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.cases.folder import BUILD, COMPILED, NUMBERED, Case, Entry
from ovdebug.cases.keywords import IgnoredKeyword, split_keywords
from ovdebug.cases.places import Places, model_of
from ovdebug.cases.results import sequences
from ovdebug.cases.wrappers import unwrapped
from ovdebug.experiments.data import UNKNOWN, Call, Native, Setup, Workload
from ovdebug.experiments.describing import defaults
from ovdebug.experiments.reviving import REVIVABLE
from ovdebug.files import is_remote
from ovdebug.models.exports import TOKENIZER_IRS
from ovdebug.models.gguf import is_gguf
from ovdebug.models.pipelines import DIFFUSING, INSTRUCTIONS, NOT_DIAGNOSED, STAGED, VISION_LANGUAGE
from ovdebug.releases.release import loaded
from ovdebug.runners.pipelines.building import KINDS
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
    "videos_metadata",
    *("prompt", "history", "image", "mask_image", "images", "videos", "raw_speech_input", "text", "texts", "query"),
    *("generation_config", "config", "system_message", "template", "chat_template", "SD_GENERATION_CONFIG"),
    *("VIDEO_GENERATION_CONFIG", "speaker_embedding", "audios", "text_config", "talker_speech_config"),
    # As a bundle holds the calls that ovdebug has made itself.
    *("samples", "whole"),
)
_DEVICE_ARGUMENTS = ("device", "text_encode_device", "denoise_device", "vae_device")
_STAGED_CONFIGS = tuple(f"{one}GenerationConfig" for one in ("", "Whisper", "Image", "Video", "Speech"))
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
    # The calls that give a result and cannot be replayed: the number of each, and why.
    lost: list[tuple[int, str]] = field(default_factory=list)
    # Each keyword with the first call that it was meant for.
    ignored: list[IgnoredKeyword] = field(default_factory=list)
    # The calls that give no result and raised. What they have left behind is not known.
    raised: list[Entry] = field(default_factory=list)
    # Of a compiled model: what the capture noted beside its inferences.
    noticed: list[Entry] = field(default_factory=list)

    @property
    def workload(self) -> Workload:
        return Workload(tuple(self.calls))


@dataclass(frozen=True)
class NotReplayed:
    """A pipeline that cannot be replayed, with the numbers of its calls."""

    pipeline: int
    kind: str
    calls: tuple[int, ...]
    why: str
    # Whether it could not be built, and the script went on to build another.
    is_replaced: bool = False


class _Lost(Exception):
    """A call cannot be replayed."""


def screen(case: Case, model: Path | None) -> tuple[list[Replayable], list[NotReplayed]]:
    """Return the pipelines that can be replayed, and those that cannot. `model` is where one has moved."""
    case = replace(case, entries=unwrapped(case.entries, model))
    builds = {entry.pipeline: entry for entry in case.entries if entry.method == BUILD}
    calls: dict[int, list[tuple[int, Entry]]] = {pipeline: [] for pipeline in builds}
    for number, entry in _numbered(case):
        calls[entry.pipeline].append((number, entry))
    # A model that was compiled and never ran has nothing to judge.
    idle = [
        x for x, one in builds.items() if one.setup.kind == COMPILED and one.finished and not (calls[x] or one.error)
    ]
    builds = {pipeline: build for pipeline, build in builds.items() if pipeline not in idle}
    places = Places.of({model_of(build) for build in builds.values() if not _refusal(build)}, model)
    found, refused = [], []
    for pipeline, build in builds.items():
        is_missing = not (build.setup.model or model_of(build) in places.moved)
        is_replaced = bool(build.error) and pipeline != [*builds][-1]
        # Why GenAI could not build for an NPU is found by building it again.
        is_retried = not is_replaced and build.setup.device == "NPU" and build.setup.kind in KINDS
        if why := _refusal(replace(build, error=None) if is_retried else build) or (_why_missing(build) * is_missing):
            numbers = tuple(number for number, entry in calls[pipeline] if entry.method.startswith(NUMBERED))
            refused.append(NotReplayed(pipeline, build.setup.kind, numbers, why, is_replaced))
        else:
            found.append(_Screen(case, places).pipeline(build, calls[pipeline]))
    return found, refused


def _numbered(case: Case) -> Iterator[tuple[int, Entry]]:
    number = 0
    for entry in case.entries:
        if entry.method != BUILD:
            yield number, entry
            number += entry.method.startswith(NUMBERED)


def _refusal(build: Entry) -> str | None:
    if build.setup.kind.startswith("OV"):
        return "of optimum-intel's `generate`, only that of a language model with a cache in its state is followed"
    if build.setup.kind not in (*KINDS, COMPILED):
        why = NOT_DIAGNOSED.get(build.setup.kind, "ovdebug does not know its stages")
        return f"{why}. Each of its IRs can be diagnosed with --input"
    if build.error:
        return f"building it failed ({build.error})"
    if build.arguments.get("in_chat"):
        return "its chat began before the capture did"
    # An image pipeline may compile later.
    if not (
        build.setup.device or build.arguments.get("earlier") or (build.setup.kind in DIFFUSING and build.setup.model)
    ):
        return "it was built before the capture began"
    return None


def _why_missing(build: Entry) -> str:
    if build.arguments.get("earlier"):
        return "it was built before the capture began. Give its model's folder with --model"
    if build.setup.kind == COMPILED:
        return "its model came from no IR file, or was edited. Save it with ov.save_model, and give that with --model"
    return "its model was given in memory. Give the folder with --model"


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


@dataclass
class _Screen:
    case: Case
    places: Places
    omitted: list[str] = field(default_factory=list)

    def pipeline(self, build: Entry, calls: list[tuple[int, Entry]]) -> Replayable:
        found = Replayable(self._setup(build), omitted=self.omitted, built=build)
        if found.setup.kind == COMPILED:
            numbered = [(number, entry) for number, entry in calls if entry.method.startswith(NUMBERED)]
            found.numbers, found.captured = [number for number, _ in numbered], [entry for _, entry in numbered]
            return replace(found, noticed=[entry for _, entry in calls if not entry.method.startswith(NUMBERED)])
        kind, waiting, in_chat = found.setup.kind, list(build.ignored), False
        for number, entry in calls:
            if entry.method.startswith("wait_") and kind in STAGED:
                # It gives the result of the call that was started before.
                if found.captured and found.captured[-1].method.startswith("start_"):
                    found.captured[-1] = replace(found.captured[-1], result=entry.result, error=entry.error)
                continue
            is_numbered = entry.method.startswith(NUMBERED)
            label = f"call {number}" if is_numbered else entry.method
            in_chat = {"start_chat": True, "finish_chat": False}.get(entry.method, in_chat)
            read, unread = self._keywords(kind, entry, label)
            waiting += unread
            try:
                call = self._staged_call(read, label, in_chat) if kind in STAGED else self._call(read, label)
            except _Lost as why:
                if is_numbered:
                    found.lost.append((number, str(why)))
                else:
                    self.omitted.append(f"{label} ({why})")
                continue
            if entry.error and entry.finished and not is_numbered and entry.method != "step":
                found.raised.append(entry)
                continue
            found.calls.append(call.changed(clock=entry.clock) if entry.clock else call)
            if is_numbered:
                found.numbers.append(number)
                found.captured.append(entry)
                found.ignored += [IgnoredKeyword(number, one["given"], one["instead"], one["line"]) for one in waiting]
                waiting = []
        return found

    def _setup(self, build: Entry) -> Setup:
        setup, model = build.setup, self.places.path(model_of(build))
        if not setup.device and build.arguments.get("earlier") and setup.kind not in DIFFUSING:
            setup = replace(setup, device="CPU")
            self.omitted.append("the device, the properties and the calls that the pipeline had before the capture")
        elif build.arguments.get("earlier") and setup.kind != COMPILED:
            self.omitted.append("the calls that the pipeline had before the capture")
        if (
            not setup.model
            and setup.kind != COMPILED
            and ("fingerprint" in build.arguments or "earlier" not in build.arguments)
        ):
            setup = self._from_folder(setup, model)
        elif "generation_config" in setup.properties:
            self.omitted.append("the property generation_config")
            setup = setup.changed(generation_config=None)
        return replace(setup, model=model, properties=self.properties(setup.properties))

    def _from_folder(self, setup: Setup, model: str) -> Setup:
        """Return the setup of a model in memory as it is built from the folder that stands for it."""
        given, tokenizer = setup.properties, setup.properties.get("tokenizer")
        config = given.get("generation_config") or given.get("config") or Native("GenerationConfig")
        path = str(tokenizer.fields["model"]) if tokenizer and tokenizer.type == "Tokenizer" else ""
        if path and not self.places.find(path) and Path(model, TOKENIZER_IRS[0]).is_file():
            self.places = replace(self.places, moved=self.places.moved | {path: model})
        if setup.kind == VISION_LANGUAGE:
            # It has its config from an entry, and takes a tokenizer only with a model in memory.
            self.omitted += [] if self.places.find(path) == model else ["the property tokenizer"]
            return setup.changed(config=None, generation_config=None, tokenizer=None)
        return setup.changed(config=None, generation_config=None if is_gguf(Path(model)) else config)

    def _keywords(self, kind: str, entry: Entry, label: str) -> tuple[Entry, list[dict[str, Any]]]:
        """Return an entry with the arguments that GenAI reads, and the keywords that the script's GenAI ignored."""
        arguments, unread = split_keywords(kind, entry.method, entry.arguments)
        ignored = list(entry.ignored)
        if self.case.release in (None, loaded()):
            ignored += [{"given": key, "instead": instead, "line": entry.line} for key, instead in unread.items()]
        else:  # The script's release may have read them.
            self.omitted += [f"the argument {key} of {label}" for key in unread]
        # GenAI refuses a value of a type that it does not know, even for a keyword that it would ignore.
        refused = [one for one in ignored if re.search(rf"\b{re.escape(one['given'])}\b", entry.error or "")]
        self.omitted += [f"the argument {one['given']} of {label}" for one in refused]
        kept = [one for one in ignored if one not in refused and not entry.refused]
        return replace(entry, arguments=arguments), kept

    def _call(self, entry: Entry, label: str) -> Call:
        needed, known = _METHODS.get(entry.method), (*_OPTIONAL, *defaults("GenerationConfig"))
        arguments = self._values(entry.arguments, f" of {label}")
        if needed is None or not {*needed} <= {*arguments} or entry.refused or not _well_typed(arguments):
            raise _Lost(entry.error or "its method or arguments are not those of a text model")
        self.omitted += [f"the argument {key} of {label}" for key in arguments if key not in (*needed, *known)]
        call = Call(entry.method, {key: value for key, value in arguments.items() if key in (*needed, *known)})
        streamer, reply = arguments.get("streamer"), next(iter(sequences(entry.result)), None)
        if streamer and streamer.fields.get("threaded") and reply is not None:
            call = call.changed(streamer=streamer.changed(reply=reply))
        config = arguments.get("generation_config", Native(""))
        unlimited = isinstance(config, Native) and not {"max_new_tokens", "max_length"} & {*arguments, *config.fields}
        if not entry.finished and entry.method == "generate" and unlimited:
            self.omitted.append(f"whatever {label} would generate after {_INTERRUPTED_LIMIT} tokens")
            return call.changed(max_new_tokens=_INTERRUPTED_LIMIT)
        return call

    def _staged_call(self, entry: Entry, label: str, in_chat: bool) -> Call:
        """Its arguments keep their order, for the pipeline's kind to name. A limit stands for a streamer's stop."""
        # With paged attention, a VLMPipeline refuses a template.
        is_refused = entry.refused or (entry.method == "set_chat_template" and entry.error)
        if entry.method not in _STAGED_METHODS or is_refused:
            raise _Lost(entry.error or "ovdebug does not replay its method")
        given = {key: value for key, value in entry.arguments.items() if key not in ("streamer", "callback")}
        listed = [None if isinstance(x, Native) and x.type == UNKNOWN else x for x in given.pop("args", [])]
        if entry.method == "compile":
            devices = {key: given.pop(key) for key in _DEVICE_ARGUMENTS if key in given}
            if not all(isinstance(x, str) and _DEVICES.fullmatch(x) for x in (*listed, *devices.values())):
                raise _Lost("its device is unknown")
            return Call(entry.method, self.properties(given) | devices | {"args": listed})
        streamer = entry.arguments.get("streamer", Native("")).fields
        if streamer.get("status") == "CANCEL" and in_chat:
            raise _Lost("its streamer cancelled a turn of a chat")
        if in_chat and (given.get("videos") or any(isinstance(x, list) and x for x in listed[2:])):
            raise _Lost("it has a video in a chat")
        given |= {"max_new_tokens": int(streamer["generated"])} if streamer.get("generated") else {}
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
                is_remote(value) or Path(value).resolve().is_relative_to(self.case.folder.resolve())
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
        # Parsers do not change a reply. What they made of it is judged from the script's own result.
        for key, value in ((key, value) for key, value in given.items() if key != "parsers"):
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
                model=self.places.path(value.fields["model"]), properties=self.properties(value.fields["properties"])
            )
        fields = self._values(value.fields, whose)
        if value.type == "AdapterConfig":
            fields["adapters"] = [one | {"path": self.places.path(one["path"])} for one in fields["adapters"]]
        return Native(value.type, fields)
