"""Is the model fed the ids that the reference is fed?"""

from collections.abc import Iterator
from difflib import SequenceMatcher

from ovdebug.diagnosis.baseline import is_templated
from ovdebug.diagnosis.case import Case, first_difference
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.gap import Gap
from ovdebug.runners.prompts import render_prompt

_CONVERT = "Convert the tokenizer again from the source (`convert_tokenizer SOURCE --with-detokenizer`)."
_TEMPLATE = (
    "Give the export the source's chat template, or render the prompt yourself and set apply_chat_template=False."
)


def ask(case: Case) -> Iterator[Finding]:
    ours, theirs = case.fed_ids, case.baseline.prompt_ids
    if (at := first_difference(ours, theirs)) is None:
        yield from _ask_alone(case)
        return
    summary, advice = _pattern(case, ours, theirs)
    label, gap = case.vocabulary.label, case.gap
    # Compression keeps the tokens apart whatever the ids, so the first step's logits decide there.
    own, given = (
        Gap.between(rows[:1], case.baseline.logits[:1]) for rows in (case.subject.forced(ours, [0]), case.logits)
    )
    shown = [" ".join(map(label, ids[at : at + 5])) or "nothing more" for ids in (ours, theirs)]
    yield Finding(
        "input",
        summary,
        (
            f"The model is fed {len(ours)} ids and the reference {len(theirs)}. They part at position {at}.",
            f"model: {shown[0]}",
            f"reference: {shown[1]}",
            f"Fed the reference's ids, the model gives {gap}.",
        ),
        advice,
        confirmed=gap.top1 == 1 or given.distance < own.distance / 2,
        rank=Rank.INPUT,
    )


def _ask_alone(case: Case) -> Iterator[Finding]:
    """Look for what is wrong whatever the reference does, since it may share the model's tokenizer."""
    tokenizer, ids = case.subject.export.tokenizer, case.fed_ids
    meant = render_prompt(tokenizer, case.prompt, case.answer.settings["apply_chat_template"]) or case.prompt
    fed = case.vocabulary.text(ids)
    if len(ids) > 1 and ids[0] == ids[1] == tokenizer.get_bos_token_id():
        evidence = f"Both sides are fed {case.vocabulary.label(ids[0])} twice at the start."
        advice = "Leave it out of the prompt or the template, or encode without special tokens."
        yield Finding("input", "the start token (BOS) is doubled", (evidence,), advice, rank=Rank.INPUT)
    elif fed.strip() != meant.strip() and fed.strip() in meant:
        evidence = f"The {len(ids)} ids fed to both sides spell {len(fed)} of the prompt's {len(meant)} characters."
        yield Finding(
            "input", "the prompt is truncated", (evidence,), f"{_CONVERT} Set no maximum length.", rank=Rank.INPUT
        )


def _pattern(case: Case, ours: list[int], theirs: list[int]) -> tuple[str, str]:
    tokenizer, vocabulary = case.subject.export.tokenizer, case.vocabulary
    our_text, their_text, bos = vocabulary.text(ours), vocabulary.text(theirs), tokenizer.get_bos_token_id()
    templated = case.answer.settings["apply_chat_template"] and bool(tokenizer.chat_template)
    if templated and is_templated(case.prompt, case.subject.export):
        return (
            "the chat template is applied twice",
            "The prompt has the template already: set apply_chat_template=False.",
        )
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
    if not templated and case.prompt.strip() in their_text and our_text.strip() == case.prompt.strip():
        return "the chat template is not applied", _TEMPLATE
    if their_text.strip() == case.prompt.strip() and case.prompt.strip() in our_text and templated:
        return "the chat template is applied, but not for the reference", "Set apply_chat_template=False."
    if ours in (theirs[: len(ours)], theirs[-len(ours) :]) and case.prompt.strip() not in our_text:
        return "the prompt is truncated", f"{_CONVERT} Set no maximum length."
    edits = [edit for edit in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes() if edit[0] != "equal"]
    # The text from the start up to the last difference holds the turn that differs.
    heads = vocabulary.text(ours[: edits[-1][2] + 2]), vocabulary.text(theirs[: edits[-1][4] + 2])
    if any("system" in head.lower() for head in heads) and not any(case.prompt.strip() in head for head in heads):
        has = ["system" in text.replace(case.prompt, "").lower() for text in (our_text, their_text)]
        kind = "another system turn" if all(has) else "an added system turn" if has[0] else "no system turn"
        return f"the model is given {kind}", _TEMPLATE
    if case.prompt.strip() in our_text and case.prompt.strip() in their_text:
        return "the text around the prompt differs: another chat template", _TEMPLATE
    return "the prompt's ids differ", f"Check that the tokenizer is the source's. {_CONVERT}"
