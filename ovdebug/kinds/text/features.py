"""How a user's call differs from the same request in the baseline, and how each difference is undone."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.checks.causes import Cause
from ovdebug.experiments.data import Call, Native, Setup, Workload
from ovdebug.experiments.describing import defaults
from ovdebug.experiments.documents import digest
from ovdebug.graph.states import is_hybrid
from ovdebug.kinds import npu
from ovdebug.kinds.judge import BACKEND, Attempt, Feature, earlier_calls, of_cache_dir, paged_attention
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
_SETTING_CALLS = ("set_generation_config", "set_chat_template")


def of_calls(attempt: Attempt, request: Request, baseline: Baseline) -> Iterator[Feature]:
    def as_ids(one: Attempt, given: Sequence[int] = ()) -> Attempt:
        ids = np.array([given or baseline.ids(request)], np.int64)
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
            and max(one.earlier, default=-1) > starts[-1]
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
        yield Feature(name, f"a chat by {name}", as_ids, {"inputs": "ids"}, cost=3)
    if request.rows > 1:
        yield Feature("batch", "a batch", as_ids, {"batch": False}, cost=3)
    if request.settings["no_repeat_ngram_size"] < sys.maxsize and not request.has_beams:
        beams = {"num_beams": 2, "do_sample": False}
        undo = partial(_with_settings, beams)
        phrase = "sampling" if request.settings["do_sample"] else "greedy decoding"
        yield Feature("no_repeat_ngram_size", phrase, undo, {"generation": beams}, cost=4, is_trade=True)
    if request.has_beams:
        one_beam = {"num_beams": 1, "num_beam_groups": 1, "diversity_penalty": 0.0, "num_return_sequences": 1}
        undo = partial(_with_settings, one_beam)
        fix = {key: value for key, value in one_beam.items() if request.settings[key] != value}
        yield Feature("num_beams", "beam search", undo, {"generation": fix}, cost=4)
    elif request.settings["num_return_sequences"] > 1:
        single = {"num_return_sequences": 1}
        undo = partial(_with_settings, single)
        yield Feature("num_return_sequences", "several sequences in one call", undo, {"generation": single}, cost=3)
    streamers = [call.arguments["streamer"] for call in attempt.workload.calls if "streamer" in call.arguments]
    if any(one.fields.get("status") for one in streamers) and not request.ended_early:
        undo = partial(Attempt.with_calls, change=lambda call: call.changed(streamer=None))
        yield Feature("streamer", "a streamer that ends a reply", undo, {"streamer": None}, cost=3)
    if attempt.earlier or Workload(attempt.after).asking:
        yield earlier_calls(first_turn)
    if request.rows == 1 and len(ids := baseline.ids(request)) == 1:
        undo, phrase = partial(as_ids, given=ids * 2), "a prompt of one token"
        yield Feature("prompt", phrase, undo, None, cost=9, cause="state", is_condition=True)
    if "adapters" in attempt.setup.properties:
        same = request.adapters or Native("AdapterConfig", {"adapters": []})
        undo = partial(Attempt.with_calls, change=partial(with_settings, adapters=same))
        if len({digest(one.adapters) for one in requests(attempt.setup, attempt.workload, baseline.own, [])}) > 1:
            yield Feature("adapters", "a change of adapters", undo, {"pipeline_per_adapter": True}, cost=4)


def _with_settings(settings: Mapping[str, Any], attempt: Attempt) -> Attempt:
    return replace(attempt, call=with_settings(attempt.call, **settings))


def of_setup(setup: Setup, request: Request, baseline: Baseline, paged: bool) -> Iterator[Feature]:
    def without(key: str, *settings: str) -> Any:
        def undo(one: Attempt) -> Attempt:
            one = one.with_calls(lambda call: with_settings(call, **dict.fromkeys(settings)))
            # The backend stays, so that only one thing changes.
            kept = baseline.pipeline.properties.get(BACKEND) if one.setup.kind == "LLMPipeline" else None
            return one.with_properties(**{key: None, BACKEND: one.setup.properties.get(BACKEND) or kept})

        return undo

    def from_the_ir(one: Attempt) -> Attempt:
        return replace(one, setup=replace(one.setup, model=baseline.pipeline.model, release=baseline.pipeline.release))

    for key, phrase, settings in (
        ("adapters", None if request.adapters else "adapters that are loaded but off", ["adapters"]),
        ("draft_model", "a draft_model", SPECULATION),
        ("prompt_lookup", "prompt_lookup", SPECULATION),
    ):
        if phrase and setup.properties.get(key):
            yield Feature(key, phrase, without(key, *settings), {"properties": {key: None}}, cost=2)
    yield from (replace(one, undo=without("CACHE_DIR")) for one in of_cache_dir(setup))
    if is_gguf(Path(setup.model)):
        is_own = setup.release is None or setup.release == baseline.pipeline.release
        phrase = "loading from GGUF" if is_own or not setup.release else f"loading from GGUF in {setup.release.name}"
        yield Feature("gguf", phrase, from_the_ir, {"model": "the saved IR"} if is_own else {"release": None}, cost=2)
    if paged:
        yield from _of_scheduler(setup, baseline)
    if paged and not baseline.tapped and setup.kind == "LLMPipeline":
        yield paged_attention()


def of_the_npu(attempt: Attempt, baseline: Baseline, reply: int) -> Iterator[Feature]:
    """The calls are made again, so other limits must hold the longest prompt. `reply` is the length of this call's."""
    asked = requests(attempt.setup, attempt.workload, baseline.own, [])
    replies = [one.settings["max_new_tokens"] for one in asked]
    reply = max(reply, *(one if one < sys.maxsize else 0 for one in replies))
    lengths = npu.Lengths(max(len(baseline.ids(one)) + reply * one.call * one.in_chat for one in asked), reply)
    yield from npu.given_features(attempt.setup)
    yield from npu.llm_features(attempt.setup, baseline.export.text_config, lengths)


def _of_scheduler(setup: Setup, baseline: Baseline) -> Iterator[Feature]:
    plain, given = defaults("SchedulerConfig") | PLAIN_SCHEDULER, scheduler_of(setup)
    if is_hybrid(baseline.graph):
        plain |= scheduler_of(baseline.pipeline).fields
    for key, value in (defaults("SchedulerConfig") | given.fields).items():
        if isinstance(value, Native) or value == plain.get(key, value) or (key in _ROOM and value >= sys.maxsize):
            continue

        def undo(one: Attempt, key: str = key) -> Attempt:
            return one.with_properties(scheduler_config=scheduler_of(one.setup).changed(**{key: plain[key]}))

        fix = {"properties": {"scheduler_config": {key: plain[key]}}}
        cause: Cause = "state" if key == "enable_prefix_caching" else "pipeline"
        phrase = (value and _SCHEDULER_PHRASES.get(key)) or f"{key}={value}"
        yield Feature(key, phrase, undo, fix, cost=1, cause=cause, is_room=key in _ROOM)
