"""What a language model can be asked: a text, a conversation or ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovdebug.errors import OvdebugError


@dataclass(frozen=True)
class Chat:
    """Messages for the chat template. `template` stands in for the tokenizer's own, and `clock` for the time now."""

    messages: list[dict[str, Any]]
    tools: list[Any] = field(default_factory=list)
    extra_context: dict[str, Any] = field(default_factory=dict)
    template: str = ""
    clock: str = ""
    # The ids that another tokenizer than GenAI's has made of it.
    ids: list[int] | None = None

    @classmethod
    def of(cls, given: Any) -> "Chat":
        """Read a `ChatHistory`, a list of messages, or a mapping with `messages` and `tools`."""
        if isinstance(given, Chat):
            return given
        if hasattr(given, "get_messages"):
            return cls(given.get_messages(), given.get_tools() or [], given.get_extra_context() or {})
        parts = given if isinstance(given, Mapping) else {"messages": given}
        messages, tools = parts.get("messages"), parts.get("tools") or []
        if not isinstance(messages, list | tuple) or not messages or not isinstance(tools, list):
            raise OvdebugError('Messages are a list such as [{"role": "user", "content": "Hi"}]. Give one or more.')
        for number, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise OvdebugError(f'Message {number} has no "role". Write {{"role": "user", "content": "Hi"}}.')
        return cls([dict(message) for message in messages], tools)


Prompt = str | Chat | list[int]


def last_text(prompt: Prompt) -> str | None:
    """Return a prompt that is a text, or the user's text with which a conversation ends."""
    if not isinstance(prompt, Chat):
        return prompt if isinstance(prompt, str) else None
    last = prompt.messages[-1] if prompt.messages else {}
    return text if last.get("role") == "user" and isinstance(text := last.get("content"), str) else None


def prompt_text(prompt: Prompt) -> str:
    """Return what a person would call the prompt: of a conversation, its last message."""
    if isinstance(prompt, Chat):
        return str(prompt.messages[-1].get("content") or "") if prompt.messages else ""
    return prompt if isinstance(prompt, str) else f"({len(prompt)} ids)"
