"""Does a replay give what the script got? If not, whatever it shows is of another run."""

from collections.abc import Iterator
from typing import Any

from ovdebug.cases.folder import Entry
from ovdebug.diagnosis.calls.symptoms import Judge, Symptom
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.stages.subjects import StagedSubject
from ovdebug.diagnosis.subjects import TextSubject
from ovdebug.experiments.data import Native
from ovdebug.kinds.text.requests import Request
from ovdebug.text import first_difference
from ovdebug.tokens.logits import top_ids

# A character can be spread over four tokens, so a difference in the text may come from one of the three before.
_SPLIT = 3
# How many of the likeliest tokens are tried as the one that the script took.
_RIVALS = 20
_ADVICE = "Run the script again. If it answers as it did, diagnose on its machine: what differs is not in the case."


def ask_of_the_end(subject: TextSubject | StagedSubject) -> Iterator[Finding]:
    """Of calls whose replay has run to its end: did the script's process end in one of them?"""
    for number, entry in [(None, subject.built), *zip(subject.numbers or (), subject.captured, strict=True)]:
        if entry and not entry.finished and not entry.error and subject.only in (None, number):
            where = "while the pipeline was built" if number is None else f"in call {number}"
            evidence = (f"The script's process ended {where}, without a Python error.", "The replay ran to its end.")
            advice = "If it was not killed from outside, look at its streamer and at the free memory."
            summary = "the script died, but its replay does not"
            yield Finding("crash", summary, evidence, advice, call=number, rank=Rank.SYMPTOM)


def captured_reply(entry: Entry, request: Request) -> str | list[int] | None:
    """Return the text or the ids of the request's best sequence."""
    result: Any = entry.result
    if isinstance(result, list):
        rows = [one.fields.get("m_generation_ids") or [None] for one in result if isinstance(one, Native)]
        return rows[request.row][0] if request.row < len(rows) else None
    if not isinstance(result, Native):
        return result if isinstance(result, str) else None
    every = result.fields.get("texts") or result.fields.get("tokens") or []
    return (
        every[request.row * (len(every) // request.rows)]
        if len(every) >= request.rows
        else result.fields.get("generated_ids")
    )


def differs(entry: Entry, request: Request) -> bool:
    """A reply that was ended early, or that the script did not read to its end, need only begin alike."""
    theirs, answer = captured_reply(entry, request), request.answer
    if answer is None or not entry.finished or answer.error:
        return False
    ours = answer.text if isinstance(theirs, str) else answer.tokens
    if theirs is None or ours is None:
        return entry.error is not None
    if request.ended_early or entry.method == "add_request":
        ours, theirs = (x.rstrip("\ufffd") if isinstance(x, str) else x for x in (ours, theirs))
        return first_difference(ours, theirs) not in (None, min(len(ours), len(theirs)))
    return ours != theirs


def ask(entry: Entry, request: Request, judge: Judge) -> Finding | None:
    """Of a greedy request that `differs`: return a finding unless a near tie explains it."""
    assert request.answer is not None
    theirs = captured_reply(entry, request)
    tokens = request.answer.tokens or []
    decode = judge.baseline.tokenizer.decode
    if theirs is None:
        evidence = (f"The script got: {entry.error}.", "The replay gives a reply.")
        return Finding(
            "unknown", "the script's call failed, and its replay does not", evidence, _ADVICE, rank=Rank.SYMPTOM
        )
    if isinstance(theirs, str):
        parted = (n for n in range(len(tokens)) if not theirs.startswith(decode(tokens[: n + 1]).rstrip("\ufffd")))
        step = next(parted, len(tokens) - 1)
    else:
        step = min(first_difference(tokens, theirs) or 0, len(tokens) - 1)
    # Only a token that ends inside a character can have hidden the difference until later.
    split = [n for n in range(max(step - _SPLIT, 0), step) if decode(tokens[: n + 1]).endswith("\ufffd")]
    if tokens and any(_is_tie(judge, request, tokens, n, theirs) for n in (step, *split)):
        return None
    text = theirs if isinstance(theirs, str) else decode(theirs)
    evidence = (
        f"The script got {text[:120]!r}.",
        f"The replay gives {request.answer.text[:120]!r}, and step {max(step, 0)} is no tie.",
    )
    return Finding(
        "unknown", "the script got another reply than its replay gives", evidence, _ADVICE, rank=Rank.SYMPTOM
    )


def failed_replay(symptom: Symptom) -> Finding:
    evidence = ("The script got a reply.", f"In the replay, {symptom.evidence}")
    return Finding("unknown", "the replay fails where the script did not", evidence, _ADVICE, rank=Rank.SYMPTOM)


def _is_tie(judge: Judge, request: Request, tokens: list[int], step: int, theirs: str | list[int]) -> bool:
    """Whether a token that the script can have taken at this step is within rounding of the best."""
    limit, decode = judge.follow(request, tokens).limits[step], judge.baseline.tokenizer.decode
    row = judge.baseline.follow(request, tokens[: step + 1])[step, "logits"][0, -1]
    rivals = [one for one in top_ids(row, _RIVALS) if row.max() - row[one] <= limit and one != tokens[step]]
    if not isinstance(theirs, str):
        return any(theirs[step : step + 1] == [one] for one in rivals)
    for text, one in ((decode([*tokens[:step], one]), one) for one in rivals):
        whole = text.rstrip("\ufffd")
        goes_on = whole == text or not theirs[len(whole) : len(whole) + 1].isascii()
        if theirs == text if request.has_stopped([one]) else theirs.startswith(whole) and goes_on:
            return True
    return False
