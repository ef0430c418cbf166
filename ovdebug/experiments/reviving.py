"""Plain data as GenAI's objects. Only the classes that are listed here are ever made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.experiments.data import Native
from ovdebug.experiments.describing import CONFIGS, KEPT
from ovdebug.models.exports import find_export
from ovdebug.models.tokenizers import suited
from ovdebug.releases import genai
from ovdebug.releases.release import loaded, name_of
from ovdebug.tensors.convert import to_tensor
from ovdebug.tokens.chat import Chat

_GRAMMAR_PARTS = {
    **dict.fromkeys(("Regex", "EBNF", "JSONSchema", "ConstString"), ("value",)),
    **dict.fromkeys(("Concat", "Union"), ("elements",)),
    "AnyText": (),
    "QwenXMLParametersFormat": ("json_schema",),
    "Tag": ("begin", "content", "end"),
    "TriggeredTags": ("triggers", "tags"),
    "TagsWithSeparator": ("tags", "separator"),
}
# Each class with the fields that its constructor takes. The others are set afterwards.
_CLASSES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(CONFIGS, ()),
    **dict.fromkeys(("WhisperGenerationConfig", "ImageGenerationConfig", "VideoGenerationConfig"), ()),
    **dict.fromkeys(("SpeechGenerationConfig", "OmniTalkerSpeechConfig"), ()),
    **dict.fromkeys(("TextEmbeddingPipeline.Config", "TextRerankPipeline.Config"), ()),
    **{f"StructuredOutputConfig.{name}": fields for name, fields in _GRAMMAR_PARTS.items()},
    "CacheEvictionConfig": ("start_size", "recent_size", "max_cache_size", "aggregation_mode"),
    "TokenizedInputs": ("input_ids", "attention_mask"),
}
_ENUMS = (
    *("StopCriteria", "AggregationMode", "SparseAttentionMode", "KVCrushAnchorPointMode", "AdapterConfig.Mode"),
    "TextEmbeddingPipeline.PoolingType",
)
# Has the fields `takes` ("text" or "tokens") and, if it ended the reply, `status` and after how many `writes`.
# One that ran on its own thread has the `reply` that GenAI had reached by then, as a text or as ids.
STREAMER = "streamer"
REVIVABLE = (*_CLASSES, *_ENUMS, "AdapterConfig", "Tokenizer", "draft_model", STREAMER)


@dataclass
class Reviver:
    """Serves one build, in which a path is always the same adapter."""

    kept: Sequence[Any] = ()
    adapters: dict[str, Any] = field(default_factory=dict)

    def __call__(self, value: Any) -> Any:
        match value:
            case list():
                return [self(item) for item in value]
            case dict():
                return {key: self(item) for key, item in value.items()}
            case np.ndarray():
                return to_tensor(value)
            case Chat():
                history = genai.ChatHistory(value.messages)
                if value.tools:
                    history.set_tools(value.tools)
                if value.extra_context:
                    history.set_extra_context(value.extra_context)
                return history
            case Native():
                try:
                    return self._object(value.type, self(value.fields))
                except (RuntimeError, TypeError, AttributeError, KeyError, ValueError) as error:
                    raise OvdebugError(
                        f"GenAI cannot make the {value.type} again: {native_reason(error)}. Check its files and fields."
                    ) from error
        return value

    def _object(self, kind: str, fields: dict[str, Any]) -> Any:
        if kind == KEPT:
            return self.kept[fields["number"]]
        if kind == STREAMER:
            return _streamer(fields["takes"], fields.get("status", "RUNNING"), fields.get("writes", 0))
        if kind == "Tokenizer":
            return genai.Tokenizer(suited(Path(fields["model"])), fields["properties"])
        if kind == "draft_model":
            find_export(folder := Path(fields["model"]))  # It names a damaged file, which GenAI does not.
            return genai.draft_model(suited(folder), fields["device"], **fields["properties"])
        if kind == "AdapterConfig":
            pairs = [(self._adapter(one["path"]), one["alpha"]) for one in fields["adapters"]]
            return genai.AdapterConfig(pairs, fields.get("mode", genai.AdapterConfig.Mode.MODE_AUTO))
        if not hasattr(genai.py_openvino_genai, outer := kind.partition(".")[0]) and kind in (*_ENUMS, *_CLASSES):
            raise OvdebugError(f"GenAI {name_of(loaded())} has no {outer}. Choose a later release, or do without it.")
        if kind in _ENUMS:
            return reduce(getattr, kind.split("."), genai.py_openvino_genai).__members__[fields["name"]]
        arguments = [fields.pop(name) for name in _CLASSES[kind]]
        made = reduce(getattr, kind.split("."), genai.py_openvino_genai)(*arguments)
        for name, item in fields.items():
            if not isinstance(getattr(type(made), name, None), property):
                raise AttributeError(f"in {name_of(loaded())} it has no field {name!r}")
            setattr(made, name, item)
        return made

    def _adapter(self, path: str) -> Any:
        if path not in self.adapters:
            if not Path(path).is_file():
                raise OvdebugError(f"The adapter {path} does not exist. Put it there, or capture the script again.")
            self.adapters[path] = genai.Adapter(Path(path))
        return self.adapters[path]


class _TokenStreamer(genai.StreamerBase):
    def __init__(self, write: Callable[[Any], Any]) -> None:
        super().__init__()
        self._write = write

    def write(self, token: int | list[int]) -> Any:
        return self._write(token)

    def end(self) -> None:
        pass


def _streamer(takes: str, status: str, writes: int) -> Any:
    """Return a streamer that ends the reply where the user's did. One that takes text keeps it as `seen`."""
    seen = list[Any]()

    def write(chunk: Any) -> Any:
        seen.append(chunk)
        return genai.StreamingStatus.__members__[status if len(seen) >= writes else "RUNNING"]

    vars(write)["seen"] = seen
    return write if takes == "text" else _TokenStreamer(write)
