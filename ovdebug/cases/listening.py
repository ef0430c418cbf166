"""Standing between a script and GenAI's classes, to write down what passes."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import openvino_genai as genai
from openvino_genai import py_openvino_genai as binding

from ovdebug.cases.arguments import Construction, construction, named_arguments, with_model
from ovdebug.cases.folder import BUILD, Entry
from ovdebug.cases.keywords import LENIENT_CONFIGS, ignored_by_config, split_keywords
from ovdebug.cases.looking import Looking, call_through
from ovdebug.cases.media import MediaFiles
from ovdebug.cases.parsers import Parsers
from ovdebug.cases.recording import Recording
from ovdebug.cases.secrets import without_secrets
from ovdebug.cases.streamers import Counting, counting, make_text_streamer
from ovdebug.errors import OvdebugError, caveats
from ovdebug.experiments.data import ASKING, Native
from ovdebug.experiments.describing import Describer
from ovdebug.models.pipelines import VISION_LANGUAGE
from ovdebug.models.tokenizers import suited
from ovdebug.releases.processes import here
from ovdebug.runners import patching
from ovdebug.runners.patching import script_line
from ovdebug.runners.pipelines.building import TEXT_KINDS
from ovdebug.runners.pipelines.calls import LiveCall
from ovdebug.runners.pipelines.opening import Session, note_chat
from ovdebug.runners.pipelines.session import TappedSession
from ovdebug.text import visible
from ovdebug.tokens.clock import now, reads_clock

# Methods that only read something.
_UNRECORDED = ("_", "get_", "has_", "is_")
# These warn, and a warning belongs to the line that called them.
_WARNING = ("start_chat", "finish_chat")
# The kinds that have a chat template, and a streamer that can end a reply.
_CHATTING = (*TEXT_KINDS, VISION_LANGUAGE)


@dataclass
class _Pipeline:
    """`built` has the arguments of its build's entry."""

    recording: Recording
    number: int
    kind: str
    built: dict[str, Any]
    in_chat: bool = False
    session: Session | None = None
    # The chat template that a replay has by now. None is for one that is not known.
    template: str | None = None
    asked: int = 0
    # The steps since the last entry.
    steps: int = 0
    # The calls whose handle the script has let go of since then, which stops their request.
    dropped: list[int] = field(default_factory=list)


@dataclass
class _Handle:
    pipeline: _Pipeline
    call: int
    number: int
    entry: Entry
    tokens: list[int] = field(default_factory=list)


