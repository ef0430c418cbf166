"""Setups and calls as the Python that makes them with GenAI alone."""

import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.experiments.data import Call, Native, Setup
from ovdebug.experiments.reviving import STREAMER
from ovdebug.models.pipelines import EMBEDDING, IMAGE, RERANK, SPEAKING, SPEECH, VIDEO, VISION_LANGUAGE
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.pipelines.building import with_whole_limits
from ovdebug.tokens.chat import Chat

_CONFIGURED = """

def configured(config, **fields):
    for name, value in fields.items():
        setattr(config, name, value)
    return config

"""
# How each pipeline's result is read.
_READ = {
    **dict.fromkeys((VISION_LANGUAGE, SPEECH), "{}.texts[0]"),
    EMBEDDING: "np.atleast_2d({})",
    RERANK: "np.array(sorted({}))[:, 1]",
    IMAGE: "np.array({}.data, float).ravel()",
    SPEAKING: "[one.data.copy() for one in {}.speeches]",
    VIDEO: "np.array({}.video.data, float).ravel()",
}
# The arguments that are given by position.
_POSITIONAL = ("inputs", "prompt", "samples", "query", "texts")
WIDTH = 116


@dataclass(eq=False)
class PythonSource:
    """Python's text for plain data. Every text goes through `ascii`, so none can become code."""

    folder: Path
    # What the expressions need to be defined before.
    definitions: dict[str, str] = field(default_factory=dict)
    _files: list[np.ndarray] = field(default_factory=list)

    def build(self, name: str, setup: Setup) -> str:
        properties, exact = as_genai_takes(setup.properties), setup.properties.items() >= FULL_PRECISION.items()
        if exact:
            self.definitions["F32"] = f"F32 = {FULL_PRECISION!a}\n"
            properties = {key: value for key, value in properties.items() if key not in FULL_PRECISION}
        given = ["MODEL", ascii(setup.device), *self.keywords(properties), *["**F32"] * exact]
        return _invoked(f"{name} = genai.{setup.kind}", given)

    def call(self, name: str, call: Call) -> str:
        given, first = dict(call.arguments), []
        if "images" in given:
            given["images"] = [one[None] for one in given["images"]]
        for key in (key for key in _POSITIONAL if key in given):
            value = given.pop(key)
            value = value[0] if call.method == "embed_query" else value
            first.append(f"{self.file(value)}.tolist()" if key == "samples" else self.value(value))
        return _invoked(f"{name}.{call.method}", [*first, *self.keywords(given)])

    def result(self, name: str, kind: str, call: Call, row: int) -> str:
        inputs = call.arguments.get("inputs")
        read = (
            "str({})"
            if isinstance(inputs, str)
            else f"{{}}.{'tokens' if isinstance(inputs, np.ndarray) else 'texts'}[{row}]"
        )
        return _READ.get(kind, read).format(self.call(name, call))

    def file(self, values: np.ndarray) -> str:
        if (number := next((n for n, x in enumerate(self._files) if np.array_equal(x, values)), None)) is None:
            number = len(self._files)
            self._files.append(values)
            np.save(self.folder / f"values-{number}.npy", values)
        return f'np.load(HERE / "values-{number}.npy")'

    def value(self, value: Any) -> str:
        match value:
            case np.ndarray() if value.dtype.kind == "i":
                return f"ov.Tensor(np.array([{self.value(value[0].tolist())}], np.int64))"
            case np.ndarray():
                return f"ov.Tensor({self.file(value)})"
            case list() if len(value) > 8 and all(isinstance(one, int) for one in value):
                name = f"IDS_{sum(key.startswith('[') for key in self.definitions)}"
                rows = textwrap.fill(str(value)[1:-1], WIDTH, initial_indent="    ", subsequent_indent="    ")
                return self.definitions.setdefault(str(value), f"{name} = [\n{rows}\n]\n").partition(" ")[0]
            case list():
                return f"[{', '.join(map(self.value, value))}]"
            case Chat():
                return f"genai.ChatHistory({value.messages!a})"
            case Native():
                return self._object(value)
        return "sys.maxsize" if value == sys.maxsize else ascii(value)

    def _object(self, value: Native) -> str:
        fields = value.fields
        if value.type == STREAMER and "status" in fields:
            return f"lambda text: genai.StreamingStatus.{fields['status']}"
        if value.type == STREAMER:
            self.definitions[STREAMER] = "chunks = []\n"
            return "chunks.append"
        if value.type == "draft_model":
            given = [self._path(fields["model"]), ascii(fields["device"]), *self.keywords(fields["properties"])]
            return f"genai.draft_model({', '.join(given)})"
        if value.type == "AdapterConfig":
            pairs = (f"({self._adapter(one['path'])}, {one['alpha']})" for one in fields["adapters"])
            return f"genai.AdapterConfig([{', '.join(pairs)}])" if fields["adapters"] else "genai.AdapterConfig()"
        if [*fields] == ["name"]:
            return f"genai.{value.type}.{fields['name']}"
        self.definitions["configured"] = _CONFIGURED
        return f"configured({', '.join([f'genai.{value.type}()', *self.keywords(fields)])})"

    def _adapter(self, path: str) -> str:
        name = f"ADAPTER_{sum(one.startswith('ADAPTER') for one in self.definitions.values())}"
        return self.definitions.setdefault(path, f"{name} = genai.Adapter({self._path(path)})\n").partition(" ")[0]

    def _path(self, path: str) -> str:
        """What lies beside the findings is found wherever those are moved."""
        is_beside = Path(path).is_relative_to(self.folder.parent)
        return f"HERE.parent / {Path(path).relative_to(self.folder.parent).as_posix()!a}" if is_beside else ascii(path)

    def keywords(self, values: dict[str, Any]) -> list[str]:
        return [keyword(key, self.value(x)) for key, x in values.items()]


def as_genai_takes(properties: dict[str, Any]) -> dict[str, Any]:
    """A setup may have text where a pipeline's constructor takes a number or an enum."""
    given = with_whole_limits(properties)
    if isinstance(pooling := given.get("pooling_type"), str):
        return given | {"pooling_type": Native("TextEmbeddingPipeline.PoolingType", {"name": pooling})}
    return given


def is_name(key: str) -> bool:
    return key.isascii() and key.isidentifier()


def keyword(key: str, value: str) -> str:
    return f"{key}={value}" if is_name(key) else f"**{{{key!a}: {value}}}"


def _invoked(start: str, arguments: list[str]) -> str:
    line = f"{start}({', '.join(arguments)})"
    return line if len(line) <= WIDTH - 6 else f"{start}(\n" + "".join(f"    {one},\n" for one in arguments) + ")"
