"""Is the model fed the ids that the reference is fed?"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.check import TextCheck
from ovdebug.diagnosis.proof import Proof
from ovdebug.errors import OvdebugError
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import FOLLOWING, follow_ids, logits_of
from ovdebug.runners.prompts import is_templated, render_prompt
from ovdebug.text import first_difference
from ovdebug.tokens.chat import Chat, prompt_text

_CONVERT = "Convert the tokenizer again from the source (`convert_tokenizer SOURCE --with-detokenizer`)."
_MARKER = "ovdebug-marker"
_TEMPLATE = (
    "Give the export the source's chat template, or render the prompt yourself and set apply_chat_template=False."
)


def ask(check: TextCheck) -> Iterator[Finding]:
    ours, theirs = check.fed_ids, check.example.prompt_ids
    lost = _lost_turn(check)
    if (at := first_difference(ours, theirs)) is None:
        yield from [lost] if lost else _ask_alone(check)
        return
    summary, advice, origin = (lost.summary, lost.advice, lost.origin) if lost else _pattern(check, ours, theirs)
    label, gap = check.baseline.vocabulary.label, check.gap
    shown = [" ".join(map(label, ids[at : at + 5])) or "nothing more" for ids in (ours, theirs)]
    yield Finding(
        "input",
        summary,
        (
            f"The model is fed {len(ours)} ids and the reference {len(theirs)}. They part at position {at}.",
            f"model: {shown[0]}",
            f"reference: {shown[1]}",
            f"Fed the reference's ids, the model gives {gap}.",
            *(lost.evidence if lost else ()),
        ),
        advice,
        proof=_proof(check),
        origin=origin,
        rank=Rank.INPUT,
    )


def _proof(check: TextCheck) -> Proof:
    """Compression keeps the tokens apart whatever the ids, so the first step's logits decide, beside the later ones."""
    expected, later = check.example.logits[:1], check.gap.distances[1:]

    def fed_its_own(attempt: int) -> Gap:
        trace = follow_ids(check.lab, FOLLOWING, check.subject, check.fed_ids, [0], attempt)
        return Gap.of_logits(logits_of(trace, [0]), expected)

    healthy = max(check.allowance, 2 * float(later.mean()) if later.size else 0.0)
    after = Gap.of_logits(check.outputs[:1], expected)
    return Proof.of_gaps(
        "feeding the reference's ids", "feeding its own again", fed_its_own(0), after, fed_its_own(1), healthy
    )


def _lost_turn(check: TextCheck) -> Finding | None:
    """Put a marker in place of each message in turn, and see whether the template passes it on."""
    chat, tokenizer = check.request.prompt, check.baseline.tokenizer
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
    role = chat.messages[lost[0]]["role"]
    what = {"assistant": "earlier answers", "system": "the system message"}.get(role, f"{role} messages")
    evidence = f"Whatever message {lost[0]} ({role}) says, the prompt does not hold it. "
    evidence += f"It does hold {sum(shown.values())} of the other {len(shown) - 1}."
    advice = "Mend the template that the script sets." if chat.template else _TEMPLATE
    origin: Origin = "application" if chat.template else "export"
    summary = f"the chat template loses {what}"
    proof = None
    with suppress(OvdebugError):  # A template may insist on its order of roles.
        signs = not shown[lost[0]], not shows(lost[0], role="user"), not shows(lost[0], content=_MARKER.upper())
        proof = Proof.of_signs("giving the message the user's role", "giving it other words", *signs)
    return Finding("input", summary, (evidence,), advice, proof=proof, origin=origin, rank=Rank.INPUT)


def _ask_alone(check: TextCheck) -> Iterator[Finding]:
    """Look for what is wrong whatever the reference does, since it may share the model's tokenizer."""
    tokenizer, ids = check.baseline.tokenizer, check.fed_ids
    prompt, fed = check.request.prompt, check.baseline.vocabulary.text(ids)
    meant = render_prompt(tokenizer, prompt, check.request.settings["apply_chat_template"]) or prompt_text(prompt)
    if (
        isinstance(prompt, list)
        and check.request.rows > 1
        and tokenizer.get_pad_token_id() in _padded_ends(ids, tokenizer)
    ):
        pad = check.baseline.vocabulary.label(tokenizer.get_pad_token_id())
        evidence = f"Row {check.request.row} of the batch holds {pad} at one end, and no mask hides it."
        advice = "Give generate the TokenizedInputs that the tokenizer returns, with their attention_mask."
        yield Finding(
            "input", "a batch's padding is fed as tokens", (evidence,), advice, origin="application", rank=Rank.INPUT
        )
    elif len(ids) > 1 and ids[0] == ids[1] == tokenizer.get_bos_token_id():
        evidence = f"Both sides are fed {check.baseline.vocabulary.label(ids[0])} twice at the start."
        advice = "Leave it out of the prompt or the template, or encode without special tokens."
        is_given = isinstance(prompt, list) or prompt_text(prompt).startswith(tokenizer.get_bos_token())
        origin: Origin = "application" if is_given else "export"
        yield Finding("input", "the start token (BOS) is doubled", (evidence,), advice, origin=origin, rank=Rank.INPUT)
    elif not isinstance(prompt, list) and fed.strip() != meant.strip() and fed.strip() in meant:
        evidence = f"The {len(ids)} ids fed to both sides spell {len(fed)} of the prompt's {len(meant)} characters."
        yield Finding(
            "input",
            "the prompt is truncated",
            (evidence,),
            f"{_CONVERT} Set no maximum length.",
            origin="export",
            rank=Rank.INPUT,
        )


