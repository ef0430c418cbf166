"""GenAI's objects as plain data."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.experiments.data import UNKNOWN, Native
from ovdebug.releases import genai
from ovdebug.tensors.convert import to_numpy
from ovdebug.tokens.chat import Chat

# The configs that are made empty and then filled in. Only what differs from an empty one is kept.
CONFIGS = (
    *("GenerationConfig", "SchedulerConfig", "SparseAttentionConfig", "KVCrushConfig", "AdaptiveRKVConfig"),
    *("StructuredOutputConfig", "StructuralTagsConfig", "StructuralTagItem"),
)
# Stands for an object that stays in this process. Its field `number` is its place in `Describer.kept`.
KEPT = "kept"
_EVICTION_SIZES = ("start_size", "recent_size", "max_cache_size")
_LOG_LEVELS = {"NO": "NONE", "ERR": "ERROR"}
_OPAQUE = (genai.Adapter, genai.Tokenizer, genai.StreamerBase, genai.Parser)


@dataclass
class Describer:
    """An adapter, a tokenizer and a draft model do not tell what they were made of: `note` and `adapters` do.

    With `kept`, what cannot be described is kept there instead.
    """

    kept: list[Any] | None = None
    adapters: list[tuple[Any, str]] = field(default_factory=list)
    # By identity: hashing or comparing a draft model crashes the process.
    _made: dict[int, Native] = field(default_factory=dict)

    def note(self, value: Any, description: Native) -> None:
        self._made[id(value)] = description
        weakref.finalize(value, self._made.pop, id(value), None)

    def __call__(self, value: Any) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float():
                return value
            case str() | os.PathLike():
                return str(value)
            case list() | tuple():
                return [self(item) for item in value]
            case set() if all(isinstance(item, int | str) for item in value):
                return set(value)
            case Mapping():
                return {str(key): self(item) for key, item in value.items()}
            case ov.Tensor() | np.ndarray():
                values = np.array(to_numpy(value))
                return values.tolist() if values.dtype.kind in "US" else values
            case ov.Type():
                return value.to_string()
            case ov.properties.streams.Num():
                return {-1: "AUTO", -2: "NUMA"}.get(value.to_integer(), str(value.to_integer()))
            case genai.ChatHistory():
                return Chat.of(value)
            case genai.AdapterConfig():
                return self._adapters(value)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._made:
            return self._made[id(value)]
        if hasattr(kind, "__members__") and kind.__module__.startswith("openvino."):
            return f"LOG_{_LOG_LEVELS.get(value.name, value.name)}" if kind is ov.properties.log.Level else value.name
        if not kind.__module__.startswith("openvino_genai.") or isinstance(value, _OPAQUE):
            return self._undescribed(value, f"a {kind.__name__}")
        if hasattr(kind, "__members__"):
            return Native(kind.__qualname__, {"name": value.name})
        fields = self.fields(value)
        if kind.__qualname__ in CONFIGS:
            fields = {key: item for key, item in fields.items() if item != defaults(kind.__qualname__)[key]}
        return Native(kind.__qualname__, fields)

    def fields(self, value: Any) -> dict[str, Any]:
        """Return every field of one of GenAI's objects, without its timings and hidden states."""
        kind = type(value)
        names = [name for name in dir(kind) if isinstance(getattr(kind, name), property) and "metrics" not in name]
        fields = {name: self(getattr(value, name)) for name in names if not name.endswith("hidden_states")}
        if isinstance(value, genai.CacheEvictionConfig):
            fields |= {name: getattr(value, f"get_{name}")() for name in _EVICTION_SIZES}
        return fields

    def _adapters(self, config: Any) -> Native:
        listed = []
        for adapter, alpha in config.get_adapters_and_alphas():
            path = next((path for known, path in self.adapters if _is_same(adapter, known)), None)
            if path is None:
                return self._undescribed(config, "an adapter whose file is not known")
            listed.append({"path": path, "alpha": alpha})
        return self._made.get(id(config), Native("AdapterConfig")).changed(adapters=listed)

    def _undescribed(self, value: Any, what: str) -> Native:
        if self.kept is None:
            return Native(UNKNOWN, {"what": what})
        self.kept.append(value)
        return Native(KEPT, {"number": len(self.kept) - 1})


@cache
def defaults(config: str) -> dict[str, Any]:
    """Return the fields of an empty config."""
    return Describer().fields(reduce(getattr, config.split("."), genai.py_openvino_genai)())


def adapter_file(path: str) -> Native:
    """Describe one adapter at GenAI's default strength."""
    return Native("AdapterConfig", {"adapters": [{"path": str(Path(path).absolute()), "alpha": 1.0}]})


def _is_same(adapter: Any, other: Any) -> bool:
    # Adapters cannot be compared, but a config knows its own.
    try:
        genai.AdapterConfig(adapter).get_alpha(other)
    except RuntimeError:
        return False
    return True
