"""Ending a replayed reply where the script's ended.

With paged attention a streamer has its own thread, and GenAI generates on until it hears of the stop. What it has by
then is returned and goes into a chat's history. No streamer can hit that place again, but a limit can.
"""

from collections.abc import Callable, Collection
from typing import Any

from ovdebug.releases import genai

# Settings under which only a streamer ends a reply.
ENDLESS = {"max_new_tokens": 1 << 30, "ignore_eos": True, "stop_strings": set[str]()}


class Measuring(genai.StreamerBase):
    """Takes tokens until they spell a text, and then cancels the call, which keeps it out of a chat's history."""

    def __init__(self, decode: Callable[[list[int]], str], text: str, stops: Collection[int], limit: int) -> None:
        super().__init__()
        self._decode, self._text, self._stops, self._limit = decode, text, stops, limit
        self._done = self._spelt = False
        self.tokens: list[int] = []

    def write(self, token: int | list[int]) -> Any:
        for one in token if isinstance(token, list) else [token]:
            self._done = self._done or self._take(one)
        return genai.StreamingStatus.CANCEL if self._done else genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass

    def _take(self, token: int) -> bool:
        """Return whether the reply is complete. One that parts from the text ends where it is as long."""
        text = self._decode([*self.tokens, token])
        if self._spelt and text != self._text:
            return True
        self.tokens.append(token)
        self._spelt = text == self._text
        return len(text.rstrip("\ufffd")) > len(self._text) or token in self._stops or len(self.tokens) >= self._limit
