"""Requests and responses as an OpenAI-style server has them: in a JSON file, or in Model Server's log."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.files import read_text
from ovdebug.subjects.replies import Pasted
from ovdebug.tokens.chat import Chat

_RENAMED = {
    **{key: key for key in ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")},
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens"),
    **{"top_k": "top_k", "min_tokens": "min_new_tokens", "ignore_eos": "ignore_eos", "seed": "rng_seed"},
}
_WHOLE_NUMBERS = ("max_new_tokens", "top_k", "min_new_tokens", "rng_seed")
# With these the text is not what the model chose freely.
_UNREADABLE = ("logit_bias", "echo", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_PARSED = ("tool_calls", "reasoning_content", "reasoning")
# Time, thread, logger, level and place. A container's runtime may have put its own stamp before those.
_LOG_LINE = re.compile(r"^[^\n\[]{0,80}\[\d{4}-\d\d-\d\d [\d:.]+\]\[(\d+)\](?:\[[^\]\n]*\])+ ?", re.MULTILINE)
_EXAMPLE = '{"request": {"messages": [...]}, "response": {"choices": [...]}}'


@dataclass
class Exchange:
    """`chunks` are the response, or those of a stream. `ids` and `tokens` are what a log says of prompt and reply."""

    request: Any
    chunks: list[Any] = field(default_factory=list)
    thread: str = ""
    ids: list[int] | None = None
    tokens: list[int] | None = None
    is_paired: bool = True


def read_transcript(path: Path) -> list[list[Pasted] | str]:
    """Return the replies to each request, or why those cannot be judged."""
    text = read_text(path)
    exchanges = [*_of_a_log(text, path)] if _is_log(text) else [*_of_json(text, path)]
    found: list[list[Pasted] | str] = []
    for number, one in enumerate(exchanges):
        try:
            found.append(_replies(one))
        except (LookupError, TypeError, ValueError, AttributeError, OvdebugError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            if not one.thread:
                raise OvdebugError(f"Cannot read request {number} of {path}: {cause}. Write {_EXAMPLE}.") from error
            found.append(f"it is no request for text that ovdebug can read ({cause})")
    return found


def _is_log(text: str) -> bool:
    return not text.lstrip().startswith("{") and _LOG_LINE.search(text) is not None


def _of_json(text: str, path: Path) -> Iterator[Exchange]:
    try:
        values = [*_json_values(text)]
    except (ValueError, RecursionError) as error:
        raise OvdebugError(
            f"{path} is neither a model, a bundle, JSON nor Model Server's log: {error}. For a reply, write {_EXAMPLE}."
        ) from error
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if not items or not all(isinstance(one, dict) and {"request", "response"} <= one.keys() for one in items):
        raise OvdebugError(f"{path} does not hold requests with their responses. Write {_EXAMPLE}, or a list of those.")
    for item in items:
        response = item["response"]
        try:
            response = _chunks(response) if isinstance(response, str) else response
            chunks = response if isinstance(response, list) else [response]
            yield Exchange(json.loads(item["request"]) if isinstance(item["request"], str) else item["request"], chunks)
        except ValueError as error:
            raise OvdebugError(f"A request or a response in {path} is not JSON: {error}. Write {_EXAMPLE}.") from error


def _json_values(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while start := re.compile(r"\S").search(text, at):
        value, at = decoder.raw_decode(text, start.start())
        yield value


def _chunks(text: str) -> list[Any]:
    """Read a response, or the events of a stream."""
    return [*_json_values(re.sub(r"(?m)^\s*(data: ?(\[DONE\])?|(event|id|retry)?:.*)", "", text))]


def _of_a_log(text: str, path: Path) -> Iterator[Exchange]:
    """The log has no request ids. A whole response comes on its request's thread, and a stream's parts on any."""
    parts, every, waiting = _LOG_LINE.split(text), list[Exchange](), list[Exchange]()
    for thread, message in zip(parts[1::2], parts[2::2], strict=True):
        kind, _, body = message.partition(":")
        is_stream = kind.endswith("streaming response")
        if not (
            is_stream or kind in ("Request body", "Complete unary response", "prompt_token_ids", "Generated tokens")
        ):
            continue
        try:
            values = _chunks(body) if is_stream else [next(_json_values(body))]
        except (ValueError, StopIteration):
            values = []  # The log was cut there, or the body was no JSON.
        if kind == "Request body":
            request = values[0] if values else {} if body.lstrip().startswith("{") else None
            if isinstance(request, dict) and (not values or {"messages", "prompt", "input"} & request.keys()):
                every.append(Exchange(request, thread=thread))
                waiting = [one for one in waiting if one.thread != thread or one.request.get("stream")] + every[-1:]
            continue
        is_any = kind == "prompt_token_ids"
        fitting = [one for one in waiting if is_any or bool(one.request.get("stream")) == is_stream]
        own = [one for one in fitting if one.thread == thread]
        if (exchange := next(reversed(own), next(iter(fitting), None))) is None:
            continue
        if kind in ("prompt_token_ids", "Generated tokens"):
            if own and values:
                setattr(exchange, "ids" if is_any else "tokens", [*map(int, values[0])])
            continue
        if len(fitting) > 1 and (is_stream or not own):
            for one in fitting:
                one.is_paired = False
        exchange.chunks += values
        if not kind.startswith("Generated subsequent"):
            waiting = [one for one in waiting if one is not exchange]
    if not every:
        raise OvdebugError(
            f"{path} is Model Server's log, but has no request. Start the server with --log_level DEBUG."
        )
    yield from every


def _replies(exchange: Exchange) -> list[Pasted] | str:
    request, texts, finishes, usage = exchange.request, dict[int, str](), dict[int, Any](), dict[str, Any]()
    if not request and exchange.thread:
        return "its body is cut off in the log"
    if (prompt := _prompt(request)) is None:
        return "its prompt is not plain text"
    if not exchange.chunks:
        return "no response to it was found"
    for chunk in exchange.chunks:
        if chunk.get("error"):
            return f"the server answered with an error: {chunk['error']!s:.200}"
        usage = chunk.get("usage") or usage
        for place, choice in enumerate(chunk["choices"]):
            index, message = choice.get("index", place), choice.get("message") or choice.get("delta") or {}
            if any(map(message.get, _PARSED)) and not exchange.tokens:
                return "the server has parsed its text into tool calls or reasoning. Its log at TRACE has the tokens"
            texts[index] = texts.get(index, "") + _text(choice.get("text") or message.get("content"))
            finishes[index] = choice.get("finish_reason") or finishes.get(index, "open")
    is_forced = (request.get("response_format") or {}).get("type", "text") != "text"
    is_forced |= request.get("tool_choice") not in (None, "auto", "none")
    if names := [key for key in _UNREADABLE if request.get(key)] + ["a forced format"] * is_forced:
        return f"it has {names[0]}, whose effect on the text is not followed"
    if not texts:
        return "its response has no choices"
    fed = replace(prompt, ids=exchange.ids) if isinstance(prompt, Chat) else exchange.ids or prompt
    asked, count = (int(usage.get(key) or 0) or None for key in ("prompt_tokens", "completion_tokens"))
    blank = Pasted(fed, "", _settings(request), None, asked, None, exchange.is_paired, str(request.get("model") or ""))
    # The tokens and their count are known of a lone reply only.
    known, count = (exchange.tokens, count) if len(texts) == 1 else (None, None)
    blank = replace(blank, reply_tokens=count)
    return [replace(blank, reply=known or text, finish=finishes[index]) for index, text in texts.items()]


def _text(content: Any) -> str:
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _prompt(request: Mapping[str, Any]) -> Chat | str | None:
    if "messages" not in request:
        prompt = request["prompt"] if "input" not in request else None
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        return prompt if isinstance(prompt, str) else None
    chat = replace(Chat.of(request), extra_context=dict(request.get("chat_template_kwargs") or {}))
    for message in chat.messages:
        if isinstance(parts := message.get("content"), list):
            if any(part["type"] != "text" for part in parts):
                return None
            message["content"] = "\n".join(part["text"] for part in parts)
    return replace(chat, tools=[]) if request.get("tool_choice") == "none" else chat


def _settings(request: Mapping[str, Any]) -> dict[str, Any]:
    """Without a temperature, a server may sample at 1, with the filters off. A greedy reply passes for that too."""
    given = {ours: request[theirs] for theirs, ours in _RENAMED.items() if request.get(theirs) is not None}
    settings: dict[str, Any] = {key: max(int(x), 0) if key in _WHOLE_NUMBERS else float(x) for key, x in given.items()}
    temperature = 1.0 if request.get("temperature") is None else float(request["temperature"])
    beams, stop = int(request.get("best_of") or 1), request.get("stop") or []
    return (
        {"top_k": 0, "top_p": 1.0}
        | settings
        | {"do_sample": temperature > 0 and beams == 1, "temperature": temperature or 1.0, "num_beams": beams}
        | {"ignore_eos": bool(settings.get("ignore_eos")), "apply_chat_template": "messages" in request}
        | {"stop_strings": {stop} if isinstance(stop, str) else {*map(str, stop)}}
    )
