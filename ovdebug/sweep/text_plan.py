"""The conditions for a language model, the likeliest first. They come from its config and its device.

- Prompt lengths: 1, 2 and 3. One below, at and above each boundary: the config's windows, chunks and rotary switch;
  paged attention's cache block; `max_num_batched_tokens`; the NPU's prefill chunk and `MAX_PROMPT_LEN`; 256, and off
  the CPU 2,048, where bf16 and f16 run out of whole numbers. Replies have 8 tokens, and so cross them. On an NPU, one
  fills the cache.
- Calls in a row: The same again, a shared start, a batch of unequal rows, a chat, a call after it, a `ChatHistory`
  after a plain text.
- Texts: Leading and repeated spaces, CJK, emoji, code, a special token, no template, a system message and an empty one.
- Settings of a call (optional): Sampling, stop strings taken from the model's own replies, streaming, a cancelled call,
  `no_repeat_ngram_size`, a penalty, beams.
- Builds (optional), alone and in pairs: A scheduler without the prefix cache, an adapter, a draft, SDPA, a split
  prompt, prompt lookup. On an NPU: a `MAX_PROMPT_LEN` of two chunks, the two hints, prefix caching, a draft, an
  adapter.
- Other pipelines: Pictures of odd sizes, several in a call and in a chat; sounds from 0.2 to 33 seconds, and a change
  of language; batches that need padding; generated pictures and videos that are not square.

The adapter is a random LoRA for the first block. The draft is the model itself with its logits rounded down, and shares
its weights' file. The sounds are synthetic vowels. `--seed` chooses these and the prompts. The conditions are a list
and not a random search, since each try costs a build.

Each call is held against the baseline, which is the same model with every optional feature off. The baseline's logits
are held against the same IR on the CPU in f32, and its ids against the export's own tokenizer files. Layers are looked
at only where that fails. What rounding costs is judged over all replies of a build, since one short reply says little.
Lengths beyond the model's positions are left out, and on an NPU so are batches and beams.

With `--reference`, the ids are held against the original's, and so are the logits if the weights are not rounded. Each
layer and weight is compared on one question, and for rounded weights also past 256 tokens and past each longer boundary
of the config. What the rounding costs is measured on the model's own replies of up to 32 tokens to 8 fixed questions,
and printed as mean KL and top-1 agreement. It is a fault above `--max-kl`.

A crash is a finding, and the other conditions get a new process. So is a hang: a call that is silent for 20 seconds,
and 20 times longer than any build or step before.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.diagnosis.quick import Aspect
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Native, Setup
from ovdebug.experiments.describing import adapter_file
from ovdebug.experiments.reviving import STREAMER
from ovdebug.kinds.judge import BACKEND, Answered
from ovdebug.kinds.npu import prefill_chunk
from ovdebug.kinds.text.baseline import Baseline, scheduler_of
from ovdebug.kinds.text.kind import LOOKUP
from ovdebug.kinds.text.requests import Request, requests
from ovdebug.releases.release import FIRST_WITH_CHAT_HISTORY
from ovdebug.runners.devices import is_cpu, is_gpu, is_npu, npu_limits
from ovdebug.runners.pipelines.building import asked_backend, speculates
from ovdebug.sweep import made
from ovdebug.sweep.inputs import ODD_TEXTS, Inputs
from ovdebug.sweep.rounding import QUESTIONS
from ovdebug.sweep.workloads import Condition, Option, Program, Scenario
from ovdebug.text import counted
from ovdebug.tokens.chat import Chat

_REPLY, _LONG_REPLY = 8, 32
# Longer prompts get a build of their own, so that the others do not wait for them.
_SHORT = 300
# A history holds a reply as text, which may take so many times its tokens.
_RESPELT = 4
_SPLIT = 40
# Where bf16 runs out of whole numbers, and how far a prompt goes past a boundary for the layers to show it.
_BF16, _PAST = 256, 24
# Each makes a stop string of a token and the one before it.
_STOP_STRINGS: dict[str, Callable[[str, str], str]] = {
    "that is one token": lambda _, piece: piece,
    "that starts inside a token": lambda _, piece: piece.strip()[1:],
    "over two tokens": lambda before, piece: before + piece,
}

SDPA = Option("ATTENTION_BACKEND=SDPA", {BACKEND: "SDPA"})
_NO_PREFIX_CACHE = Option("a scheduler_config without the prefix cache", scheduler={"enable_prefix_caching": False})
_SPLIT_PROMPT = Option("a prompt split by max_num_batched_tokens", scheduler={"max_num_batched_tokens": _SPLIT})
_PROMPT_LOOKUP = Option("prompt_lookup", {"prompt_lookup": True}, settings=LOOKUP)
_SAMPLING = Option("sampling", settings=dict.fromkeys(("do_sample", "top_k", "top_p", "temperature", "rng_seed")))
_STOPS = Option("stop_strings", settings={"stop_strings": None, "include_stop_str_in_output": None})
_STREAMER = Option("a streamer", settings={"streamer": None})
_NGRAMS = Option("no_repeat_ngram_size", settings={"no_repeat_ngram_size": None})
_PENALTY = Option("repetition_penalty", settings={"repetition_penalty": None})
_BEAMS = Option("beam search", settings={"num_beams": None})


def _call(inputs: Any, reply: int = _REPLY, **settings: Any) -> Call:
    return Call("generate", {"inputs": inputs, "max_new_tokens": reply, **settings})


@dataclass(eq=False)
class TextPlan:
    """An adapter and a draft model are written into `folder`."""

    baseline: Baseline
    setup: Setup
    folder: Path
    seed: int
    inputs: Inputs = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = Inputs(np.random.default_rng(self.seed))
        self._ids = cache(partial(self.inputs.ids, self.baseline.tokenizer))

    def of_the_export(self) -> list[Scenario]:
        """Layers and weights on one question. Where rounding hides the logits, also past the model's boundaries."""
        marks = sorted({*self.baseline.export.boundaries.values(), _BF16}) if self.baseline.needs.is_rounded else []
        conditions = [Condition("each layer and weight", "export", [_call(self._question)])]
        past = [
            Condition(f"each layer past {counted(mark, 'token')}", "export", [_call(self._ids(mark + _PAST))])
            for mark in marks
            if mark + _PAST + _REPLY <= (self.baseline.export.context_length or math.inf)
        ]
        # Of the short prompts, the longest passes the others' boundaries too.
        conditions += past[max(sum(one.longest <= _SHORT for one in past) - 1, 0) :]
        return [self._scenario((), conditions, None)]

    def of_rounding(self) -> list[Scenario]:
        """The calls on which the cost of rounding is measured, for when one of them fails."""
        return [self._scenario((), [Condition("the questions for the cost of rounding", "export", QUESTIONS)])]

    def of_defaults(self) -> list[Scenario]:
        lengths = [*self._lengths(self.setup)]
        short, long = ([x for x in lengths if (x.longest > _SHORT) == wanted] for wanted in (False, True))
        first = Condition("a plain question", "calls", [_call(self._question, _LONG_REPLY)])
        conditions = [first, *short, *self._sequences, *self._texts]
        return [
            self._scenario((), conditions, Aspect.CALLS | Aspect.LOGITS | Aspect.TEXT),
            *([self._scenario((), long)] if long else []),
        ]

    def of_options(self, answered: Sequence[Answered]) -> list[Scenario]:
        """Stop strings are taken from the replies that were `answered` with the defaults."""
        settings, options = [*self._settings(answered)], [x for x in self._options() if self._is_free(x)]
        pairs = [pair for pair in combinations(options, 2) if _go_together(*pair)]
        scenarios = [self._scenario((), [*settings, self._cancelled(False)], Aspect.CALLS)]
        for chosen in [*((one,) for one in options), *pairs]:
            setup = Program(self.setup, chosen, (), {}).setup
            new = self._boundaries(setup).keys() - self._boundaries(self.setup).keys()
            lengths = [x for x in self._lengths(setup) if x.group in new or x.longest <= 2 * _SPLIT]
            # A pair gets fewer, so that more pairs are reached.
            lengths, own = (lengths, settings) if len(chosen) == 1 else (lengths[-2:], settings[:2])
            conditions = [*lengths, *self._sequences, self._cancelled(SDPA in chosen), *own]
            conditions += self._adapters * (self._adapter in chosen)
            scenarios.append(self._scenario(chosen, conditions, Aspect.CALLS | Aspect.LOGITS | Aspect.ADAPTERS))
        return scenarios

    def _scenario(
        self, options: tuple[Option, ...], conditions: Sequence[Condition], aspects: Aspect | None = Scenario.aspects
    ) -> Scenario:
        common: dict[str, Any] = {"ignore_eos": True} | ({"do_sample": False} if self.baseline.own["do_sample"] else {})
        common |= LOOKUP if self.setup.properties.get("prompt_lookup") else {}
        scenario = Scenario(options, conditions, aspects, common)
        fitting = []
        for one in conditions:
            try:
                fitting += [one] * self._fits(scenario.program(self.setup, [one]))
            except OvdebugError as error:
                # Without the first, nothing works, and its run says why.
                is_first = one.calls[0].arguments.get("inputs") is self._question and not options
                fitting.append(one if is_first else replace(one, refusal=str(error)))
        return replace(scenario, conditions=fitting)

    def _fits(self, program: Program) -> bool:
        """Whether the model's positions and the device's limits hold its calls. The template may raise."""
        setup, context = program.setup, self.baseline.export.context_length or math.inf
        longest, room = npu_limits(setup.properties) if is_npu(setup.device) else (context, context)
        asked = requests(setup, program.workload, self.baseline.own, [])
        if is_npu(setup.device) and any(one.rows > 1 or one.has_beams for one in asked):
            return False
        history = 0
        for one in asked:
            prompt, reply = history + len(self.baseline.ids(one)), one.settings["max_new_tokens"]
            if prompt > min(longest, context) or prompt + reply > min(room, context):
                return False
            history = prompt + _RESPELT * reply if one.in_chat else 0
        return True

    @property
    def _takes_histories(self) -> bool:
        is_old = self.setup.release and self.setup.release.number < FIRST_WITH_CHAT_HISTORY
        return bool(self.baseline.tokenizer.chat_template) and not is_old

    @cached_property
    def _question(self) -> str:
        return self.inputs.sentence()

    def _boundaries(self, setup: Setup) -> dict[str, int]:
        """Return the lengths at which something changes, by a phrase for each."""
        found = {f"{key}={value}": value for key, value in self.baseline.export.boundaries.items()}
        if is_npu(setup.device):
            longest, chunk = npu_limits(setup.properties)[0], prefill_chunk(setup)
            found |= {f"the prefill chunk of {chunk}": chunk} if 0 < chunk < longest else {}
            found[f"MAX_PROMPT_LEN={longest}"] = longest
        elif asked_backend(setup.kind, setup.device, setup.properties) != "SDPA":
            size = 16 if is_gpu(setup.device) else 32
            found[f"a cache block of {size}"] = size
            if (split := scheduler_of(setup).fields.get("max_num_batched_tokens", 256)) < 1 << 20:
                found[f"max_num_batched_tokens={split}"] = split
        found["the whole numbers of bf16"] = _BF16
        return found | ({} if is_cpu(setup.device) else {"the whole numbers of f16": 2048})

    def _lengths(self, setup: Setup) -> Iterator[Condition]:
        """The reply to a prompt just below a boundary crosses it. A fault of a window grows far beyond that."""
        wanted = dict.fromkeys((1, 2, 3), "")
        for phrase, mark in sorted(self._boundaries(setup).items(), key=lambda item: item[1]):
            far = [2 * mark + 3] if mark in self.baseline.export.boundaries.values() and mark <= _SHORT else []
            wanted = dict.fromkeys([mark - 1, mark, mark + 1, *far], phrase) | wanted
        for length in sorted(x for x in wanted if x <= (self.baseline.export.context_length or math.inf)):
            name = f"a prompt of {counted(length, 'token')}" + (f", for {wanted[length]}" if wanted[length] else "")
            # The shortest follows another call, whose leftovers it is the least likely to overwrite.
            before = [_call(self._ids(12), 1)] * (length == 1)
            yield Condition(name, wanted[length] or "short prompts", [*before, _call(self._ids(length))])
        if is_npu(setup.device):
            longest, room = npu_limits(setup.properties)
            calls = [_call(self._ids(longest), room - longest)]
            yield Condition("a reply that fills the static cache", f"MAX_PROMPT_LEN={longest}", calls)

    @cached_property
    def _sequences(self) -> list[Condition]:
        start, sentence = self._ids(70), self.inputs.sentence
        others = [np.concatenate([start[:, :-3], self._ids(9)], 1), start[:, :64]]
        found = {
            "the same call again": [_call(self._ids(45))] * 2,
            "prompts that share their start": [*map(_call, (start, *others))],
            "a batch of unequal rows": [_call([self.inputs.text(2), "Hi", sentence()])],
        }
        if self.baseline.tokenizer.chat_template:
            turns = [_call(text) for text in (sentence(), "Go on.", "Why?")]
            found["a chat of three turns"] = [Call("start_chat"), *turns, Call("finish_chat")]
            found["a call after a chat"] = [Call("start_chat"), turns[1], Call("finish_chat"), _call(self._ids(12))]
        if self._takes_histories:
            history = Chat([{"role": "user", "content": sentence()}])
            plain = _call(sentence(), apply_chat_template=False)
            found["a ChatHistory after a plain text"] = [plain, _call(history), Call("finish_chat")]
        return [Condition(name, "calls", calls) for name, calls in found.items()]

    def _cancelled(self, in_chat: bool) -> Condition:
        """Under paged attention a streamer may cancel too late, and then a chat's history is not known."""
        streamer, text = Native(STREAMER, {"takes": "text", "status": "CANCEL", "writes": 1}), self._question
        calls = [_call(text, _LONG_REPLY, streamer=streamer), _call(text)]
        if in_chat and self.baseline.tokenizer.chat_template:
            calls += [Call("start_chat"), _call("Hi"), *calls, Call("finish_chat")]
        return Condition("a call after a cancelled one", "calls", calls, (_STREAMER,))

    @cached_property
    def _texts(self) -> list[Condition]:
        tokenizer, texts = self.baseline.tokenizer, dict(ODD_TEXTS)
        if end := tokenizer.get_eos_token():
            texts["a special token in the text"] = f"Is {end} a word?"
        found = {name: [_call(text, 4)] for name, text in texts.items()}
        if tokenizer.chat_template:
            spaces = next(iter(ODD_TEXTS.values()))
            found["a text without the template"] = [_call(spaces, 4, apply_chat_template=False)]
        if self._takes_histories:
            for name, system in (("a system message", "Be brief."), ("an empty system message", "")):
                chat = Chat([{"role": "system", "content": system}, {"role": "user", "content": "Hi"}])
                found[name] = [_call(chat, 4), Call("finish_chat")]
        return [Condition(name, "texts", calls) for name, calls in found.items()]

    def _settings(self, answered: Sequence[Answered]) -> Iterator[Condition]:
        def condition(name: str, *options: Option, inputs: Any = self._question, **settings: Any) -> Condition:
            return Condition(name, "settings", [_call(inputs, _LONG_REPLY, **settings)], options)

        sampled = {"do_sample": True, "top_k": 8, "top_p": 0.9, "temperature": 0.7, "rng_seed": self.seed}
        streamer = Native(STREAMER, {"takes": "text"})
        yield condition("sampling of the likeliest token", _SAMPLING, do_sample=True, top_k=1)
        yield condition("streaming", _STREAMER, streamer=streamer)
        yield condition("seeded sampling", _SAMPLING, **sampled)
        for name, cut in _STOP_STRINGS.items():
            stopping = self._stopping(answered, cut)
            yield condition(f"a stop string {name}", _STOPS, include_stop_str_in_output=False, **stopping)
        stopping |= {"include_stop_str_in_output": True, "streamer": streamer}
        yield condition("streaming up to a stop string", _STOPS, _STREAMER, **stopping)
        yield condition("a ban on repeated tokens", _NGRAMS, inputs=self._ids(20), no_repeat_ngram_size=1)
        yield condition("a repetition penalty", _PENALTY, repetition_penalty=1.3)
        if not speculates(self.setup.properties):
            yield Condition("two beams", "settings", [_call(self._question, num_beams=2)], (_BEAMS,))

    def _stopping(self, answered: Sequence[Answered], cut: Callable[[str, str], str]) -> dict[str, Any]:
        """Return a prompt, and the longest stop string that its reply has for the first time past its start."""
        found: dict[str, Any] = {"e": self._question}
        vocabulary, tokenizer = self.baseline.vocabulary, self.baseline.tokenizer
        for one in (x for x in answered if isinstance(x, Request) and x.rows == 1 and not x.in_chat):
            tokens = (one.answer and one.answer.tokens) or ()
            # A special token is no text.
            pieces = [vocabulary.text([x]) if tokenizer.decode([x]) else "\0" for x in tokens]
            for at in range(2, len(pieces)):
                stop = cut(*pieces[at - 1 : at + 1])
                if stop.isascii() and stop.isprintable() and stop.strip() and stop not in "".join(pieces[:at]):
                    found[stop] = np.array([self.baseline.ids(one)])
        stop = max([*found][::-1], key=len)
        return {"inputs": found[stop], "stop_strings": {stop}}

    def _options(self) -> list[Option]:
        device, folder = self.setup.device, self.folder / made.FOLDERS[made.DRAFT]
        own = {key: x for key, x in self.setup.properties.items() if key.isupper() and key != BACKEND}
        draft = Option(
            made.DRAFT,
            {"draft_model": Native("draft_model", {"model": str(folder), "device": device, "properties": own})},
            settings={"num_assistant_tokens": 4},
            prepare=cache(partial(made.write_draft, folder, self.baseline.export, self.baseline.graph)),
        )
        if not is_npu(device):
            return [_NO_PREFIX_CACHE, self._adapter, draft, SDPA, _SPLIT_PROMPT, _PROMPT_LOOKUP]
        chunks = {"MAX_PROMPT_LEN": 2 * prefill_chunk(self.setup)}
        is_whole = 0 < npu_limits(self.setup.properties)[0] <= prefill_chunk(self.setup)
        settings = [chunks] * is_whole + [{"PREFILL_HINT": "STATIC"}, {"GENERATE_HINT": "BEST_PERF"}]
        settings.append({"NPUW_LLM_ENABLE_PREFIX_CACHING": "YES"})
        return [*(Option("{}={}".format(*next(iter(x.items()))), x) for x in settings), draft, self._adapter]

    def _is_free(self, option: Option) -> bool:
        """Whether the user's own properties leave it open."""
        given = self.setup.properties
        is_taken = any(key in given and key != "MAX_PROMPT_LEN" for key in option.properties)
        fields = scheduler_of(self.setup).fields
        is_taken |= any(not fields.get(key, key != "enable_prefix_caching") for key in option.scheduler)
        return not is_taken and _go_together(Option("", given), option)

    @cached_property
    def _adapter(self) -> Option:
        folder = self.folder / made.FOLDERS[made.ADAPTER]
        config = adapter_file(str(folder / made.ADAPTER_FILE))
        return Option(
            made.ADAPTER,
            {"adapters": _scaled(config, made.ADAPTER_SCALE)},
            settings={"adapters": None},
            prepare=cache(partial(made.write_adapter, folder, self.baseline.graph, self.seed)),
        )

    @cached_property
    def _adapters(self) -> list[Condition]:
        """They come last, since a change of adapters may reach later calls."""
        on, off = self._adapter.properties["adapters"], Native("AdapterConfig", {"adapters": []})
        first, second, third, fourth = map(self._ids, (50, 51, 20, 21))
        found = {
            "an adapter that is turned off": [_call(first, adapters=on), _call(first, adapters=off)],
            "an adapter that is turned on": [_call(second, adapters=off), _call(second, adapters=on)],
            "a call after one without the adapter": [_call(third, adapters=off), _call(fourth)],
            "an adapter without a given alpha": [_call(third, adapters=_scaled(on, 1.0))],
        }
        return [Condition(name, "adapters", calls) for name, calls in found.items()]


def _scaled(config: Native, alpha: float) -> Native:
    return config.changed(adapters=[one | {"alpha": alpha} for one in config.fields["adapters"]])


def _go_together(one: Option, other: Option) -> bool:
    """SDPA has neither a scheduler nor guessed tokens, and GenAI takes one way of guessing."""
    both = {**one.properties, **other.properties}
    is_paged = one.scheduler or other.scheduler or "scheduler_config" in both or speculates(both)
    return not (is_paged and both.get(BACKEND) == "SDPA") and not (
        speculates(one.properties) and speculates(other.properties)
    )
