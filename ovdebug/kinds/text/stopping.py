"""Why has a reply ended at neither a stop token nor a limit?"""

from ovdebug.kinds.symptoms import CutShort, Sign, Symptom
from ovdebug.kinds.text import promises
from ovdebug.kinds.text.choices import ChoiceCheck
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.runners.devices import is_npu


def symptom(check: ChoiceCheck, request: Request, answer: Answer) -> Symptom | None:
    tokens, baseline = answer.tokens or [], check.baseline
    if not request.is_cut_short(tokens) or request.ended_early:
        return None
    is_followed = not (request.has_beams or request.grammar or request.settings["echo"])
    if request.settings["stop_strings"]:
        return _at_a_stop_string(check, request, answer) if is_followed else None
    longer = max(len(tokens) + 1, request.settings["min_new_tokens"])
    whole = baseline.answer(request, max_new_tokens=longer).tokens or []
    is_short = len(whole) > len(tokens) and whole[: len(tokens)] == tokens
    # An NPU's static cache ends a reply too, which is a finding of its own.
    if not is_short and tokens and is_followed and not is_npu(baseline.pipeline.device):
        is_short = not check.could_stop(request, tokens)
    return Symptom(Sign.SHORT, CutShort(len(tokens)), len(tokens)) if is_short else None


def _at_a_stop_string(check: ChoiceCheck, request: Request, answer: Answer) -> Symptom | None:
    """What GenAI has taken back is not known. The baseline's reply without stop strings stands in for it."""
    tokens = answer.tokens or []
    free = check.baseline.answer(request, stop_strings=set(), max_new_tokens=promises.room_past_a_stop(request, tokens))
    if (free.tokens or [])[: len(tokens)] != tokens:
        return None
    broken = promises.at_stop_string(request, answer.text, free.text)
    if promises.is_cut_in_a_stop_string(request, answer.text, free.text):
        return Symptom(Sign.WRONG, broken) if broken else None
    # Further on, a draw or a tie may have led the two apart.
    seen = broken if promises.has_stop_string(request, free.text) else CutShort(len(tokens))
    if seen is None or request.is_sampled or len(free.tokens or ()) == len(tokens):
        return None
    return Symptom(Sign.WRONG if check.is_exact else Sign.TIE, seen, len(tokens))
