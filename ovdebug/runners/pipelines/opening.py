"""`open_pipeline`.

- The backend is the one that GenAI would use untapped; taps that it cannot take are an error.
- `pipe.notes`, the warnings and a trace state what was changed: prefix caching is off except for a hybrid, prompts are
  not split, and pipelines other than those for text and VLMs run with `NUM_STREAMS=0`. `prefix_caching=True` keeps the
  cache; then only logits can be assigned.
- `verify=True` repeats the first call without taps, and leaves the outcome in `pipe.tap_check`.
- Hooks run on a worker thread. Their exceptions, and Ctrl-C, come out of `generate` with their own type.
- Beams have `rows.beam` and `rows.parent_beam` under SDPA. Under paged attention their ancestry is unknown, and
  `sequence` is None.
- Whisper's sequences are its 30-second pieces. Its language detection comes first, with `sequence` None.
- Chats, `ChatHistory`, batches, adapters, grammars, eviction and GGUF files all work. So do `AUTO` and `HETERO` where
  they stand for the CPU alone. `CACHE_DIR` is left out of a tapped build.
- With a `draft_model` or `prompt_lookup`, a pass holds tokens that are taken back. The pipeline then runs untapped, and
  a stepper replays the tokens that were kept, as on a GPU. A replay takes no adapters and no assignment, and gives
  events for `generate` only.
- KV events show values as they enter the cache. The stepper shows them as the cache holds them.

A pipeline or a stepper frees its taps and its compiled model with the last reference to it, not at the end of its
`with` block. A closed stepper can be started again. The mapping of the original weights goes at Python's next full
collection.

- A tapped pipeline is built from a folder `.ovdebug-*` of links, in the temporary folder or else beside the model's. It
  is removed once neither the pipeline nor its tokenizer maps a file in it, or else at exit. What a killed process
  leaves, or Windows refuses to remove at exit, goes when a pipeline is tapped an hour or more later.
- OpenVINO 2026.4 itself keeps a thread and its kernel cache for every model with SDPA that it has compiled: about 3 MiB
  for SmolLM2-135M. `CPU_RUNTIME_CACHE_CAPACITY=0` prevents that, and makes steps slower.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ovdebug.checks.comparison import compare
from ovdebug.errors import OvdebugError, OvdebugWarning, TapWarning
from ovdebug.files import StrPath
from ovdebug.models.exports import Export, find_export
from ovdebug.runners.devices import check_device, has_taps, under_emulation
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.calls import LiveCall, numbers, outcome
from ovdebug.runners.pipelines.replay import ReplaySession
from ovdebug.runners.pipelines.session import NO_PAGED_ATTENTION, TappedSession
from ovdebug.runners.pipelines.stages import StagesSession
from ovdebug.runners.request import check_emulation
from ovdebug.traces.event import Hook, Run, as_hooks, finish
from ovdebug.traces.patterns import Patterns, as_patterns

Session = TappedSession | ReplaySession

_WHOLE_CALLS = ("generate", "__call__", "embed", "embed_documents", "embed_query", "rerank")
_PART_CALLS = ("step", "add_request", "start_embed_documents_async", "start_embed_query_async")
_WAITS = ("wait_embed_documents", "wait_embed_query")
# The methods that run a model.
RUNNING_CALLS = (*_WHOLE_CALLS, *_PART_CALLS, *_WAITS)


@dataclass(frozen=True, slots=True)
class TapCheck:
    """A call's result with taps and without. True when tapping changed nothing."""

    same: bool
    tapped: list[Any]
    untapped: list[Any]
    edited: bool

    def __bool__(self) -> bool:
        return self.same

    @property
    def is_unexplained(self) -> bool:
        """Whether the result changed although no hook edited the run."""
        return not (self.same or self.edited)

    def __str__(self) -> str:
        if self.same:
            return "Tapping did not change the result."
        cause = "The hooks' edits, or tapping," if self.edited else "Tapping"
        return f"{cause} changed the result: {str(self.tapped)[:200]} against {str(self.untapped)[:200]} untapped."


