"""Is a wrong reply in a chat the right one to a part of the conversation?"""

from dataclasses import replace

from ovdebug.diagnosis.calls.symptoms import Judge, Sign
from ovdebug.diagnosis.findings import Finding
from ovdebug.errors import OvdebugError
from ovdebug.kinds.text.requests import Request
from ovdebug.tokens.chat import Chat


def refine(judge: Judge, request: Request, finding: Finding) -> Finding:
    """Name the part without which the baseline takes every token of the reply, where only one is such."""
    if not isinstance(chat := request.prompt, Chat) or request.settings["num_beams"] > 1:
        return finding
    system = [one for one in chat.messages if one["role"] == "system"]
    turns = [one for one in chat.messages if one["role"] != "system"]
    parts = {"the system message": turns, "every earlier turn": [*system, *turns[-1:]]}
    lost = [
        part
        for part, kept in parts.items()
        if 0 < len(kept) < len(chat.messages) and _is_reply_to(judge, request, replace(chat, messages=kept))
    ]
    if len(lost) != 1:
        return finding
    seen, *others = finding.evidence
    evidence = (seen, f"It is the baseline's reply to the conversation without {lost[0]}.", *others)
    return replace(finding, summary=f"{finding.summary}: {lost[0]} is lost", evidence=evidence)


def _is_reply_to(judge: Judge, request: Request, chat: Chat) -> bool:
    try:
        symptom = judge.symptom(replace(request, prompt=chat))
    except OvdebugError:
        return False  # The template refuses such a conversation.
    return symptom is None or symptom.sign == Sign.TIE
