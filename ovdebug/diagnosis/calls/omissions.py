"""Is a wrong reply in a chat the right one to a part of the conversation?"""

from dataclasses import dataclass, replace

from ovdebug.diagnosis.findings import Finding
from ovdebug.errors import OvdebugError
from ovdebug.kinds.symptoms import Sign
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.requests import Request
from ovdebug.tokens.chat import Chat


@dataclass(frozen=True)
class LostPart:
    """Either the system message is lost, or every earlier turn."""

    is_system: bool


def refine(judge: TextJudge, request: Request, finding: Finding) -> Finding:
    """Name the part without which the baseline takes every token of the reply, where only one is such."""
    if not isinstance(chat := request.prompt, Chat) or request.has_beams or request.is_sampled:
        return finding
    system = [one for one in chat.messages if one["role"] == "system"]
    turns = [one for one in chat.messages if one["role"] != "system"]
    parts = {LostPart(True): turns, LostPart(False): [*system, *turns[-1:]]}
    lost = [
        part
        for part, kept in parts.items()
        if 0 < len(kept) < len(chat.messages) and _is_reply_to(judge, request, replace(chat, messages=kept))
    ]
    return finding.adding(*lost) if len(lost) == 1 else finding


def _is_reply_to(judge: TextJudge, request: Request, chat: Chat) -> bool:
    try:
        symptom = judge.symptom(replace(request, prompt=chat))
    except OvdebugError:
        return False  # The template refuses such a conversation.
    return symptom is None or symptom.sign == Sign.TIE
