"""Noting what GenAI's parsers were made of, since they do not tell."""

import weakref
from typing import Any

import openvino_genai as genai

from ovdebug.experiments.data import UNKNOWN, Native
from ovdebug.runners.pipelines.calls import LiveCall

_ARGUMENTS = ("expect_open_tag", "keep_original_content", "open_tag", "close_tag")


class Parsers:
    def __init__(self) -> None:
        # By identity. A config holds its parsers natively, so it may give back another object for the same one.
        self._made: dict[int, tuple[Any, list[Native]]] = {}

    @staticmethod
    def classes() -> list[type]:
        """Return GenAI's own parsers, and the streamer that takes some."""
        every = vars(genai.py_openvino_genai).items()
        return [kind for name, kind in every if name.endswith(("ToolParser", "ParserStreamer")) or "Reasoning" in name]

    def note(self, made: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(made, genai.TextParserStreamer):
            given = kwargs.get("parsers", args[1] if len(args) > 1 else ())
            self._made[id(made)] = None, [one for parser in given for one in self._described(parser)]
            weakref.finalize(made, self._made.pop, id(made), None)
        elif type(made).__module__.startswith("openvino_genai."):
            self._made[id(made)] = (
                made,
                [Native(type(made).__name__, dict(zip(_ARGUMENTS, args, strict=False)) | kwargs)],
            )

    def of_call(self, pipeline: Any, call: LiveCall) -> list[Native]:
        """Return the parsers that act on a call's reply, in their order."""
        own = pipeline.get_generation_config() if hasattr(pipeline, "get_generation_config") else None
        given = call.kwargs.get("parsers") or getattr(next(iter(call.configs), own), "parsers", ())
        streaming = self._made.get(id(call.streamer), (None, []))[1]
        return [*streaming, *(one for parser in given for one in self._described(parser))]

    def _described(self, parser: Any) -> list[Native]:
        return self._made.get(id(parser), (None, [Native(UNKNOWN, {"what": type(parser).__name__})]))[1]