class _Additions:
    """What a tapped pipeline has beyond GenAI's class."""

    _session: Session | None
    _untapped: Callable[[], Any] | None
    _hooks: list[Hook]
    last_run: Run
    tap_check: TapCheck | None = None
    in_chat = False

    @property
    def notes(self) -> list[str]:
        """What ovdebug had to change, and what it could not know."""
        return self.last_run.notes

    @contextmanager
    def also_calling(self, hook: Hook) -> Iterator[None]:
        """Give the events to one more hook, after the others."""
        self._hooks.append(hook)
        try:
            yield
        finally:
            self._hooks.pop()

    def _run(self, call: LiveCall, method: Callable[..., Any]) -> Any:
        if (session := self._session) is None:
            raise OvdebugError("This pipeline is closed. Use it inside its `with open_pipeline(...)` block.")
        try:
            result = session.call(self, call, method)
        finally:
            self.last_run = session.run
        if self._untapped and call.method in _WHOLE_CALLS and not self.in_chat:
            build, self._untapped = self._untapped, None
            self._verify(build(), call.with_streamer(None), result, session.assigned)
        return result

    def _verify(self, plain: Any, call: LiveCall, tapped: Any, edited: bool) -> None:
        if hasattr(plain, "set_generation_config"):
            plain.set_generation_config(self.get_generation_config())  # type: ignore[attr-defined]
        untapped = getattr(plain, call.method)(*call.args, **call.kwargs)
        ours, theirs = numbers(tapped), numbers(untapped)
        same = outcome(tapped) == outcome(untapped) if ours is None else bool(compare(ours, theirs))
        self.tap_check = TapCheck(same, outcome(tapped), outcome(untapped), edited)
        self.notes.append(str(self.tap_check))
        if not same:
            warnings.warn(str(self.tap_check), OvdebugWarning, stacklevel=4)


@contextmanager
def open_pipeline(
    pipeline_class: Any,
    model: Export | StrPath,
    device: str = "CPU",
    *,
    taps: Patterns = (),
    hooks: Hook | Iterable[Hook] = (),
    prefix_caching: bool = False,
    verify: bool = False,
    portable: bool = False,
    emulate: str | None = None,
    weights: str | None = None,
    **properties: Any,
) -> Iterator[Any]:
    """Yield one of GenAI's pipelines, whose inputs, outputs and tapped layers go to the hooks.

    `pipe.notes` says what had to be changed. `prefix_caching` keeps that on. `verify` repeats the first call without
    taps and leaves the outcome in `pipe.tap_check`. `portable` runs the pipeline untapped and replays its tokens, as
    on a GPU or an NPU. Other keywords go to the pipeline.
    """
    kind, all_hooks, patterns = building.kind_of(pipeline_class), list(as_hooks(hooks)), as_patterns(taps)
    device, properties = check_device(device, properties), under_emulation(properties, emulate)
    export = find_export(model, weights)
    session = new_session(kind, export, device, properties, patterns, all_hooks, prefix_caching, portable, emulate)
    pipeline = session.build(partial(building.construct, _tapped_class(pipeline_class), kind, device), kind, properties)
    if isinstance(session, TappedSession):
        session.last_as_long_as(pipeline)
    pipeline._session, pipeline._hooks, pipeline.last_run = session, all_hooks, session.run
    untapped = partial(building.construct, pipeline_class, kind, device, export.gguf or export.loadable, properties)
    # Speculative decoding runs untapped already, and GenAI uses a draft model up in one build.
    pipeline._untapped = untapped if verify and not building.speculates(properties) else None
    for note in session.run.notes:
        warnings.warn(note, OvdebugWarning if note == NO_PAGED_ATTENTION else TapWarning, stacklevel=3)
    try:
        yield pipeline
    finally:
        pipeline._session = pipeline._untapped = None
    finish(all_hooks)


def new_session(
    kind: str,
    export: Export,
    device: str,
    properties: Mapping[str, Any],
    taps: Sequence[str],
    hooks: Sequence[Hook],
    prefix_caching: bool,
    portable: bool = False,
    emulate: str | None = None,
) -> Session:
    """Return the session that can show such a pipeline's layers."""
    export.require_tokenizer()
    if has_taps(device) and not portable and not building.speculates(properties):
        return TappedSession(export, device, taps, hooks, check_emulation(emulate, device), prefix_caching)
    if emulate:
        raise OvdebugError(
            f"Emulating {emulate} needs in-line taps on the CPU. "
            "Leave the device, `portable` or speculative decoding out."
        )
    if kind in building.TEXT_KINDS:
        return ReplaySession(export, device, taps, hooks)
    return StagesSession(export, device, taps, hooks, None, False)


def note_chat(session: Session | None, call: LiveCall) -> None:
    """Tell a session of `start_chat` or `finish_chat`. Only a replay needs to know the history."""
    if isinstance(session, ReplaySession):
        session.conversation.note(call.method, *call.args, *call.kwargs.values())
    elif isinstance(session, StagesSession):
        session.tell(call)


@cache
def _tapped_class(base: Any) -> Any:
    def routed(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._run(LiveCall(name, args, kwargs), partial(getattr(base, name), self))

        return method

    def chat(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            self.in_chat = name == "start_chat"
            note_chat(self._session, LiveCall(name, args, kwargs))
            return getattr(base, name)(self, *args, **kwargs)

        return method

    members = {name: routed(name) for name in RUNNING_CALLS if name in dir(base)}
    members |= {name: chat(name) for name in ("start_chat", "finish_chat") if hasattr(base, name)}
    return type(base)(base.__name__, (base, _Additions), members)
