"""What each sequence of a call asks, given the chat that its pipeline is in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ovdebug.releases import genai
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.tensors.convert import to_numpy
from ovdebug.tokens.chat import Chat, Prompt


@dataclass
class Conversation:
    """Keeps the history that GenAI keeps between `start_chat` and `finish_chat`, and does not show."""

    messages: list[dict[str, Any]] | None = None
    # A template that was set on the pipeline's tokenizer. An empty one turns templates off.
    template: str | None = None
    # With SDPA, a chat that is given ids keeps those as its history. Paged attention takes each call alone.
    keeps_ids: bool = False
    ids: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, kind: str, device: str, properties: Mapping[str, Any]) -> "Conversation":
        return cls(keeps_ids=asked_backend(kind, device, properties) == "SDPA")

    def note(self, method: str, text: str = "") -> None:
        """Follow a call that generates nothing. `text` is the system message or the template."""
        if method in ("start_chat", "finish_chat"):
            self.ids = []
        if method == "start_chat":
            self.messages = [{"role": "system", "content": text}] if text else []
        elif method == "finish_chat":
            self.messages = None
        elif method == "set_chat_template":
            self.template = text

    def prompts(self, inputs: Any, chat_template: bool, clock: str = "") -> list[Prompt]:
        """Return a prompt for each sequence. Ids lose their padding. `clock` is the time that the template prints."""
        if isinstance(inputs, list):
            return [prompt for one in inputs for prompt in self.prompts(one, chat_template, clock)]
        if isinstance(inputs, genai.ChatHistory):
            return [replace(Chat.of(inputs), template=self.template or "", clock=clock)]
        if isinstance(inputs, genai.TokenizedInputs):
            rows = zip(to_numpy(inputs.input_ids), to_numpy(inputs.attention_mask), strict=True)
            return [self.ids + ids[mask != 0].tolist() for ids, mask in rows]
        if not isinstance(inputs, str):
            return [self.ids + row for row in to_numpy(inputs).tolist()]
        if self.messages is None and not ((self.template or clock) and chat_template):
            return [inputs]
        messages = [*(self.messages or ()), {"role": "user", "content": inputs}]
        return [Chat(messages, template=self.template or "", clock=clock)]

    def answered(self, prompt: Prompt, text: str, tokens: list[int] | None) -> None:
        """Add a turn that was not cancelled."""
        if self.messages is not None and isinstance(prompt, Chat):
            self.messages = [*prompt.messages, {"role": "assistant", "content": text}]
        elif self.messages is not None and isinstance(prompt, list) and self.keeps_ids:
            self.ids = prompt + (tokens or [])


def brought_to(history: Any, messages: list[dict[str, Any]]) -> Any:
    """Give a ChatHistory these messages. Those that it has already stay, with what GenAI keeps for them."""
    while history.get_messages() != messages[: len(history)]:
        history.pop()
    for message in messages[len(history) :]:
        history.append(message)
    return history