def _padded_ends(ids: list[int], tokenizer: Any) -> set[int]:
    """Return the ids that would be padding at either end. Where padding is the start token too, one is no padding."""
    ends = {ids[0], ids[-1]} - {tokenizer.get_bos_token_id(), tokenizer.get_eos_token_id()}
    return ends | {pair[0] for pair in (ids[:2], ids[-2:]) if len(pair) == 2 and pair[0] == pair[1]}


def _pattern(check: TextCheck, ours: list[int], theirs: list[int]) -> tuple[str, str, Origin | None]:
    prompt, tokenizer = check.request.prompt, check.baseline.tokenizer
    templated = check.request.settings["apply_chat_template"] and bool(tokenizer.chat_template)
    if templated and isinstance(prompt, str) and is_templated(tokenizer, prompt):
        advice = "The prompt has the template already: set apply_chat_template=False."
        return "the chat template is applied twice", advice, "application"
    return *_tokenizer_pattern(check, ours, theirs, templated), "export"


def _tokenizer_pattern(check: TextCheck, ours: list[int], theirs: list[int], templated: bool) -> tuple[str, str]:
    tokenizer, vocabulary = check.baseline.tokenizer, check.baseline.vocabulary
    our_text, their_text, bos = vocabulary.text(ours), vocabulary.text(theirs), tokenizer.get_bos_token_id()
    prompt = prompt_text(check.request.prompt)
    if ours[1:] == theirs and (ours[0] in (bos, ours[1]) or not tokenizer.decode(ours[:1])):
        kind = "doubled" if ours[0] == ours[1] else "added, and the reference has none"
        return (
            f"the start token (BOS) is {kind}",
            "Let either the tokenizer or the template add it, as the source does.",
        )
    if ours == theirs[1:] and (theirs[0] == bos or not tokenizer.decode(theirs[:1])):
        return "the start token (BOS) is missing", f"Check the template. {_CONVERT}"
    if their_text == our_text:
        return "the same text is split into other tokens", _CONVERT
    if "".join(our_text.split()) == "".join(their_text.split()):
        more = len(our_text) > len(their_text)
        if not templated or our_text.strip() == their_text.strip():
            return f"the tokenizer {'adds' if more else 'drops'} white space", _CONVERT
        return "white space differs around the prompt, by the tokenizer or the template", f"{_CONVERT} {_TEMPLATE}"
    if not templated and prompt.strip() in their_text and our_text.strip() == prompt.strip():
        return "the chat template is not applied", _TEMPLATE
    if their_text.strip() == prompt.strip() and prompt.strip() in our_text and templated:
        return "the chat template is applied, but not for the reference", "Set apply_chat_template=False."
    if ours in (theirs[: len(ours)], theirs[-len(ours) :]) and prompt.strip() not in our_text:
        return "the prompt is truncated", f"{_CONVERT} Set no maximum length."
    edits = [edit for edit in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes() if edit[0] != "equal"]
    # The text from the start up to the last difference holds the turn that differs.
    heads = vocabulary.text(ours[: edits[-1][2] + 2]), vocabulary.text(theirs[: edits[-1][4] + 2])
    if any("system" in head.lower() for head in heads) and not any(prompt.strip() in head for head in heads):
        has = ["system" in text.replace(prompt, "").lower() for text in (our_text, their_text)]
        kind = "another system turn" if all(has) else "an added system turn" if has[0] else "no system turn"
        return f"the model is given {kind}", _TEMPLATE
    if prompt.strip() in our_text and prompt.strip() in their_text:
        return "the text around the prompt differs: another chat template", _TEMPLATE
    return "the prompt's ids differ", f"Check that the tokenizer is the source's. {_CONVERT}"
