"""The subject for a language model that a script ran itself, or through optimum-intel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ovdebug.cases.folder import INFER_TOKENS, Entry
from ovdebug.cases.passes import Pass
from ovdebug.experiments.data import Call
from ovdebug.kinds.text.requests import GREEDY
from ovdebug.subjects.loops import LoopReader, Reading, Row
from ovdebug.subjects.replies import NO_STATE, Looped, up_to_a_stop
from ovdebug.text import first_difference
from ovdebug.tokens.chat import Chat, Prompt


def replies_of(entries: Sequence[Entry]) -> Iterator[list[Looped] | str]:
    """Yield each entry's replies, or why they cannot be read."""
    readers, reader = dict[int, LoopReader](), LoopReader()
    for entry in entries:
        passes = [*map(Pass.read, entry.passes)]
        if not passes or not all(one.feed.ids.size for one in passes):
            yield "it was fed no tokens"
            continue
        is_loop = entry.method == INFER_TOKENS
        # A script may make a new request for each token.
        reader = readers.setdefault(passes[0].request, reader if reader.is_cut_off(passes) else LoopReader())
        reading = reader.read(passes, not is_loop)
        rows = [*{(*row.tokens,): row for row in reading.rows if row.tokens}.values()]
        if not (rows and (is_loop or entry.arguments)):
            yield NO_STATE if is_loop or entry.arguments else "it was not given ids"
            continue
        found = [_of_a_row(row, reading) for row in rows] if is_loop else [*_of_generate(entry, rows, reading)]
        found = [replace(one, row=row, rows=len(found)) for row, one in enumerate(found)]
        yield [*_with_mistakes(found, reading)]


def call_for(reply: Looped, entry: Entry) -> Call:
    """Return the call that asks GenAI the same, with the settings that the script chose."""
    inputs = reply.prompt if isinstance(reply.prompt, Chat) else np.array([reply.prompt], np.int64)
    if reply.settings is None:
        return Call("generate", {"inputs": inputs, **GREEDY, "max_new_tokens": max(len(reply.tokens), 1)})
    given = in_genai_form({key: entry.arguments["settings"].get(key) for key in entry.arguments["given"]})
    return Call("generate", {"inputs": inputs, **given})


def in_genai_form(settings: dict[str, Any]) -> dict[str, Any]:
    found = {
        key: value for key, value in settings.items() if value is not None and (value or key != "no_repeat_ngram_size")
    }
    for theirs, ours in (("eos_token_id", "stop_token_ids"), ("stop_strings", "stop_strings")):
        if (value := found.pop(theirs, None)) is not None:
            found[ours] = {*value} if isinstance(value, list) else {value}
    return found


def ids_of(prompt: Prompt) -> list[int]:
    return prompt.ids or [] if isinstance(prompt, Chat) else [*map(int, prompt)]


def _of_a_row(row: Row, reading: Reading) -> Looped:
    """The loop's last choice is never fed, so the likeliest token stands for it."""
    start = row.start or len(row.tokens)
    tokens = [*row.tokens[start:], *(row.top.ids[:1] if row.top else ())]
    seen = {at - start: one for at, one in row.seen.items() if at >= start and one.top}
    choices = tuple(at - start for at in row.choices)
    return Looped(row.tokens[:start], tokens, (*reading.feeds,), seen, choices, (), reading.error)


def _of_generate(entry: Entry, rows: list[Row], reading: Reading) -> Iterator[Looped]:
    given, settings = entry.arguments, in_genai_form(entry.arguments["settings"])
    prompts = [_as_masked([*map(int, ids)], rows) for ids in given["prompts"]]
    results = entry.result or [None] * len(prompts)
    for number, result in enumerate(results):
        ids = prompts[place := number * len(prompts) // len(results)]
        tokens = [*map(int, result[given["width"] :])] if result else []
        while len(results) > 1 and len(tokens) > 1 and tokens[-1] == given.get("filler"):
            tokens.pop()
        row = max(rows, key=lambda one: _shared(one.tokens, [*ids, *tokens]))
        tokens = tokens if result else row.tokens[len(ids) :]
        tokens = up_to_a_stop(tokens, settings.get("stop_token_ids", ()))
        last = min(_shared(row.tokens, [*ids, *tokens]), len(ids) + len(tokens) - 1)
        seen = {at - len(ids): one for at, one in row.seen.items() if len(ids) <= at <= last and one.top}
        prompt = replace(chat, ids=ids) if isinstance(chat := given["chats"][place], Chat) else ids
        error = reading.error or (entry.error if entry.finished else None)
        reply = Looped(prompt, tokens, (*reading.feeds,), seen, (*range(len(tokens)),), (), error)
        yield replace(reply, settings=settings, others=(*map(str, given["others"]),))


def _as_masked(ids: list[int], rows: list[Row]) -> list[int]:
    """Without a mask, transformers makes one that hides the padding."""
    if any(row.tokens[: len(ids)] == ids for row in rows):
        return ids
    fed = (row.tokens[: row.start] for row in rows)
    return max((one for one in fed if one in (ids[: len(one)], ids[-len(one) :])), key=len, default=ids)


def _shared(ours: list[int], theirs: list[int]) -> int:
    return len(ours) if (at := first_difference(ours, theirs)) is None else at


def _with_mistakes(replies: list[Looped], reading: Reading) -> Iterator[Looped]:
    """Give each mistake to the reply that has most of its tokens."""
    wholes = [[*ids_of(one.prompt), *one.tokens] for one in replies]
    owners = [int(np.argmax([_shared(whole, one.tokens) for whole in wholes])) for one in reading.mistakes]
    for number, reply in enumerate(replies):
        own = tuple(one for one, owner in zip(reading.mistakes, owners, strict=True) if owner == number)
        yield replace(reply, mistakes=own, is_state_assumed=reading.is_state_assumed)
