"""Is the model fed the ids that the reference is fed?"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from enum import Enum
from typing import Any

from ovdebug.diagnosis.code import template_file
from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import Proof, test
from ovdebug.errors import OvdebugError
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline, follow_ids, logits_of
from ovdebug.kinds.text.requests import Request
from ovdebug.references.reference import Reference
from ovdebug.runners.prompts import encode_prompt, is_templated, render_prompt
from ovdebug.text import first_difference
from ovdebug.tokens.chat import Chat, last_text, prompt_text

_MARKER = "ovdebug-marker"

IdsPattern = Enum(
    "IdsPattern",
    "TEMPLATE_TWICE NO_TEMPLATE EXTRA_TEMPLATE OTHER_TEMPLATE BOS_DOUBLED BOS_ADDED BOS_MISSING OTHER_SPLIT "
    "SPACE_ADDED SPACE_DROPPED SPACE_AROUND TRUNCATED OTHER_SYSTEM ADDED_SYSTEM NO_SYSTEM NO_ANSWER_START OTHER",
)
_OF_THE_TEMPLATE = (
    *(IdsPattern.NO_TEMPLATE, IdsPattern.OTHER_TEMPLATE, IdsPattern.SPACE_AROUND, IdsPattern.NO_ANSWER_START),
    *(IdsPattern.OTHER_SYSTEM, IdsPattern.ADDED_SYSTEM, IdsPattern.NO_SYSTEM),
)


@dataclass(frozen=True)
class LostTurn:
    """The template drops the message at `place`, and has `kept` so many of the `others`."""

    place: int
    role: str
    kept: int
    others: int


@dataclass(frozen=True)
class OtherIds:
    """`lengths` and the `labels` from position `at` on are the model's, then the reference's."""

    pattern: IdsPattern | LostTurn
    lengths: tuple[int, int]
    at: int
    labels: list[list[str]]
    # With the reference's ids, where the model was run.
    gap: Gap | None
    # GenAI then applies the template, whatever apply_chat_template says.
    in_chat: bool = False
    # The start token that the text has, and that the tokenizer would add again without the template.
    start: str | None = None


@dataclass(frozen=True)
class InGenai:
    """The fault is its template engine's, or else its GGUF reader's. `text` was seen to give the right ids."""

    is_engine: bool
    text: str | None


@dataclass(frozen=True)
class StrayToken:
    """Both sides are fed this padding in a `row` of a batch, or else this start token twice."""

    label: str
    row: int | None = None
    is_own_mask: bool = False


@dataclass(frozen=True)
class TruncatedPrompt:
    """So many `ids` spell `fed` of the characters that were `meant`."""

    ids: int
    fed: int
    meant: int


def ask(check: TextCheck) -> Iterator[Finding]:
    ours, theirs = check.fed_ids, check.example.prompt_ids
    if ours != theirs:
        yield of_other_ids(check.baseline, check.request, check.reference, ours, theirs, _proof(check), check.gap)
    elif lost := _lost_turn(check.baseline, check.request):
        yield lost.adding(template_file.find(check.baseline, check.request, check.reference, None))
    else:
        yield from _ask_alone(check)


def of_other_ids(
    baseline: Baseline,
    request: Request,
    reference: Reference,
    ours: list[int],
    theirs: list[int],
    proof: Proof,
    gap: Gap | None,
) -> Finding:
    lost, at = _lost_turn(baseline, request), first_difference(ours, theirs) or 0
    pattern, origin = (lost.facts, lost.origin) if lost else _pattern(baseline, request, ours, theirs)
    labels = [[*map(baseline.vocabulary.label, ids[at : at + 5])] for ids in (ours, theirs)]
    prompt, tokenizer = request.prompt, baseline.tokenizer
    # A lone text becomes a chat too, to carry a template, ids or a date.
    in_chat = request.in_chat or (isinstance(prompt, Chat) and not (prompt.clock or prompt.template or prompt.ids))
    start = tokenizer.get_bos_token() if theirs[:2] == [tokenizer.get_bos_token_id()] * 2 else None
    facts = OtherIds(pattern, (len(ours), len(theirs)), at, labels, gap, in_chat, start)
    finding = Finding("input", facts, proof=proof, origin=origin, rank=Rank.INPUT)
    if origin == "export" and (culprit := _in_genai(baseline, request, theirs, pattern)):
        return replace(finding.adding(culprit), origin="genai", fix={"inputs": "text" if culprit.text else "ids"})
    if lost or pattern in _OF_THE_TEMPLATE:
        return finding.adding(template_file.find(baseline, request, reference, theirs))
    return finding


def _in_genai(baseline: Baseline, request: Request, theirs: list[int], pattern: object) -> InGenai | None:
    """Say which of GenAI's own parts has made the wrong ids, if the model's files are right."""
    prompt = request.prompt
    if (files := baseline.files) is None or isinstance(prompt, list) or (isinstance(prompt, Chat) and prompt.ids):
        return None
    templated, text = request.settings["apply_chat_template"], baseline.vocabulary.text(theirs)
    is_engine = files.is_misrendered(prompt, templated)
    is_reader = baseline.export.gguf and (files.ids(prompt, templated) == theirs or pattern == IdsPattern.OTHER_SPLIT)
    cures = encode_prompt(baseline.tokenizer, text, False) == theirs
    return InGenai(is_engine, text if cures else None) if is_engine or is_reader else None


def _proof(check: TextCheck) -> Proof:
    """Compression keeps the tokens apart whatever the ids, so the first step's logits decide, beside the later ones."""
    expected, later = check.example.logits[:1], check.gap.distances[1:]

    def fed_its_own(attempt: int) -> Gap:
        trace = follow_ids(check.lab, FOLLOWING, check.subject, check.fed_ids, [0], attempt)
        return Gap.of_logits(logits_of(trace, [0]), expected)

    healthy = max(check.allowance, 2 * float(later.mean()) if later.size else 0.0)
    change = "feeding the reference's ids", Gap.of_logits(check.outputs[:1], expected)
    return test(lambda gap: gap.worst, fed_its_own(0), change, ("feeding its own again", fed_its_own(1)), healthy)


