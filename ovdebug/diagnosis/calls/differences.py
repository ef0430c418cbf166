"""How a user's call differs from the same request in the baseline, and how each difference is undone."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.diagnosis.findings import Cause, Origin
from ovdebug.experiments.data import ASKING, Call, Native, Setup, Workload
from ovdebug.experiments.describing import defaults
from ovdebug.experiments.documents import digest
from ovdebug.graph.states import is_hybrid
from ovdebug.kinds.text.baseline import PLAIN_SCHEDULER, Baseline, scheduler_of
from ovdebug.kinds.text.requests import SPECULATION, Request, requests, with_settings
from ovdebug.models.gguf import is_gguf
from ovdebug.tokens.chat import Chat

_SCHEDULER_PHRASES = {
    "enable_prefix_caching": "the prefix cache (enable_prefix_caching)",
    "max_num_batched_tokens": "a limit on batched tokens (max_num_batched_tokens)",
    "use_cache_eviction": "cache eviction",
    "use_sparse_attention": "sparse attention",
}
_ROOM = ("cache_size", "num_kv_blocks", "max_num_batched_tokens", "max_num_seqs")
EARLIER_CALLS = "earlier calls"
_SETTING_CALLS = ("set_generation_config", "set_chat_template")


@dataclass(frozen=True)
class Attempt:
    """A workload that is split at the call in question. `row` is the sequence in question."""

    setup: Setup
    before: tuple[Call, ...]
    call: Call
    after: tuple[Call, ...]
    row: int

    @classmethod
    def of(cls, setup: Setup, workload: Workload, place: int, row: int) -> "Attempt":
        calls = workload.calls
        # A request that was added runs beside those that come later.
        return cls(
            setup, calls[:place], calls[place], calls[place + 1 :] if calls[place].method != "generate" else (), row
        )

    @property
    def workload(self) -> Workload:
        return Workload((*self.before, self.call, *self.after))

    @property
    def digest(self) -> str:
        return digest(self)

    def with_properties(self, **properties: Any) -> "Attempt":
        return replace(self, setup=self.setup.changed(**properties))

    def with_calls(self, change: Callable[[Call], Call]) -> "Attempt":
        before, after = (tuple(map(change, calls)) for calls in (self.before, self.after))
        return replace(self, before=before, call=change(self.call), after=after)


@dataclass(frozen=True)
class Difference:
    """`setting` is its name in GenAI. Of those that a fault needs, the lowest `cost` is the workaround to try first."""

    setting: str
    phrase: str
    undo: Callable[[Attempt], Attempt]
    advice: str
    fix: dict[str, Any]
    _: KW_ONLY
    cost: int
    cause: Cause = "pipeline"
    origin: Origin = "genai"
    # Whether it bounds how much a request may hold.
    is_room: bool = False


def differences(attempt: Attempt, request: Request, baseline: Baseline, paged: bool) -> list[Difference]:
    """Return them in the order in which they are taken away: what holds others up comes after those."""
    return [*_of_calls(attempt, request, baseline), *_of_setup(attempt, request, baseline, paged)]


def other_calls(attempt: Attempt) -> list[int]:
    """Return the places of the earlier calls that gave a reply."""
    return [place for place, call in enumerate(attempt.before) if call.method in ASKING]


def keeping(attempt: Attempt, places: list[int]) -> Attempt:
    """Return the attempt without its other requests, except those at these places."""
    kept = [
        call
        for place, call in enumerate(attempt.before)
        if place in places or call.method not in (*ASKING, "stop", "cancel")
    ]
    return replace(attempt, before=tuple(kept), after=())


def _of_calls(attempt: Attempt, request: Request, baseline: Baseline) -> Iterator[Difference]:
    everything = attempt.workload.calls

    def as_ids(one: Attempt) -> Attempt:
        ids = np.array([baseline.ids(request)], np.int64)
        config = one.call.arguments.get("generation_config")
        config = config[min(one.row, len(config) - 1)] if isinstance(config, list) else config
        listed = one.setup.kind != "LLMPipeline" and one.call.method == "generate"
        call = one.call.changed(inputs=[ids] if listed else ids, generation_config=[config] if listed else config)
        in_chat = request.in_chat or isinstance(one.call.arguments["inputs"], Chat)
        return replace(one, before=(*one.before, Call("finish_chat")) if in_chat else one.before, call=call, row=0)

    def first_turn(one: Attempt) -> Attempt:
        starts = [place for place, call in enumerate(one.before) if call.method == "start_chat"]
        if (
            request.in_chat
            and isinstance(one.call.arguments["inputs"], str | list)
            and max(other_calls(one), default=-1) > starts[-1]
        ):
            one = as_ids(one)
        still_in_chat = request.in_chat and one.before[-1].method != "finish_chat"
        before = [
            call
            for place, call in enumerate(one.before)
            if call.method in _SETTING_CALLS or (still_in_chat and place == starts[-1])
        ]
        return replace(one, before=tuple(before), after=())

    if request.in_chat or isinstance(attempt.call.arguments["inputs"], Chat):
        name = "start_chat" if request.in_chat else "ChatHistory"
        advice = "Render the conversation with apply_chat_template, and generate from its ids outside a chat."
        yield Difference(name, f"a chat by {name}", as_ids, advice, {"inputs": "ids"}, cost=3)
    if request.rows > 1:
        yield Difference("batch", "a batch", as_ids, "Generate one prompt a call.", {"batch": False}, cost=3)
    if request.settings["num_beams"] > 1:
        undo = lambda one: replace(one, call=with_settings(one.call, num_beams=1, num_return_sequences=1))  # noqa: E731
        yield Difference("num_beams", "beam search", undo, "Set num_beams=1.", {"generation": {"num_beams": 1}}, cost=4)
    if any(call.arguments["streamer"].fields.get("status") for call in everything if "streamer" in call.arguments):
        advice = "Let the streamer read the reply to its end."
        undo = lambda one: one.with_calls(lambda call: call.changed(streamer=None))  # noqa: E731
        if not request.ended_early:
            yield Difference("streamer", "a streamer that ends a reply", undo, advice, {"streamer": None}, cost=3)
    if other_calls(attempt) or any(call.method in ASKING for call in attempt.after):
        advice = "Build a new pipeline for this request."
        yield Difference(
            EARLIER_CALLS, "an earlier call", first_turn, advice, {"fresh_pipeline": True}, cost=5, cause="state"
        )
    if "adapters" in attempt.setup.properties:
        same = request.adapters or Native("AdapterConfig", {"adapters": []})
        undo = lambda one: one.with_calls(lambda call: with_settings(call, adapters=same))  # noqa: E731
        if len({digest(one.adapters) for one in requests(attempt.setup, attempt.workload, baseline.own, [])}) > 1:
            advice, fix = "Keep one pipeline for each choice of adapters.", {"pipeline_per_adapter": True}
            yield Difference("adapters", "a change of adapters", undo, advice, fix, cost=4)


def _of_setup(attempt: Attempt, request: Request, baseline: Baseline, paged: bool) -> Iterator[Difference]:
    setup = attempt.setup

    def without(key: str, phrase: str, *settings: str, **more: Any) -> Difference:
        def undo(one: Attempt) -> Attempt:
            one = one.with_calls(lambda call: with_settings(call, **dict.fromkeys(settings)))
            # The backend stays, so that only one thing changes.
            return one.with_properties(**{key: None}, ATTENTION_BACKEND=_backend(one, baseline))

        return Difference(
            key, phrase, undo, f"Build the pipeline without {key}.", {"properties": {key: None}}, cost=2, **more
        )

    if "adapters" in setup.properties and not request.adapters:
        yield without("adapters", "adapters that are loaded but off", "adapters")
    if "draft_model" in setup.properties:
        yield without("draft_model", "a draft_model", *SPECULATION)
    if setup.properties.get("prompt_lookup"):
        yield without("prompt_lookup", "prompt_lookup", *SPECULATION)
    if cache := setup.properties.get("CACHE_DIR"):
        found = without("CACHE_DIR", "the compiled model in CACHE_DIR", cause="runtime-setting", origin="plugin")
        yield replace(
            found, advice=f"Empty {cache}, so that the model is compiled anew, or leave CACHE_DIR out.", cost=0
        )
    if is_gguf(Path(setup.model)):
        advice = "Save the model once with enable_save_ov_model=True, and load that folder."
        undo = lambda one: replace(one, setup=replace(one.setup, model=baseline.pipeline.model))  # noqa: E731
        yield Difference("gguf", "loading from GGUF", undo, advice, {"model": "the saved IR"}, cost=2)
    if paged:
        yield from _of_scheduler(setup, baseline)
    if paged and not baseline.tapped and setup.kind == "LLMPipeline":
        sdpa = {"ATTENTION_BACKEND": "SDPA", "scheduler_config": None}
        undo = lambda one: one.with_properties(**sdpa)  # noqa: E731
        advice = 'Pass ATTENTION_BACKEND="SDPA".'
        yield Difference(
            "ATTENTION_BACKEND",
            "paged attention",
            undo,
            advice,
            {"properties": sdpa},
            cost=4,
            cause="state",
            origin="plugin",
        )


def _backend(attempt: Attempt, baseline: Baseline) -> str | None:
    given = attempt.setup.properties.get("ATTENTION_BACKEND")
    return given or (
        baseline.pipeline.properties.get("ATTENTION_BACKEND") if attempt.setup.kind == "LLMPipeline" else None
    )


def _of_scheduler(setup: Setup, baseline: Baseline) -> Iterator[Difference]:
    plain, given = defaults("SchedulerConfig") | PLAIN_SCHEDULER, scheduler_of(setup)
    if is_hybrid(baseline.graph):
        plain |= scheduler_of(baseline.pipeline).fields
    for key, value in (defaults("SchedulerConfig") | given.fields).items():
        if isinstance(value, Native) or value == plain.get(key, value) or (key in _ROOM and value >= sys.maxsize):
            continue

        def undo(one: Attempt, key: str = key) -> Attempt:
            return one.with_properties(scheduler_config=scheduler_of(one.setup).changed(**{key: plain[key]}))

        wanted = "sys.maxsize" if plain[key] == sys.maxsize else plain[key]
        advice = f"Pass a scheduler_config with {key}={wanted}."
        fix = {"properties": {"scheduler_config": {key: plain[key]}}}
        cause: Cause = "state" if key == "enable_prefix_caching" else "pipeline"
        phrase = (value and _SCHEDULER_PHRASES.get(key)) or f"{key}={value}"
        yield Difference(key, phrase, undo, advice, fix, cost=1, cause=cause, is_room=key in _ROOM)
