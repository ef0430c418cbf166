"""Does a text obey a `StructuredOutputConfig`? The `regex` and `jsonschema` packages say, and not GenAI's engine."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ovdebug.experiments.data import Native

_SECONDS = 5
_CLOSERS = {"{": "}", "[": "]"}
_STRING = r'"(?:[^"\\]|\\.)*"'
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*(?:"|\\?$)|[][{},]', re.DOTALL)
# What an object or an array may still come to satisfy once it is finished.
_MET_LATER = ("required", "minItems", "minProperties", "contains", "minContains", "dependentRequired", "anyOf", "oneOf")
# Where a JSON value ends. Whether it is one is for the parser to say.
_JSON = rf'(?P<json>{_STRING}|[\w.+-]++|[{{\[](?:[^][{{}}"]++|{_STRING}|(?=[{{\[])(?&json))*[]}}])'
_EBNF_TOKEN = re.compile(
    rf"#[^\n]*|\s+|{_STRING}|\[(?:[^]\\]|\\.)*\]|\{{[\d, ]+\}}|[\w.-]+(?:\s*::=)?|\(=|.", re.DOTALL
)


class UnknownGrammar(ValueError):
    """Only GenAI can tell what it allows."""


def violation(grammar: Native, text: str, is_whole: bool) -> str | None:
    """Say how a text breaks a grammar. One that is not whole need only be the start of one that obeys."""
    import regex

    part, built = _part(grammar), _Pattern()
    try:
        if part.type.endswith("JSONSchema"):
            return _of_json(part.fields["value"], text, is_whole)
        pattern = f"(?:{built.of(part)})(?(DEFINE){_JSON}{''.join(built.rules)})"
        text = text if is_whole else text.rstrip("\ufffd")
        found = regex.fullmatch(pattern, text, regex.DOTALL, partial=not is_whole, timeout=_SECONDS)
        values = ((x, one) for n, x in enumerate(built.schemas) for one in (found.captures(f"s{n}") if found else ()))
        return (
            next(filter(None, (_of_json(*one, True) for one in values)), None)
            if found
            else "the grammar has no such text"
        )
    except (regex.error, ValueError, KeyError, TimeoutError, MemoryError, RecursionError) as error:
        raise UnknownGrammar(str(error)) from error


def _part(grammar: Native) -> Native:
    for key, kind in (("json_schema", "JSONSchema"), ("regex", "Regex"), ("grammar", "EBNF")):
        if grammar.fields.get(key):
            return Native(kind, {"value": grammar.fields[key]})
    given = grammar.fields.get("structural_tags_config") or grammar.fields.get("compound_grammar")
    return given if isinstance(given, Native) else Native("tags in JSON")


@dataclass
class _Pattern:
    """A grammar as one recursive pattern. Group `sN` has the values that schema N is for."""

    rules: list[str] = field(default_factory=list)
    schemas: list[str] = field(default_factory=list)

    def of(self, part: Native) -> str:
        given = part.fields
        match part.type.rpartition(".")[2]:
            case "Regex":
                return str(given["value"])
            case "ConstString":
                return re.escape(given["value"])
            case "AnyText":
                return ".*"
            case "EBNF":
                return self._ebnf(given["value"])
            case "JSONSchema":
                self.schemas.append(given["value"])
                return rf"\s*(?P<s{len(self.schemas) - 1}>(?&json))\s*"
            case "Concat":
                return "".join(f"(?:{self.of(one)})" for one in given["elements"])
            case "Union":
                return self._any(given["elements"])
            case "Tag" | "StructuralTagItem":
                content = given.get("content") or Native("JSONSchema", {"value": given["schema"]})
                return f"{re.escape(given.get('begin', ''))}(?:{self.of(content)}){re.escape(given.get('end', ''))}"
            case "TriggeredTags" | "StructuralTagsConfig":
                triggers = "|".join(map(re.escape, given["triggers"]))
                return f"(?:{self._any(given.get('tags') or given['structural_tags'])}|(?!{triggers}).)*"
            case "TagsWithSeparator":
                return f"(?:(?:^|{re.escape(given['separator'])})?{self._any(given['tags'])})*"
        raise UnknownGrammar(part.type)

    def _any(self, parts: Iterable[Native]) -> str:
        return f"(?:{'|'.join(f'(?:{self.of(one)})' for one in parts)})"

    def _ebnf(self, source: str) -> str:
        """A rule that begins with itself, or that looks ahead, has no such pattern."""
        prefix, rules, body = f"g{len(self.rules)}_", dict[str, list[str]](), list[str]()

        def group(name: str) -> str:
            return prefix + re.sub(r"\W", "_", name)

        for token in (one for one in _EBNF_TOKEN.findall(source) if one.strip() and not one.startswith("#")):
            if token.endswith("::=") and token[0] != '"':
                body = rules[group(token[:-3].strip())] = []
            elif token[0] == '"':
                body.append(f"(?:{re.escape(_unescaped(token[1:-1]))})")
            elif token[0].isalpha() or token[0] == "_":
                body.append(f"(?&{group(token)})")
            else:
                body.append({"(": "(?:", "(=": "(?<"}.get(token, token.replace(" ", "") if token[0] == "{" else token))
        if any(own[:1] == [f"(?&{name})"] or f"|(?&{name})" in "".join(own) for name, own in rules.items()):
            raise UnknownGrammar("a rule begins with itself")
        self.rules += [f"(?P<{name}>{''.join(own)})" for name, own in rules.items()]
        return f"(?&{group('root')})"


def _unescaped(literal: str) -> str:
    return literal.encode("latin-1", "backslashreplace").decode("unicode_escape")


def _validator(schema: str) -> Any:
    import jsonschema
    from referencing import Registry

    parsed = json.loads(schema)
    if re.search(r'"\$(dynamicRef|ref)": "[^#]', json.dumps(parsed)):
        raise UnknownGrammar("it refers to another document")
    kind = jsonschema.validators.validator_for(parsed)
    try:
        kind.check_schema(parsed)
    except jsonschema.SchemaError as error:
        raise UnknownGrammar(error.message) from error
    return kind(parsed, registry=Registry())  # An empty registry fetches nothing.


def _of_json(schema: str, text: str, is_whole: bool) -> str | None:
    validator = _validator(schema)
    if not is_whole and not (closed := _closed(text)):
        is_start = re.fullmatch(r'\s*(".*|-?[\d.eE+-]*|t(r(ue?)?)?|f(a(l(se?)?)?)?|n(u(ll?)?)?)\s*', text, re.DOTALL)
        return None if is_start else "it is not the start of a JSON value"
    try:
        value = json.loads(text if is_whole else closed)
    except ValueError as error:
        return f"it is not JSON ({error})"
    errors = (one for one in validator.iter_errors(value) if is_whole or one.validator not in _MET_LATER)
    return next((f"at {one.json_path}, {one.message:.120}" for one in errors), None)


def _closed(start: str) -> str:
    """Return the start of a JSON text as far as its values are whole, with its brackets closed."""
    found, closers = "", ""
    for mark in _STRING_OR_MARK.finditer(start):
        if mark[0] in _CLOSERS:
            closers = _CLOSERS[mark[0]] + closers
        elif mark[0] in ("]", "}"):
            closers = closers[1:]
        if not mark[0].startswith('"'):
            found = start[: mark.start() if mark[0] == "," else mark.end()] + closers
    return found