def _lost_turn(baseline: Baseline, request: Request) -> Finding | None:
    """Put a marker in place of each message in turn, and see whether the template passes it on."""
    chat, tokenizer = request.prompt, baseline.tokenizer
    if not isinstance(chat, Chat):
        return None

    def shows(place: int, **changes: Any) -> bool:
        marked = chat.messages[place] | {"content": _MARKER} | changes
        messages = [*chat.messages[:place], marked, *chat.messages[place + 1 :]]
        return marked["content"] in (render_prompt(tokenizer, replace(chat, messages=messages), True) or "")

    # A template may show a message's tool calls instead of its text.
    shown = {
        place: shows(place)
        for place, message in enumerate(chat.messages)
        if isinstance(message.get("content"), str) and message["content"] and not message.get("tool_calls")
    }
    if not (lost := [place for place, kept in shown.items() if not kept]):
        return None
    facts, proof = LostTurn(lost[0], chat.messages[lost[0]]["role"], sum(shown.values()), len(shown) - 1), None
    as_user = "giving the message the user's role", {"role": "user"}
    reworded = "giving it other words", {"content": _MARKER.upper()}
    with suppress(OvdebugError):  # A template may insist on its order of roles.
        proof = test(lambda changes: not shows(lost[0], **changes), dict[str, str](), as_user, reworded)
    return Finding("input", facts, proof=proof, origin="application" if chat.template else "export", rank=Rank.INPUT)


def _ask_alone(check: TextCheck) -> Iterator[Finding]:
    """Look for what is wrong whatever the reference does, since it may share the model's tokenizer."""
    tokenizer, ids = check.baseline.tokenizer, check.fed_ids
    prompt, fed = check.request.prompt, check.baseline.vocabulary.text(ids)
    meant = render_prompt(tokenizer, prompt, check.request.settings["apply_chat_template"]) or prompt_text(prompt)
    if isinstance(prompt, list) and check.request.rows > 1 and is_padded(ids, tokenizer):
        pad = check.baseline.vocabulary.label(tokenizer.get_pad_token_id())
        yield Finding("input", StrayToken(pad, check.request.row), origin="application", rank=Rank.INPUT)
    elif len(ids) > 1 and ids[0] == ids[1] == tokenizer.get_bos_token_id():
        is_given = isinstance(prompt, list) or prompt_text(prompt).startswith(tokenizer.get_bos_token())
        origin: Origin = "application" if is_given else "export"
        yield Finding("input", StrayToken(check.baseline.vocabulary.label(ids[0])), origin=origin, rank=Rank.INPUT)
    elif not isinstance(prompt, list) and fed.strip() != meant.strip() and fed.strip() in meant:
        yield Finding("input", TruncatedPrompt(len(ids), len(fed), len(meant)), origin="export", rank=Rank.INPUT)


