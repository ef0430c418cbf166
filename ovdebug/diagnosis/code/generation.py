"""Do the generation settings choose or stop otherwise than the reference's?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import Proof, test
from ovdebug.kinds.text.kind import STOPPING
from ovdebug.kinds.text.own_files import OwnFiles
from ovdebug.runners.prompts import NEUTRAL, non_greedy, settings_text
from ovdebug.text import first_difference
from ovdebug.tokens.logits import best_token

_FILE = "generation_config.json"


@dataclass(frozen=True)
class NotGreedy:
    """At `step` it `took` another token than the likeliest. `is_cured` says that `neutral` gives the reference's."""

    ours: dict[str, Any]
    theirs: dict[str, Any]
    neutral: dict[str, Any]
    step: int | None
    took: tuple[str, str] | None
    is_cured: bool


@dataclass(frozen=True)
class OtherStopTokens:
    """Labels by id. `seen` is the step and the token at which the reply ended, or else `went_on`."""

    ours: dict[int, str]
    wanted: dict[int, str]
    seen: tuple[int, str] | None
    went_on: bool


@dataclass(frozen=True)
class StopString:
    length: int
    strings: list[str]


@dataclass(frozen=True)
class ShortLimit:
    value: int
    room: int
    needed: int


def ask(check: TextCheck) -> Iterator[Finding]:
    if STOPPING in check.unused or (check.answer.error and not check.request.choosing):
        return
    yield from _ask_of_choosing(check)
    yield from _ask_of_stopping(check)
    yield from _ask_of_length(check)


def _whole(check: TextCheck) -> list[int]:
    """The user's reply may be longer than the part whose layers are compared."""
    return max(check.tokens, (check.request.answer and check.request.answer.tokens) or [], key=len)


def _ask_of_choosing(check: TextCheck) -> Iterator[Finding]:
    tokens, ours = check.tokens, check.request.choosing
    theirs = non_greedy(SimpleNamespace(**check.example.generation))
    if not ours:
        return
    neutral = {key: NEUTRAL[key] for key in ours if key in NEUTRAL}
    greedy = check.tokens_with(**neutral)
    is_cured, whole = greedy == check.example.tokens, _whole(check)
    if tokens == greedy and len(whole) > len(tokens):
        tokens, greedy = (check.tokens_with(**one, max_new_tokens=len(whole)) for one in ({}, neutral))
        is_cured = False  # The reference's own reply is shorter.
    step = first_difference(tokens, greedy)
    label, took = check.baseline.vocabulary.label, None
    if step is not None and step < min(len(tokens), len(greedy)):
        took = label(tokens[step]), label(greedy[step])
    setting = next((key for key in ours if ours[key] != theirs.get(key)), next(iter(ours)))
    facts = NotGreedy(ours, theirs, neutral, step, took, is_cured)
    finding = Finding("generation-config", facts, setting=setting, origin=_origin(check, setting), rank=Rank.RISK)
    if step is not None:
        proof = _proof(check, tokens, neutral, lambda reply: _passes_over(check, reply, greedy))
        finding = _with_file(replace(finding, proof=proof, fix={"generation": neutral}, rank=Rank.GENERATION), neutral)
    yield finding


def _ask_of_stopping(check: TextCheck) -> Iterator[Finding]:
    tokens, settings = _whole(check), check.request.settings
    ours = set() if settings["ignore_eos"] else set(settings["stop_token_ids"])
    theirs = set(check.example.generation.get("stop_token_ids", ours))
    # The reference may share the model's settings, so the tokenizer's own end token counts too once it is generated.
    ends = theirs | ({check.baseline.tokenizer.get_eos_token_id()} & set(tokens[:-1]))
    is_chat = check.request.settings["apply_chat_template"] and not isinstance(check.request.prompt, list)
    is_own = bool(ours) and is_chat and not check.given & {"stop_token_ids", "eos_token_id"}
    ends = usable_stops(
        ends, check.example.logits[0].size, check.baseline.tokenizer, check.baseline.files if is_own else None
    )
    if ends != ours:
        yield _of_stop_tokens(check, tokens, ours, ends)
    elif (strings := sorted(settings["stop_strings"])) and _is_cut_short(check, tokens):
        proof = _proof(check, tokens, {"stop_strings": set()}, lambda reply: len(reply) <= len(tokens))
        fix: dict[str, Any] | None = {"generation": {"stop_strings": []}} if proof.holds else None
        finding = Finding("generation-config", StopString(len(tokens), strings), proof=proof, setting="stop_strings")
        finding = replace(finding, origin=_origin(check, "stop_strings"), fix=fix, rank=Rank.GENERATION)
        yield _with_file(finding, {"stop_strings": []})


def usable_stops(stops: set[int], size: int, tokenizer: Any, files: OwnFiles | None) -> set[int]:
    """Add the token that ends a turn of the `files`' template, and take out those that the model cannot give."""
    stops = stops | ({files.end_of_turn} if files and files.end_of_turn is not None else set())
    if all(one < size for one in stops):
        return stops
    return {one for one in stops if one < size} or {one for one in [tokenizer.get_eos_token_id()] if 0 <= one < size}


