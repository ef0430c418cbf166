"""Noting what a script's streamer is given, and where it ends a reply. Its code is not held in a case."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from ovdebug.experiments.data import Native
from ovdebug.experiments.reviving import STREAMER
from ovdebug.releases import genai

_STATUSES = {int(status): name for name, status in genai.StreamingStatus.__members__.items()}
# The text that each of GenAI's TextStreamers has handed to its callback.
_TEXTS: "weakref.WeakKeyDictionary[Any, list[str]]" = weakref.WeakKeyDictionary()


def make_text_streamer(name: str, original: Callable[..., None], streamer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Listen in on its callback, unless it is told to decode otherwise than `generate` does."""
    given = dict(zip(("tokenizer", "callback", "detokenization_params"), args, strict=False)) | kwargs
    if type(streamer) is not genai.TextStreamer or given.keys() != {"tokenizer", "callback"}:
        return original(streamer, *args, **kwargs)
    texts = _TEXTS[streamer] = []

    def callback(text: str) -> Any:
        texts.append(text)
        return given["callback"](text)

    return original(streamer, given["tokenizer"], callback)


class Counting(genai.StreamerBase):
    """`stand_in` goes to GenAI in the streamer's place, and hands everything on."""

    def __init__(self, streamer: Any) -> None:
        super().__init__()
        self._streamer, self._takes_tokens = streamer, isinstance(streamer, genai.StreamerBase)
        self._writes, self._status = 0, "RUNNING"
        self._seen: Any = [] if self._takes_tokens else ""
        self._texts = _TEXTS.get(streamer) if type(streamer) is genai.TextStreamer else None
        if self._texts:
            self._texts.clear()
        self._caller = self._writer = threading.get_ident()

    @property
    def stand_in(self) -> Any:
        return self if self._takes_tokens else self.write

    @property
    def seen(self) -> str | list[int]:
        """What the script's own code was given."""
        return self._seen if self._texts is None else "".join(self._texts)

    def write(self, chunk: Any) -> Any:
        status = self._streamer.write(chunk) if self._takes_tokens else self._streamer(chunk)
        if self._status == "RUNNING":
            self._seen += [chunk] if isinstance(chunk, int) else chunk
            self._writes, self._writer = self._writes + 1, threading.get_ident()
            self._status = _STATUSES.get(int(status), "STOP") if hasattr(status, "__int__") else "RUNNING"
        return status

    def end(self) -> None:
        self._streamer.end()

    def described(self, result: Any = None) -> Native:
        """With paged attention it is `threaded`, and GenAI has `generated` more than the streamer saw."""
        ending: dict[str, Any] = {}
        if self._status != "RUNNING":
            ending = {"status": self._status, "writes": self._writes, "threaded": self._writer != self._caller}
            if isinstance(result, genai.VLMDecodedResults):
                ending |= _extent(result, ending["threaded"])
        return Native(STREAMER, {"takes": "tokens" if self._takes_tokens else "text", **ending})


def _extent(result: Any, threaded: bool) -> dict[str, Any]:
    """A streamer that GenAI hears of too late ends nothing. One that it hears of leaves the last token unread."""
    reasons = {reason.name for reason in getattr(result, "finish_reasons", ())}
    generated = result.perf_metrics.get_num_generated_tokens() - (threaded and "LENGTH" not in reasons)
    return {"generated": generated} | ({"status": "STOP"} if threaded and reasons - {"NONE"} else {})


def counting(streamer: Any) -> Counting | None:
    """GenAI looks inside a parsing streamer, so nothing may stand in for that one."""
    return None if streamer is None or isinstance(streamer, genai.TextParserStreamer) else Counting(streamer)