def is_padded(ids: list[int], tokenizer: Any) -> bool:
    """Whether either end has padding. Where padding is the start token too, one is no padding."""
    ends = {ids[0], ids[-1]} - {tokenizer.get_bos_token_id(), tokenizer.get_eos_token_id()}
    ends |= {pair[0] for pair in (ids[:2], ids[-2:]) if len(pair) == 2 and pair[0] == pair[1]}
    return tokenizer.get_pad_token_id() in ends


def _pattern(
    baseline: Baseline, request: Request, ours: list[int], theirs: list[int]
) -> tuple[IdsPattern, Origin | None]:
    prompt, tokenizer = request.prompt, baseline.tokenizer
    templated = request.settings["apply_chat_template"] and bool(tokenizer.chat_template)
    if templated and (text := last_text(prompt)) and is_templated(tokenizer, text):
        return IdsPattern.TEMPLATE_TWICE, "application"
    # The script has made the ids itself. They are its fault where the export's files give the right ones.
    is_own = isinstance(prompt, Chat) and prompt.ids is not None
    is_own = is_own and (files := baseline.files) is not None and files.ids(prompt, True) == theirs  # type: ignore[arg-type]
    return _tokenizer_pattern(baseline, request, ours, theirs, templated), "application" if is_own else "export"


def _tokenizer_pattern(
    baseline: Baseline, request: Request, ours: list[int], theirs: list[int], templated: bool
) -> IdsPattern:
    tokenizer, vocabulary = baseline.tokenizer, baseline.vocabulary
    our_text, their_text, bos = vocabulary.text(ours), vocabulary.text(theirs), tokenizer.get_bos_token_id()
    prompt = prompt_text(request.prompt)
    if ours[1:] == theirs and (ours[0] in (bos, ours[1]) or not tokenizer.decode(ours[:1])):
        return IdsPattern.BOS_DOUBLED if ours[0] == ours[1] else IdsPattern.BOS_ADDED
    if ours == theirs[1:] and (theirs[0] == bos or not tokenizer.decode(theirs[:1])):
        return IdsPattern.BOS_MISSING
    if their_text == our_text:
        return IdsPattern.OTHER_SPLIT
    if "".join(our_text.split()) == "".join(their_text.split()):
        if not templated or our_text.strip() == their_text.strip():
            return IdsPattern.SPACE_ADDED if len(our_text) > len(their_text) else IdsPattern.SPACE_DROPPED
        return IdsPattern.SPACE_AROUND
    if not templated and prompt.strip() in their_text and our_text.strip() == prompt.strip():
        return IdsPattern.NO_TEMPLATE
    if their_text.strip() == prompt.strip() and prompt.strip() in our_text and templated:
        return IdsPattern.EXTRA_TEMPLATE
    if ours in (theirs[: len(ours)], theirs[-len(ours) :]) and prompt.strip() not in our_text:
        return IdsPattern.TRUNCATED
    if templated and ours == theirs[: len(ours)]:
        return IdsPattern.NO_ANSWER_START
    edits = [edit for edit in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes() if edit[0] != "equal"]
    # The text from the start up to the last difference holds the turn that differs.
    heads = vocabulary.text(ours[: edits[-1][2] + 2]), vocabulary.text(theirs[: edits[-1][4] + 2])
    if any("system" in head.lower() for head in heads) and not any(prompt.strip() in head for head in heads):
        has = ["system" in text.replace(prompt, "").lower() for text in (our_text, their_text)]
        return IdsPattern.OTHER_SYSTEM if all(has) else IdsPattern.ADDED_SYSTEM if has[0] else IdsPattern.NO_SYSTEM
    if prompt.strip() in our_text and prompt.strip() in their_text:
        return IdsPattern.OTHER_TEMPLATE
    return IdsPattern.OTHER
