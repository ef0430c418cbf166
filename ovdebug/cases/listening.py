"""Standing between a script and GenAI's classes, to write down what passes."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import openvino_genai as genai
from openvino_genai import py_openvino_genai as binding

from ovdebug.cases.arguments import construction, named_arguments, with_model
from ovdebug.cases.folder import BUILD, NUMBERED, CaseWriter, Entry
from ovdebug.cases.looking import Looking, call_through
from ovdebug.cases.streamers import counting
from ovdebug.errors import OvdebugError, caveats, native_reason
from ovdebug.experiments.data import ASKING, Native
from ovdebug.experiments.describing import Describer
from ovdebug.models.tokenizers import suited
from ovdebug.releases.processes import here
from ovdebug.runners.environment import describe_environment
from ovdebug.runners.pipelines.building import TEXT_KINDS
from ovdebug.runners.pipelines.calls import LiveCall
from ovdebug.runners.pipelines.opening import Session, note_chat
from ovdebug.runners.pipelines.session import TappedSession
from ovdebug.text import visible

# Methods that only read something.
_UNRECORDED = ("_", "get_", "has_", "is_")
# These warn, and a warning belongs to the line that called them.
_WARNING = ("start_chat", "finish_chat")


@dataclass
class _Pipeline:
    number: int
    kind: str
    session: Session | None = None
    template: str = ""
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
    """The classes are changed in place, so names that were imported before the capture began are heard too."""

    def __init__(self, writer: CaseWriter, looking: Looking | None = None) -> None:
        self._writer, self._looking = writer, looking
        self._describe = Describer()
        self._pipelines: weakref.WeakKeyDictionary[Any, _Pipeline] = weakref.WeakKeyDictionary()
        self._handles: weakref.WeakKeyDictionary[Any, _Handle] = weakref.WeakKeyDictionary()
        self._unsaved: dict[int, _Handle] = {}
        self._templates_set: set[str] = set()
        self._said: set[str] = set()
        self._inside = threading.local()
        self._failed = False
        self.built = self.calls = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            patch = partial(self._patch, stack)
            for name, kind in vars(binding).items():
                if isinstance(kind, type) and name.endswith(("Pipeline", "PipelineBase")):
                    patch(kind, "__init__", self._build)
                    for method, member in list(vars(kind).items()):
                        is_method = type(member).__name__ == "instancemethod"
                        if is_method and (method == "__call__" or not method.startswith(_UNRECORDED)):
                            patch(kind, method, self._call)
            for kind in (genai.Adapter, genai.AdapterConfig, genai.Tokenizer):
                patch(kind, "__init__", self._make)
            for method in ("read", "read_all", "stop", "cancel"):
                patch(binding.GenerationHandle, method, self._use_handle)
            patch(genai.Tokenizer, "set_chat_template", self._set_template)
            for module in (genai, binding):
                patch(module, "draft_model", self._make)
            stack.callback(self._save_handles)
            yield

    def _patch(self, stack: ExitStack, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def heard(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._inside, "busy", False):
                return original(*args, **kwargs)
            if name not in _WARNING:
                return handler(name, original, *args, **kwargs)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = handler(name, original, *args, **kwargs)
            for warning in caught:
                warnings.warn(warning.message, stacklevel=2)
            return result

        stack.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, heard)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """What ovdebug does itself is not heard, and its failure does not become the script's."""
        self._inside.busy = True
        try:
            yield
        except Exception as error:
            if not self._failed:
                cause = error if isinstance(error, OvdebugError) else f"{type(error).__name__}: {native_reason(error)}."
                print(f"ovdebug: the case is incomplete. {cause}", file=sys.stderr)
                with suppress(OvdebugError):
                    self._writer.note(failure=str(cause))
            self._failed = True
        finally:
            self._inside.busy = False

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
                self._describe.note(made, Native(kind, self._describe(vars(found))))
        return result

    def _set_template(
        self, name: str, original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(tokenizer, *args, **kwargs)
        self._templates_set.add(tokenizer.chat_template)

    def _build(self, name: str, original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> None:
        entry = None
        with self._own_work():
            found = construction(args, kwargs)
            state = self._register(pipeline)
            entry = Entry(state.number, BUILD, {"kind": state.kind, **self._describe(vars(found))})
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

        return self._recorded(entry, build)[1]

    def _register(self, pipeline: Any) -> _Pipeline:
        if not self.built:
            self._writer.note(machine=asdict(describe_environment()))
        kind = next(base.__name__ for base in type(pipeline).__mro__ if base.__module__ == binding.__name__)
        state = self._pipelines[pipeline] = _Pipeline(self.built, kind)
        self.built += 1
        return state

    def _call(self, name: str, original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, method = LiveCall(name, args, kwargs), partial(original, pipeline)
        name = "generate" if name == "__call__" else name
        entry, streamer = None, None
        with self._own_work():
            state = self._pipelines.get(pipeline) or self._found_late(pipeline)
            if name == "step":
                if state.dropped:
                    self._catch_up(state)
                state.steps += 1
            else:
                self._catch_up(state, pipeline)
                named = named_arguments(name, state.kind in TEXT_KINDS, args, kwargs)
                if state.kind in TEXT_KINDS and (streamer := counting(named.get("streamer"))):
                    call = call.with_streamer(streamer.stand_in)
                described = self._describe(named) | ({"streamer": streamer.described()} if streamer else {})
                entry = Entry(state.number, name, described)
                state.asked += name in ASKING
                self.calls += name.startswith(NUMBERED)
        session = self._pipelines[pipeline].session if pipeline in self._pipelines else None
        work = partial(call_through, session, pipeline, call, method)
        if entry is None:
            return work()
        number, result = self._recorded(entry, work, lambda: {"streamer": streamer.described()} if streamer else {})
        if name == "add_request" and number is not None:
            self._handles[result] = _Handle(state, state.asked - 1, number, entry)
            weakref.finalize(result, state.dropped.append, state.asked - 1)
        return result

    def _recorded(
        self, entry: Entry, work: Callable[[], Any], learnt: Callable[[], dict[str, Any]] = dict
    ) -> tuple[int | None, Any]:
        """Do the script's work between two writes of its entry. `learnt` gives arguments that are known only after."""
        number, result = None, None
        finished = True
        with self._own_work():
            number = self._writer.write(entry)
        try:
            result = work()
        except BaseException as error:
            finished, refused = isinstance(error, Exception), isinstance(error, TypeError)
            entry = replace(entry, error=f"{type(error).__name__}: {native_reason(error)[:300]}", refused=refused)
            raise
        finally:
            with self._own_work():
                described = None if entry.method == "add_request" else self._describe(result)
                done = replace(entry, arguments=entry.arguments | learnt(), finished=finished, result=described)
                self._writer.write(done, number)
        return number, result

    def _found_late(self, pipeline: Any) -> _Pipeline:
        """Register a pipeline that was built before the capture, or by a factory. What it was built of is unknown."""
        state = self._register(pipeline)
        self._writer.write(
            Entry(state.number, BUILD, {"kind": state.kind, **vars(construction((), {}))}, finished=True)
        )
        return state

    def _catch_up(self, state: _Pipeline, pipeline: Any = None) -> None:
        """Write what has happened since the last entry and has none of its own."""
        if state.steps:
            self._writer.write(Entry(state.number, "step", {"count": state.steps}, finished=True))
            state.steps = 0
        while state.dropped:
            self._writer.write(Entry(state.number, "stop", {"call": state.dropped.pop(0)}, finished=True))
        self._save_handles()
        if self._templates_set and hasattr(pipeline, "get_tokenizer"):
            template = pipeline.get_tokenizer().chat_template
            if template != state.template and template in self._templates_set:
                state.template = template
                self._writer.write(Entry(state.number, "set_chat_template", {"template": template}, finished=True))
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
                self._writer.write(Entry(known.pipeline.number, name, {"call": known.call}, finished=True))
        return result

    def _save_handles(self) -> None:
        while self._unsaved:
            _, known = self._unsaved.popitem()
            result = Native("GenerationOutput", {"generated_ids": known.tokens})
            self._writer.write(replace(known.entry, finished=True, result=result), known.number)
