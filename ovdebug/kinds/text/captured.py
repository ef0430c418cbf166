"""Does a replay give the reply that the script got? If not, whatever it shows is of another run."""

from typing import Any

import numpy as np

from ovdebug.cases.folder import Entry
from ovdebug.experiments.data import Native
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.requests import Request
from ovdebug.runners.prompts import encode_prompt
from ovdebug.text import first_difference
from ovdebug.tokens.logits import top_ids

# A character can be spread over four tokens, so a difference in the text may come from one of the three before.
_SPLIT = 3
# How many of the likeliest tokens are tried as the one that the script took.
_RIVALS = 20


def reply_of(entry: Entry, request: Request) -> str | list[int] | None:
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


def other_replies(entry: Entry, request: Request, tokenizer: Any) -> list[list[int]]:
    """Return the ids of the request's further sequences, of which a replay keeps none."""
    if request.settings["num_return_sequences"] == 1:
        return []
    if isinstance(result := entry.result, list):
        every = result[request.row].fields.get("m_generation_ids", []) if request.row < len(result) else []
    else:
        every = (result.fields.get("texts") or result.fields.get("tokens") or []) if isinstance(result, Native) else []
        count = len(every) // request.rows
        every = every[request.row * count :][:count]
    return [encode_prompt(tokenizer, one, False) if isinstance(one, str) else one for one in every[1:] if one]


def differs(entry: Entry, request: Request) -> bool:
    """A reply that was ended early, or that the script did not read to its end, need only begin alike."""
    theirs, answer = reply_of(entry, request), request.answer
    if answer is None or not entry.finished or answer.error:
        return False
    ours = answer.text if isinstance(theirs, str) else answer.tokens
    if theirs is None or ours is None:
        return entry.error is not None
    if request.ended_early or entry.method == "add_request":
        ours, theirs = (x.rstrip("\ufffd") if isinstance(x, str) else x for x in (ours, theirs))
        return first_difference(ours, theirs) not in (None, min(len(ours), len(theirs)))
    return ours != theirs


def parting(baseline: Baseline, request: Request, theirs: str | list[int], limits: np.ndarray) -> tuple[int, bool]:
    """Return the step at which the script's reply leaves the replay's, and whether that is a tie by these limits."""
    tokens, decode = (request.answer and request.answer.tokens) or [], baseline.tokenizer.decode
    if isinstance(theirs, str):
        parted = (n for n in range(len(tokens)) if not theirs.startswith(decode(tokens[: n + 1]).rstrip("\ufffd")))
        step = next(parted, len(tokens) - 1)
    else:
        step = min(first_difference(tokens, theirs) or 0, len(tokens) - 1)
    # Only a token that ends inside a character can have hidden the difference until later.
    split = [n for n in range(max(step - _SPLIT, 0), step) if decode(tokens[: n + 1]).endswith("\ufffd")]
    is_tie = bool(tokens) and any(_is_tie(baseline, request, tokens, n, theirs, limits[n]) for n in (step, *split))
    return max(step, 0), is_tie


def _is_tie(
    baseline: Baseline, request: Request, tokens: list[int], step: int, theirs: str | list[int], limit: float
) -> bool:
    """Whether a token that the script can have taken at this step is within rounding of the best."""
    row, decode = baseline.follow(request, tokens[: step + 1])[step, "logits"][0, -1], baseline.tokenizer.decode
    rivals = [one for one in top_ids(row, _RIVALS) if row.max() - row[one] <= limit and one != tokens[step]]
    if not isinstance(theirs, str):
        return any(theirs[step : step + 1] == [one] for one in rivals)
    for text, one in ((decode([*tokens[:step], one]), one) for one in rivals):
        whole = text.rstrip("\ufffd")
        goes_on = whole == text or not theirs[len(whole) : len(whole) + 1].isascii()
        if theirs == text if request.has_stopped([one]) else theirs.startswith(whole) and goes_on:
            return True
    return False
