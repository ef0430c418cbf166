"""What is known to go wrong between a request and a model, each as what the model would then have been given."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import chain, zip_longest
from typing import Any

from ovdebug.diagnosis.elsewhere.reading import ReplyContext
from ovdebug.errors import OvdebugError
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.requests import Request
from ovdebug.runners.prompts import encode_prompt, render_prompt
from ovdebug.tokens.chat import Chat, prompt_text
from ovdebug.tokens.vocabulary import token_ids

_PENALTIES = {
    "repetition_penalty": (1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.75, 2.0),
    "presence_penalty": (0.5, 1.0, 1.5, 2.0),
    "frequency_penalty": (0.25, 0.5, 1.0, 1.5, 2.0),
}
_LATEST_TURNS = 6
_LEAST_NANS = 3


class Guess(Enum):
    NAN = auto()
    NO_TEMPLATE = auto()
    TEMPLATE_TWICE = auto()
    TEMPLATE_APPLIED = auto()
    LOST_SYSTEM = auto()
    LOST_TURNS = auto()
    BOS_MISSING = auto()
    BOS_DOUBLED = auto()
    BOS_ADDED = auto()
    PREVIOUS_REQUEST = auto()
    PENALTY = auto()
    PENALTY_IGNORED = auto()
    PROMPT_CUT = auto()


@dataclass(frozen=True)
class Hypothesis:
    guess: Guess
    given: ReplyContext
    # What the report says of it.
    values: dict[str, Any] = field(default_factory=dict)


class Hypotheses:
    """`given` is the request as it should have reached the model."""

    def __init__(self, baseline: Baseline, request: Request, given: ReplyContext) -> None:
        self._baseline, self._tokenizer, self._given = baseline, baseline.tokenizer, given
        prompt = request.prompt
        self._text = "" if isinstance(prompt, list) else prompt_text(prompt)
        self._chat = replace(prompt, ids=None) if isinstance(prompt, Chat) else Chat([_user(self._text)])
        is_templated = isinstance(prompt, Chat) or (self._text and request.settings["apply_chat_template"])
        self._is_templated = bool(is_templated and self._tokenizer.chat_template)

    def of_nan(self) -> Iterator[Hypothesis]:
        """No NaN is ever the highest logit, so token 0 is taken from then on."""
        reply, piece = self._given.reply, self._baseline.vocabulary.text([0])
        unit: Any = piece if isinstance(reply, str) else [0]
        start = reply
        while unit and start[-len(unit) :] == unit:
            start = start[: -len(unit)]
        if unit and (count := (len(reply) - len(start)) // len(unit)) >= _LEAST_NANS:
            values = {"count": count, "label": self._baseline.vocabulary.label(0)}
            yield Hypothesis(Guess.NAN, replace(self._given, reply=start), values)

    def of_the_prompt(self) -> Iterator[Hypothesis]:
        ids, bos = self._given.ids, self._tokenizer.get_bos_token_id()
        for group in (self._of_the_template, self._of_lost_messages):
            with suppress(OvdebugError):  # The template refuses such a conversation.
                yield from group()
        if bos >= 0 and ids[0] == bos:
            yield self._fed(Guess.BOS_MISSING, ids[1:])
        if bos >= 0:
            yield self._fed(Guess.BOS_DOUBLED if ids[0] == bos else Guess.BOS_ADDED, [bos, *ids])

    def of_penalties(self) -> Iterator[Hypothesis]:
        sampler = self._given.sampler
        for key, values in _PENALTIES.items():
            neutral, own = float(key == "repetition_penalty"), getattr(sampler, key)
            for value in [neutral] * (own != neutral) + [*values]:
                guess = Guess.PENALTY_IGNORED if value == neutral else Guess.PENALTY
                # GenAI's additive penalties raise a negative logit.
                for raises in (False, True)[: 1 + bool(value and not neutral)]:
                    other = replace(sampler, raises_negative=raises, **{key: value})  # type: ignore[arg-type]
                    yield Hypothesis(guess, replace(self._given, sampler=other), {"setting": key, "value": value})

    def of_the_previous(self, previous: Request) -> Iterator[Hypothesis]:
        """A model repeats any reply that it has just given, so the same reply again shows nothing."""
        assert previous.answer is not None
        tokens, text, reply = previous.answer.tokens or [], previous.answer.text, self._given.reply
        earlier_reply = text if isinstance(reply, str) else tokens
        if reply[: len(earlier_reply)] == earlier_reply[: len(reply)]:
            return
        ids, stops = self._baseline.ids(previous), [[one] for one in self._given.sampler.stop_token_ids[:2]]
        # Its last token was never fed, unless the reply went on to a stop token that does not show.
        for cached in ([*ids, *tokens[:-1]], [*ids, *tokens], *([*ids, *tokens, *stop] for stop in stops)):
            yield self._fed(Guess.PREVIOUS_REQUEST, [*cached, *self._given.ids])
        if self._is_templated and not isinstance(previous.prompt, list):
            earlier = previous.prompt.messages if isinstance(previous.prompt, Chat) else [_user(previous.prompt)]
            turns = [*earlier, {"role": "assistant", "content": text}, *self._chat.messages]
            with suppress(OvdebugError):
                yield self._fed(Guess.PREVIOUS_REQUEST, self._encoded(turns))
        for cached in ([*ids, *tokens[:-1]], [*ids, *tokens]):
            yield Hypothesis(Guess.PREVIOUS_REQUEST, replace(self._given, stale=cached))

    def of_cuts(self, fed: int | None) -> Iterator[Hypothesis]:
        """Yield the likeliest lengths first: the one that the server says it `fed`, and then round ones."""
        ids, words = self._given.ids, self._ids(self._text) if self._is_templated else []

        def cuts(count: int) -> list[int]:
            return sorted(range(1, count), key=lambda n: (n != fed, -(n & -n) if n % 10 else -8, -n))

        def of_the_message(count: int) -> Hypothesis:
            text = self._baseline.vocabulary.text(words[:count])
            turns = [*self._chat.messages[:-1], self._chat.messages[-1] | {"content": text}]
            return self._fed(Guess.PROMPT_CUT, self._encoded(turns), part="message", kept=count, of=len(words))

        starts = (self._fed(Guess.PROMPT_CUT, ids[:n], part="start", kept=n, of=len(ids)) for n in cuts(len(ids)))
        ends = (self._fed(Guess.PROMPT_CUT, ids[-n:], part="end", kept=n, of=len(ids)) for n in cuts(len(ids)))
        every = zip_longest(starts, ends, map(of_the_message, cuts(len(words))))
        return filter(None, chain.from_iterable(every))

    def _of_the_template(self) -> Iterator[Hypothesis]:
        if not self._is_templated:
            if self._text and self._tokenizer.chat_template:
                yield self._fed(Guess.TEMPLATE_APPLIED, encode_prompt(self._tokenizer, self._chat))
            return
        whole = "\n".join(str(one.get("content") or "") for one in self._chat.messages)
        for text in dict.fromkeys((self._text, whole)):
            yield self._fed(Guess.NO_TEMPLATE, encode_prompt(self._tokenizer, text, False))
            yield self._fed(Guess.NO_TEMPLATE, self._ids(text))
        yield self._fed(Guess.TEMPLATE_TWICE, self._encoded([_user(render_prompt(self._tokenizer, self._chat, True))]))

    def _of_lost_messages(self) -> Iterator[Hypothesis]:
        messages, ids = self._chat.messages if self._is_templated else [], self._given.ids
        system = [one for one in messages if one["role"] == "system"]
        turns = [one for one in messages if one["role"] != "system"]
        if system and turns:
            yield self._fed(Guess.LOST_SYSTEM, self._encoded(turns))
        # A template may have a system message of its own, which a prompt that is written by hand lacks.
        text, first = self._baseline.vocabulary.text, str(turns[0].get("content")) if turns else None
        starts = [at for at in range(1, len(ids)) if ids[at] == ids[0] and first and first in text(ids[at:])]
        if starts and "system" in text(ids[: starts[-1]]):
            yield self._fed(Guess.LOST_SYSTEM, ids[starts[-1] :])
        last = len(turns) - 1
        spans = [(0, stop) for stop in range(last, 0, -1)][:_LATEST_TURNS]
        spans += [(at, at + n) for at in range(last)[-_LATEST_TURNS:] for n in (1, 2) if at + n <= last]
        for start, stop in spans:
            values = {"first": len(system) + start, "count": stop - start}
            with suppress(OvdebugError):
                yield self._fed(Guess.LOST_TURNS, self._encoded([*system, *turns[:start], *turns[stop:]]), **values)
        if system and last > 0:
            yield self._fed(Guess.LOST_TURNS, self._encoded(turns[-1:]), first=0, count=len(messages) - 1)

    def _fed(self, guess: Guess, ids: list[int], **values: Any) -> Hypothesis:
        return Hypothesis(guess, replace(self._given, ids=ids), values)

    def _encoded(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        return encode_prompt(self._tokenizer, replace(self._chat, messages=[*messages]))

    def _ids(self, text: str) -> list[int]:
        return token_ids(self._tokenizer.encode(text, add_special_tokens=False)) if text else []


def _user(text: Any) -> dict[str, Any]:
    return {"role": "user", "content": text}