class Listener:
    def __init__(self, recording: Callable[[], Recording], looking: Looking | None = None) -> None:
        self._recording, self._looking = recording, looking
        self._describe, self._parsers, self._files = Describer(), Parsers(), MediaFiles()
        self._pipelines: weakref.WeakKeyDictionary[Any, _Pipeline] = weakref.WeakKeyDictionary()
        self._handles: weakref.WeakKeyDictionary[Any, _Handle] = weakref.WeakKeyDictionary()
        self._unsaved: dict[int, _Handle] = {}
        self._templates_set: set[str] = set()
        self._said: set[str] = set()
        # For each config, by identity, the keywords that it has ignored.
        self._ignored: dict[int, list[dict[str, Any]]] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            patch = partial(patching.patch, stack)
            for name, kind in vars(binding).items():
                if isinstance(kind, type) and name.endswith(("Pipeline", "PipelineBase")):
                    patch(kind, "__init__", self._build)
                    for method, member in list(vars(kind).items()):
                        is_method = type(member).__name__ == "instancemethod"
                        if is_method and (method == "__call__" or not method.startswith(_UNRECORDED)):
                            patch(kind, method, self._call_and_warn if method in _WARNING else self._call)
            for kind in (genai.Adapter, genai.AdapterConfig, genai.Tokenizer):
                patch(kind, "__init__", self._make)
            for kind in Parsers.classes():
                patch(kind, "__init__", self._make_parser)
            patch(genai.TextStreamer, "__init__", make_text_streamer)
            stack.enter_context(self._files.watching())
            for method in ("read", "read_all", "stop", "cancel"):
                patch(binding.GenerationHandle, method, self._use_handle)
            patch(genai.Tokenizer, "set_chat_template", self._set_template)
            field = vars(genai.Tokenizer)["chat_template"]
            setter = partial(self._set_template, "chat_template", field.fset)
            patching.replace_member(stack, genai.Tokenizer, "chat_template", field.setter(setter))
            for config in LENIENT_CONFIGS:
                owner = reduce(lambda outer, name: getattr(outer, name, None), config.split("."), binding)
                for method in {"__init__", "update_generation_config"} & {*(vars(owner) if owner else ())}:
                    patch(owner, method, partial(self._configure, config))
            for module in (genai, binding):
                patch(module, "draft_model", self._make)
            yield

    def _own_work(self) -> AbstractContextManager[None]:
        return self._recording().own_work()

    def _construct(self, constructor: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under a release of ovdebug's choosing, a tokenizer that is too new is replaced on its way to GenAI."""
        if here.tokenizers and (model := construction(args, kwargs).model):
            with caveats() as said:
                try:
                    args, kwargs = with_model(suited(Path(model)), args, kwargs)
                except OvdebugError as error:
                    said.append(str(error))
            for note in {*said} - self._said:
                print(visible(f"ovdebug: {note}"), file=sys.stderr)
            self._said |= {*said}
        return constructor(*args, **kwargs)

    def _make(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Note what an object was made of, since it will not tell."""
        own, args = (args[:1], args[1:]) if name == "__init__" else ((), args)
        result = self._construct(partial(original, *own), args, kwargs)
        with self._own_work():
            made = own[0] if own else result
            given = [*args, *kwargs.values()]
            if isinstance(made, genai.AdapterConfig):
                for mode in (value for value in given if isinstance(value, genai.AdapterConfig.Mode)):
                    self._describe.note(made, Native("AdapterConfig", {"mode": self._describe(mode)}))
            elif isinstance(made, genai.Adapter):
                self._describe.adapters += [(made, str(Path(x).absolute())) for x in given if isinstance(x, str | Path)]
            elif (found := construction(args, kwargs)).model:
                kind = "Tokenizer" if name == "__init__" else name
                self._describe.note(made, Native(kind, self._described(found)))
        return result

    def _make_parser(self, name: str, original: Callable[..., Any], made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        with self._own_work():
            self._parsers.note(made, args, kwargs)

    def _described(self, found: Construction) -> dict[str, Any]:
        described = {"model": found.model, "device": found.device, "properties": self._describe(found.properties)}
        return without_secrets(described) | ({"fingerprint": found.fingerprint} if found.fingerprint else {})

    def _configure(
        self, kind: str, name: str, original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        """Note the keywords that a config ignores, for the calls that are later given it."""
        original(config, *args, **kwargs)
        with self._own_work():
            keywords = split_keywords(kind, "generate", kwargs)[0]
            if ignored := _with_line(ignored_by_config(kind, keywords)) + self._ignored_within(keywords.values()):
                weakref.finalize(config, self._ignored.pop, id(config), None)
                known = self._ignored.setdefault(id(config), [])
                known += [one for one in ignored if one not in known]

    def _ignored_within(self, values: Iterable[Any]) -> list[dict[str, Any]]:
        """Return what the configs among these arguments have ignored."""
        found: list[dict[str, Any]] = []
        for value in values if self._ignored else ():
            is_list = isinstance(value, list) and not (value and isinstance(value[0], float))
            found += self._ignored_within(value) if is_list else self._ignored.get(id(value), [])
        return found

    def _set_template(
        self, name: str, original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(tokenizer, *args, **kwargs)
        self._templates_set.add(tokenizer.chat_template)

    def _build(self, name: str, original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> None:
        entry = None
        with self._own_work():
            found = construction(args, kwargs)
            state = self._register(pipeline, self._described(found))
            ignored = self._ignored_within(found.properties.values())
            entry = Entry(state.number, BUILD, state.built, line=script_line(), ignored=ignored)
        if entry is None:
            return original(pipeline, *args, **kwargs)

        def build() -> None:
            if self._looking:
                with self._own_work():
                    state.session = self._looking.build(partial(original, pipeline), state.kind, found)
            if isinstance(state.session, TappedSession):
                state.session.last_as_long_as(pipeline)
            if state.session is None:
                self._construct(partial(original, pipeline), args, kwargs)

        state.recording.around(entry, build)
        with self._own_work():
            self._note_built(state, pipeline, entry)
        return None

    def _note_built(self, state: _Pipeline, pipeline: Any, entry: Entry) -> None:
        """Note what a pipeline starts with that its model's folder would not give."""
        if state.kind in _CHATTING:
            template, tokenizer = pipeline.get_tokenizer().chat_template, entry.setup.properties.get("tokenizer")
            is_from_files = tokenizer is None or tokenizer.type == "Tokenizer"
            state.template = template if is_from_files and template not in self._templates_set else None
        if state.kind == VISION_LANGUAGE and "fingerprint" in entry.arguments:
            self._write_config(state, pipeline)

    def _write_config(self, state: _Pipeline, pipeline: Any) -> None:
        config = self._describe(pipeline.get_generation_config())
        state.recording.write(Entry(state.number, "set_generation_config", {"config": config}, finished=True))

    def _register(self, pipeline: Any, described: dict[str, Any]) -> _Pipeline:
        kind = next(base.__name__ for base in type(pipeline).__mro__ if base.__module__ == binding.__name__)
        recording = self._recording()
        self._pipelines[pipeline] = _Pipeline(recording, recording.new_pipeline(), kind, described | {"kind": kind})
        return self._pipelines[pipeline]

    def _call_and_warn(
        self, name: str, original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = self._call(name, original, pipeline, *args, **kwargs)
        for warning in caught:
            warnings.warn(warning.message, stacklevel=3)
        if state := self._pipelines.get(pipeline):
            state.in_chat = name == "start_chat"
        return result

    def _call(self, name: str, original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._recording().is_on:
            return original(pipeline, *args, **kwargs)
        call, method = LiveCall(name, args, kwargs), partial(original, pipeline)
        name = "generate" if name == "__call__" else name
        entry, streamer = None, None
        with self._own_work():
            state = self._state_of(pipeline)
            if name == "step":
                if state.dropped:
                    self._catch_up(state)
                state.steps += 1
            else:
                self._catch_up(state, pipeline)
                is_text = state.kind in TEXT_KINDS
                named, unread = split_keywords(state.kind, name, named_arguments(name, is_text, args, kwargs))
                given = named.get("streamer") if is_text else call.streamer
                if state.kind in _CHATTING and (streamer := counting(given)):
                    call = call.with_streamer(streamer.stand_in)
                described = without_secrets(self._describe(named))
                described |= {"streamer": streamer.described()} if streamer else {}
                parsers = self._parsers.of_call(pipeline, call) if name == "generate" else []
                files = self._files.compared(state.kind, [*args, *kwargs.values()]) if name == "generate" else []
                ignored = _with_line(unread) + self._ignored_within(named.values())
                clock = now() if name == "generate" and reads_clock(state.template or "") else None
                entry = Entry(state.number, name, described, line=script_line(), ignored=ignored, clock=clock)
                entry = replace(entry, parsers=parsers, files=files)
                state.asked += name in ASKING
        session = self._pipelines[pipeline].session if pipeline in self._pipelines else None
        work = partial(call_through, session, pipeline, call, method)
        if entry is None:
            return work()
        number, result = state.recording.around(entry, work, partial(self._completed, streamer))
        if name == "add_request" and number is not None:
            self._handles[result] = _Handle(state, state.asked - 1, number, entry)
            weakref.finalize(result, state.dropped.append, state.asked - 1)
        return result

    def _completed(self, streamer: Counting | None, entry: Entry, result: Any) -> Entry:
        entry = replace(entry, result=None if entry.method == "add_request" else self._describe(result))
        if streamer is None:
            return entry
        return replace(
            entry, arguments=entry.arguments | {"streamer": streamer.described(result)}, streamed=streamer.seen
        )

    def _state_of(self, pipeline: Any) -> _Pipeline:
        """A pipeline may have been built before this case began. Unless that was heard, its arguments are unknown."""
        if (known := self._pipelines.get(pipeline)) and known.recording is self._recording():
            return known
        built = known.built if known else self._described(Construction())
        state = self._register(pipeline, built | {"earlier": True, "in_chat": bool(known and known.in_chat)})
        if known:
            state.session, state.template, state.in_chat = known.session, known.template, known.in_chat
        state.recording.write_whole(Entry(state.number, BUILD, state.built, finished=True))
        if state.kind in _CHATTING and hasattr(pipeline, "set_generation_config"):
            self._write_config(state, pipeline)
        return state

    def _catch_up(self, state: _Pipeline, pipeline: Any = None) -> None:
        """Write what has happened since the last entry and has none of its own."""
        if state.steps:
            state.recording.write(Entry(state.number, "step", {"count": state.steps}, finished=True))
            state.steps = 0
        while state.dropped:
            state.recording.write(Entry(state.number, "stop", {"call": state.dropped.pop(0)}, finished=True))
        self._save_handles()
        if pipeline is None or state.kind not in _CHATTING:
            return
        if (template := pipeline.get_tokenizer().chat_template) != state.template:
            state.template = template
            state.recording.write(Entry(state.number, "set_chat_template", {"template": template}, finished=True))
            note_chat(state.session, LiveCall("set_chat_template", (template,), {}))

    def _use_handle(self, name: str, original: Callable[..., Any], handle: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(handle, *args, **kwargs)
        with self._own_work():
            if (known := self._handles.get(handle)) and name.startswith("read"):
                outputs = list(result.values()) if isinstance(result, dict) else result
                known.tokens += outputs[0].generated_ids if outputs else []
                self._unsaved[known.number] = known
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    self._save_handles()
            elif known:
                self._catch_up(known.pipeline)
                known.pipeline.recording.write(Entry(known.pipeline.number, name, {"call": known.call}, finished=True))
        return result

    def save_handles(self) -> None:
        with self._own_work():
            self._save_handles()

    def _save_handles(self) -> None:
        while self._unsaved:
            _, known = self._unsaved.popitem()
            result = Native("GenerationOutput", {"generated_ids": known.tokens})
            known.pipeline.recording.write(replace(known.entry, finished=True, result=result), known.number)


def _with_line(unread: dict[str, str | None]) -> list[dict[str, Any]]:
    """Only a keyword's name is kept, since its value may be a secret."""
    return [{"given": str(given), "instead": instead, "line": script_line()} for given, instead in unread.items()]