def _of_stop_tokens(check: TextCheck, tokens: list[int], ours: set[int], ends: set[int]) -> Finding:
    settings, label = check.request.settings, check.baseline.vocabulary.label
    overrun = next((step for step, token in enumerate(tokens[:-1]) if token in ends - ours), None)
    step = len(tokens) - 1 if overrun is None and tokens and tokens[-1] in ours - ends else overrun
    labels = [{token: label(token) for token in sorted(ids)} for ids in (ours, ends)]
    facts = OtherStopTokens(
        labels[0], labels[1], None if step is None else (step, label(tokens[step])), overrun is not None
    )
    setting = "ignore_eos" if settings["ignore_eos"] else "eos_token_id"
    origin = _origin(check, setting, "stop_token_ids")
    finding = Finding("generation-config", facts, setting=setting, origin=origin, rank=Rank.RISK)
    if step is None:
        return finding

    def shows(reply: list[int]) -> bool:
        return len(reply) <= len(tokens) if overrun is None else len(reply) != overrun + 1

    # GenAI stops at eos_token_id too, and reads a list under that name as the stop tokens.
    change = {"stop_token_ids": ends, "eos_token_id": min(ends, default=-1), "ignore_eos": False}
    longer = _longer(check, tokens) if overrun is None else {}
    finding = replace(finding, proof=_proof(check, tokens, change | longer, shows), rank=Rank.GENERATION)
    if overrun is None and not finding.confirmed:
        # This shows the cause too, but is no fix.
        return replace(finding, proof=_proof(check, tokens, {"ignore_eos": True} | longer, shows))
    return _with_file(
        finding, {"eos_token_id": sorted(ends)} | ({"ignore_eos": False} if settings["ignore_eos"] else {})
    )


def _is_cut_short(check: TextCheck, tokens: list[int]) -> bool:
    """Beyond the check's own limit, only a run with more room shows that no limit has ended the reply."""
    if len(tokens) <= len(check.tokens):
        return check.request.is_cut_short(tokens)
    return not check.request.has_stopped(tokens) and check.tokens_with(**_longer(check, tokens)) == tokens


def _ask_of_length(check: TextCheck) -> Iterator[Finding]:
    own, whole = check.baseline.own, _whole(check)
    needed = max(len(check.example.tokens), len(whole) + (not check.request.has_stopped(whole)))
    limits = {"max_new_tokens": own["max_new_tokens"], "max_length": own["max_length"] - len(check.fed_ids)}
    short = (key for key in limits if limits[key] < needed and own[key] != check.example.generation.get(key))
    if check.given & {*limits} or (setting := next(short, None)) is None:
        return
    room, as_shipped = max(limits[setting], 0), {key: own[key] for key in limits}
    wanted = check.steps if needed <= check.steps else 2 * needed
    raised = {setting: own[setting] - limits[setting] + wanted}
    before, after, control = (check.tokens_with(**as_shipped | one) for one in ({}, raised, {"ignore_eos": True}))
    change = f"setting {settings_text(raised)}", after
    proof = test(lambda reply: len(reply) <= room, before, change, ("ignoring the stop tokens", control))
    facts = ShortLimit(own[setting], room, needed)
    finding = Finding("generation-config", facts, proof=proof, setting=setting, origin="export", rank=Rank.SETTING)
    yield _with_file(finding, raised)


def _with_file(finding: Finding, settings: dict[str, Any]) -> Finding:
    """Where the export's file has the fault, add the settings that were tested, as it would hold them."""
    if not finding.confirmed or finding.origin != "export":
        return finding
    return replace(
        finding, file=_FILE, fix=(finding.fix or {}) | {"settings": settings, "file": _FILE, "section": None}
    )


def _proof(check: TextCheck, tokens: list[int], change: dict[str, Any], shows: Callable[[list[int]], bool]) -> Proof:
    after = check.tokens_with(**{"max_new_tokens": max(check.steps, len(tokens))} | change)
    control = "allowing one more token", check.tokens_with(**_longer(check, tokens))
    return test(shows, tokens, (f"setting {settings_text(change)}", after), control)


def _longer(check: TextCheck, tokens: list[int]) -> dict[str, Any]:
    return {"max_new_tokens": max(check.steps, len(tokens)) + 1}


def _passes_over(check: TextCheck, reply: list[int], greedy: list[int]) -> bool:
    """The logits are known as far as a reply has the reference's tokens. Past that, the greedy one stands in."""
    shared = first_difference(reply, check.example.tokens)
    known = check.outputs if shared is None else check.outputs[: shared + 1]
    likeliest = [*map(best_token, known), *greedy[len(known) :]]
    return any(ours != best for ours, best in zip(reply, likeliest, strict=False))


def _origin(check: TextCheck, *settings: str) -> Origin:
    return "application" if check.given & {*settings} else "export"
