"""A workload as single requests: one for each sequence, with its whole prompt and the settings in force."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import ASKING, Call, Native, Setup, Workload
from ovdebug.experiments.describing import KEPT, defaults
from ovdebug.experiments.pipelines import OTHERS, SCORES, STREAMED
from ovdebug.experiments.reviving import Reviver
from ovdebug.kinds.draws import SampledRun
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.runners.pipelines.conversation import Conversation
from ovdebug.runners.prompts import NEUTRAL, non_greedy
from ovdebug.tokens.chat import Prompt
from ovdebug.traces.trace import Trace

# The settings that only a pipeline with a draft model or prompt lookup takes.
SPECULATION = (
    "num_assistant_tokens",
    "assistant_confidence_threshold",
    "max_ngram_size",
    "branching_factor",
    "tree_depth",
)
# As a keyword, GenAI takes no number as large as its own default for no_repeat_ngram_size.
_SHAPING = {"num_beam_groups": 1, "diversity_penalty": 0.0, "no_repeat_ngram_size": sys.maxsize, "echo": False}
GREEDY = NEUTRAL | _SHAPING | {"num_return_sequences": 1}
# The same with the penalties left as they are.
UNSAMPLED = {key: value for key, value in GREEDY.items() if key not in NEUTRAL or key in ("do_sample", "num_beams")}


@dataclass(frozen=True)
class Answer:
    """`tokens` is None where GenAI gives only text, as for beams in a chat. `error` is why it gave nothing."""

    tokens: list[int] | None
    text: str = ""
    score: float | None = None
    error: str | None = None
    # The further sequences of num_return_sequences.
    others: tuple["Answer", ...] = ()
    streamed: str | None = field(default=None, compare=False)

    @property
    def sequences(self) -> tuple["Answer", ...]:
        return self, *self.others


@dataclass(frozen=True)
class Request:
    """`call` counts the workload's replies, and `place` all its calls. `settings` has every field of the config."""

    call: int
    place: int
    row: int
    rows: int
    prompt: Prompt
    settings: dict[str, Any]
    # Between start_chat and finish_chat.
    in_chat: bool = False
    # By its streamer or its handle.
    ended_early: bool = False
    answer: Answer | None = None
    # The stop tokens of `set_generation_config` at which SDPA would end this reply, and paged attention does not.
    lost_stops: frozenset[int] = frozenset()
    # What chose its tokens, where its settings do not say.
    chosen_by: str = ""
    # The run that it is part of.
    made: tuple[Setup, Workload] | None = field(default=None, compare=False, repr=False)
    sampled: SampledRun = field(default_factory=lambda: SampledRun(1), compare=False, repr=False)

    @property
    def adapters(self) -> Native | None:
        """The adapters that act on it."""
        config = self.settings["adapters"]
        return config if config and (config.type == KEPT or config.fields["adapters"]) else None

    @property
    def grammar(self) -> Native | None:
        return self.settings["structured_output_config"]

    @property
    def choosing(self) -> dict[str, Any]:
        """The settings that can make it pass over the likeliest token."""
        return non_greedy(SimpleNamespace(**self.settings))

    @property
    def is_sampled(self) -> bool:
        return bool(self.settings["do_sample"])

    @property
    def has_beams(self) -> bool:
        return self.settings["num_beams"] > 1

    @property
    def may_end_anywhere(self) -> bool:
        """Whether something else than a stop token or a limit can end its reply."""
        return bool(self.ended_early or self.settings["stop_strings"] or self.grammar)

    def without_echo(self, tokens: list[int], ids: Sequence[int]) -> list[int]:
        return tokens[len(ids) :] if self.settings["echo"] and tokens[: len(ids)] == ids else tokens

    @property
    def is_empty(self) -> bool:
        return self.answer is not None and not (self.answer.text or self.answer.error or self.ended_early)

    def has_stopped(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and tokens[-1] in self.settings["stop_token_ids"] and not self.settings["ignore_eos"]

    def is_cut_short(self, tokens: Sequence[int]) -> bool:
        """Whether a reply has ended at neither a stop token nor a limit. In a batch, `max_length` counts padding."""
        limit, empty = self.settings["max_new_tokens"], defaults("GenerationConfig")
        by_length = limit == empty["max_new_tokens"] and self.settings["max_length"] != empty["max_length"]
        return len(tokens) < limit and not by_length and not self.has_stopped(tokens)

    def alone(self, inputs: Any, **changes: Any) -> Workload:
        """Return the one plain call that asks the same."""
        return Workload((self.as_call(inputs, "LLMPipeline", **dict.fromkeys(SPECULATION) | changes),))

    def as_call(self, inputs: Any, kind: str, **changes: Any) -> Call:
        """Return a call with every setting in its config. None leaves one out."""
        settings, empty = self.settings | {"adapters": self.adapters} | changes, defaults("GenerationConfig")
        config = Native(
            "GenerationConfig", {key: x for key, x in settings.items() if x is not None and x != empty[key]}
        )
        if kind == "LLMPipeline":
            return Call("generate", {"inputs": inputs, "generation_config": config})
        return Call("generate", {"inputs": [inputs], "generation_config": [config]})


def answers(trace: Trace) -> list[list[Answer]]:
    """Return what each prompt of each call got. A call that failed has one item."""
    found = []
    for number in range(trace.runs):
        one = trace.at(number)
        run, scores = one.run, one[0, SCORES].tolist()
        tokens = [sequence.tokens for sequence in run.sequences]
        others = [tuple(Answer(*one) for one in row) for row in run.generation.get(OTHERS, ())]
        rows = [
            Answer(
                tokens[row] if tokens else None,
                text,
                scores[row] if scores else None,
                others=others[row] if others else (),
                streamed=run.generation.get(STREAMED),
            )
            for row, text in enumerate(run.text or ())
        ]
        found.append([Answer([], error=run.error)] if run.error else rows)
    return found


def are_valid(settings: Mapping[str, Any]) -> bool:
    """Whether GenAI takes these generation settings at all."""
    fields = {key: value for key, value in settings.items() if key != "adapters" and value is not None}
    try:
        Reviver()(Native("GenerationConfig", fields)).validate()
    except (RuntimeError, OvdebugError):
        return False
    return True


def requests(setup: Setup, workload: Workload, own: Mapping[str, Any], got: Sequence[list[Answer]]) -> list[Request]:
    """`own` are the settings that the model comes with. `got` may end early; the requests after it have no answer."""
    loaded, conversation = setup.properties.get("adapters"), Conversation.of(setup.kind, setup.device, setup.properties)
    ended = {call.arguments["call"] for call in workload.calls if call.method in ("stop", "cancel")}
    backend = asked_backend(setup.kind, setup.device, setup.properties)
    found: list[Request] = []
    number, current = 0, own
    for place, call in enumerate(workload.calls):
        if call.method == "set_generation_config":
            current = _completed(defaults("GenerationConfig") | call.arguments["config"].fields, current)
        if call.method not in ASKING:
            conversation.note(call.method, *(x for x in call.arguments.values() if isinstance(x, str)))
            continue
        inputs, config = Reviver()(call.arguments["inputs"]), call.arguments.get("generation_config")
        if isinstance(config, list) and isinstance(inputs, list):
            parts = list(zip(inputs, config, strict=False))
        else:
            parts = [(inputs, config)]
        asked = []
        for part, config in parts:
            settings = _given(setup.kind, current, config, call.arguments)
            settings["adapters"] = settings["adapters"] or loaded
            # `add_request` knows neither of a chat nor of the template.
            settings["apply_chat_template"] &= call.method == "generate" and conversation.template != ""
            speaker = conversation if call.method == "generate" else Conversation()
            prompts = speaker.prompts(part, settings["apply_chat_template"], call.arguments.get("clock", ""))
            asked += [(prompt, settings) for prompt in prompts]
        streamer = call.arguments.get("streamer", Native("")).fields
        replies = got[number] if number < len(got) else []
        in_chat = conversation.messages is not None and call.method == "generate"
        for row, (prompt, settings) in enumerate(asked):
            answer = replies[min(row, len(replies) - 1)] if replies else None
            early = "status" in streamer or number in ended
            request = Request(number, place, row, len(asked), prompt, settings, in_chat, early, answer)
            found.append(_with_stops(request, own, current, backend))
        if in_chat and replies and not replies[0].error:
            # A streamer on its own thread may cancel too late, when GenAI has finished the turn and kept it.
            too_late = "reply" in streamer and not found[-1].is_cut_short(replies[0].tokens or ())
            if streamer.get("status") != "CANCEL" or too_late:
                conversation.answered(asked[0][0], replies[0].text, replies[0].tokens)
        number += 1
    return found


def with_settings(call: Call, **changes: Any) -> Call:
    """Return a call with other generation settings, wherever it has them. None leaves a setting to its default."""

    def changed(config: Native) -> Native:
        return Native(config.type, {key: x for key, x in (config.fields | changes).items() if x is not None})

    name = {"set_generation_config": "config", **dict.fromkeys(ASKING, "generation_config")}.get(call.method)
    if name is None:
        return call
    if (config := call.arguments.get(name)) is None:
        return call.changed(**changes)
    configs = [changed(one) for one in config] if isinstance(config, list) else changed(config)
    return call.changed(**dict.fromkeys(changes), **{name: configs})


def _given(kind: str, own: Mapping[str, Any], config: Native | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a call hands to its backend."""
    settings = dict(own) if config is None else defaults("GenerationConfig") | config.fields
    settings |= {key: value for key, value in keywords.items() if key in settings}
    if kind == "LLMPipeline":
        settings["stop_token_ids"] = {*settings["stop_token_ids"], settings["eos_token_id"]} - {-1}
    return settings


def _completed(settings: Mapping[str, Any], fallback: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the stop tokens and the end token where the settings have none, as GenAI does."""
    end = fallback["eos_token_id"] if settings["eos_token_id"] == -1 else settings["eos_token_id"]
    stops = {*(settings["stop_token_ids"] or fallback["stop_token_ids"]), end} - {-1}
    return {**settings, "eos_token_id": end, "stop_token_ids": stops, "stop_strings": set(settings["stop_strings"])}


def _with_stops(request: Request, own: Mapping[str, Any], current: Mapping[str, Any], backend: str | None) -> Request:
    """SDPA falls back on the pipeline's `current` config. Paged attention knows only the one that it was built with."""
    stateful, paged = (replace(request, settings=_completed(request.settings, one)) for one in (current, own))
    tokens = (request.answer and request.answer.tokens) or ()
    # GenAI turns to SDPA without a word where a model has no paged form. Where the reply ended can give that away.
    ended_as_sdpa = stateful.has_stopped(tokens) and paged.is_cut_short(tokens) and not request.ended_early
    if backend == "SDPA" or (backend is None and ended_as_sdpa):
        return stateful
    lost = stateful.settings["stop_token_ids"] - paged.settings["stop_token_ids"]
    return replace(paged, lost_stops=frozenset(() if request.settings["ignore_eos"] else lost))
