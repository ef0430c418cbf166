"""What the script's streamer was given, and what GenAI's parsers made of the reply, against the reply itself."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ovdebug.cases.folder import Entry
from ovdebug.checks.coverage import Compared, Coverage, NoOracle
from ovdebug.experiments.data import Native
from ovdebug.kinds.symptoms import Broken, Promise
from ovdebug.text import first_difference

_REASONING = {"expect_open_tag": True, "keep_original_content": True, "open_tag": "<think>", "close_tag": "</think>"}
_SHOWN = 60


def check(entry: Entry, text: str, index: int, decode: Callable[[list[int]], str]) -> Iterator[Broken | Coverage]:
    """`text` is the sequence of this index in the call's result."""
    if entry.streamed is not None and not index:
        yield _of_stream(entry, text, decode) or Coverage.of("streamer", Compared.WHOLE, against="the reply")
    parsed = entry.result.fields.get("parsed") or [] if isinstance(entry.result, Native) else []
    if not entry.parsers or index >= len(parsed):
        return
    wanted: dict[str, Any] = {"content": text}
    for parser in entry.parsers:
        if (changes := _parse(parser, wanted["content"])) is None:
            yield Coverage.of("parser", NoOracle.OWN_PARSER, name=parser.fields.get("what", parser.type))
            return
        wanted |= changes
    for key, value in wanted.items():
        if value is not None and _plain(got := parsed[index].get(key)) != _plain(value):
            names = [one.type for one in entry.parsers]
            yield Broken.of(Promise.PARSED, "parsers", parsers=names, key=key, got=got, wanted=value, text=text)
            return
    yield Coverage.of("parser", Compared.WHOLE, against="the reply")


def _of_stream(entry: Entry, text: str, decode: Callable[[list[int]], str]) -> Broken | None:
    streamed = entry.streamed if isinstance(entry.streamed, str) else decode(entry.streamed) if entry.streamed else ""
    ours, theirs = (one.replace("\ufffd", "") for one in (streamed, text))
    at = first_difference(ours, theirs)
    # A streamer that ends a reply need not have seen all of it, and a cancelled reply may be taken back.
    if at is None or ("status" in entry.arguments["streamer"].fields and at == min(len(ours), len(theirs))):
        return None
    around = slice(max(at - _SHOWN // 3, 0), at + _SHOWN // 2)
    return Broken.of(Promise.STREAMED, "streamer", streamed=ours[around], text=theirs[around], at=at)


def _parse(parser: Native, text: str) -> dict[str, Any] | None:
    """Return what a parser should set in the message. A value is None where GenAI does not say what it should be."""
    if "Reasoning" in parser.type:
        options = _REASONING | ({"expect_open_tag": False} if "DeepSeek" in parser.type else {}) | parser.fields
        return _reasoning(text, options)
    if parser.type == "Llama3JsonToolParser":
        return {"tool_calls": _json_calls(text)}
    return {"tool_calls": _python_calls(text)} if parser.type == "Llama3PythonicToolParser" else None


def _reasoning(text: str, options: Mapping[str, Any]) -> dict[str, Any]:
    before, opened, rest = text.partition(options["open_tag"]) if options["expect_open_tag"] else ("", "open", text)
    reasoning, closed, after = rest.partition(options["close_tag"])
    if not opened:
        return {"reasoning_content": ""}
    if not closed:
        return {} if options["keep_original_content"] else {"content": None}
    return {"reasoning_content": reasoning, "content": text if options["keep_original_content"] else before + after}


def _json_calls(text: str | None) -> list[Any] | None:
    try:
        return [json.loads(text[text.index("{") : text.rindex("}") + 1])] if text else None
    except ValueError:
        return None


def _python_calls(text: str | None) -> list[Any] | None:
    """Read `[name(key=value), ...]`. Nothing is run."""
    try:
        found = re.search(r"\[\s*[\w.]+\(.*\)\s*\]", text or "", re.DOTALL)
        calls = getattr(ast.parse(found[0], mode="eval").body, "elts", []) if found else []
        return [
            {"name": ast.unparse(one.func), "arguments": {x.arg: ast.literal_eval(x.value) for x in one.keywords}}
            for one in calls
        ] or None
    except (SyntaxError, ValueError, AttributeError, TypeError, RecursionError):
        return None


def _plain(value: Any) -> Any:
    """An absent text is an empty one, and bytes that make no character count for nothing."""
    return (value or "").replace("\ufffd", "") if value is None or isinstance(value, str) else value
