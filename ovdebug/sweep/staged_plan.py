"""The conditions for the pipelines that see, hear, embed, rank and draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ovdebug.diagnosis.quick import Aspect
from ovdebug.experiments.data import Call, Setup
from ovdebug.kinds.judge import BACKEND, Answered
from ovdebug.models.exports import Export, read_json
from ovdebug.models.pipelines import EMBEDDING, IMAGE, RERANK, SPEAKING, SPEECH, VIDEO, VISION_LANGUAGE
from ovdebug.runners.devices import is_npu
from ovdebug.sweep.inputs import ODD_TEXTS, Inputs
from ovdebug.sweep.text_plan import SDPA
from ovdebug.sweep.workloads import Condition, Option, Scenario

_REPLY = 8
_QUERY = "What is the story about?"
# So many of the first conditions are held against the original model, stage by stage. Texts are cheap, so all are.
_AGAINST_THE_ORIGINAL = 3
_TIMES = Option("return_timestamps", settings={"return_timestamps": None})


@dataclass(eq=False)
class StagedPlan:
    export: Export
    setup: Setup
    seed: int
    _conditions: list[Condition] = field(init=False)

    def __post_init__(self) -> None:
        make = {VISION_LANGUAGE: _seeing, SPEECH: _hearing, EMBEDDING: _embedding, RERANK: _ranking, IMAGE: _drawing}
        make |= {VIDEO: _filming, SPEAKING: _speaking}
        found = make[self.setup.kind](Inputs(np.random.default_rng(self.seed)), self.export)
        self._conditions = [
            Condition(name, name, calls, (_TIMES,) * ("return_timestamps" in calls[-1].arguments))
            for name, calls in found.items()
        ]

    def of_the_export(self) -> list[Scenario]:
        first = self._with_options(False)[: None if self.setup.kind in (EMBEDDING, RERANK) else _AGAINST_THE_ORIGINAL]
        return [self._scenario((), [Condition(f"each stage on {x.name}", "export", x.calls) for x in first], None)]

    def of_defaults(self) -> list[Scenario]:
        return [self._scenario((), self._with_options(False))]

    def of_options(self, answered: Sequence[Answered]) -> list[Scenario]:
        setup = self.setup
        has_sdpa = setup.kind == VISION_LANGUAGE and BACKEND not in setup.properties and not is_npu(setup.device)
        return [self._scenario((), self._with_options(True)), *[self._scenario((SDPA,), self._conditions)] * has_sdpa]

    def _with_options(self, wanted: bool) -> list[Condition]:
        return [one for one in self._conditions if bool(one.options) == wanted]

    def _scenario(
        self, options: tuple[Option, ...], conditions: Sequence[Condition], aspects: Aspect | None = Aspect.CALLS
    ) -> Scenario:
        samples = read_json(self.export.folder / "generation_config.json").get("do_sample")
        return Scenario(options, conditions, aspects, {"do_sample": False} if samples else {})


def _seeing(inputs: Inputs, export: Export) -> dict[str, list[Call]]:
    def call(*sizes: tuple[int, int], prompt: str = "Describe this.") -> Call:
        images = [inputs.picture(*size) for size in sizes]
        return Call("generate", {"prompt": prompt, "images": images, "max_new_tokens": _REPLY})

    chat = [call((96, 128)), call(prompt="Go on."), call((64, 64), prompt="And this?")]
    return {
        "a picture": [call((224, 224))],
        "a wide picture of odd size": [call((61, 333))],
        "two pictures of unequal size": [call((301, 97), (56, 56))],
        "a picture of a few pixels": [call((30, 31))],
        "the same call again": [call((100, 150))] * 2,
        "the same text with another picture": [
            call((120, 120), prompt=(text := inputs.text(3))),
            call((120, 121), prompt=text),
        ],
        "a text without a picture": [call(prompt=inputs.sentence())],
        "a chat with pictures": [Call("start_chat"), *chat, Call("finish_chat")],
    }


def _hearing(inputs: Inputs, export: Export) -> dict[str, list[Call]]:
    def call(seconds: float, **settings: Any) -> Call:
        return Call("generate", {"samples": inputs.sound(seconds), "max_new_tokens": _REPLY, **settings})

    found = {
        "a short sound": [call(3)],
        "a sound over 30 seconds": [call(33)],
        "a sound of 30 seconds": [call(30)],
        "a sound of a moment": [call(0.2)],
        "the same call again": [call(2)] * 2,
        "a sound with its times": [call(5, return_timestamps=True)],
    }
    known = read_json(export.folder / "generation_config.json").get("lang_to_id") or {}
    if len(known) > 1:
        commonest = sorted(known, key=known.__getitem__)[:8]
        first, second = map(str, inputs.random.choice(commonest, 2, replace=False))
        found["a change of language"] = [call(3, language=first), call(3, language=second), call(3)]
    return found


def _speaking(inputs: Inputs, export: Export) -> dict[str, list[Call]]:
    def call(*texts: str) -> Call:
        return Call("generate", {"texts": [*texts], "maxlenratio": 2.0})

    return {
        "a sentence": [call(inputs.sentence())],
        "one word": [call("Hello")],
        "the same call again": [call("Good morning.")] * 2,
        "a short text after a long one": [call(inputs.sentence()), call("No.")],
        "two texts in one call": [call("Good morning.", inputs.sentence())],
    }


def _batches(inputs: Inputs, export: Export) -> dict[str, list[str]]:
    """The texts are so short that the model's positions hold two of them."""
    found = {
        "one text": [inputs.sentence()],
        "a batch that needs padding": ["Hi", inputs.text(3), inputs.sentence()],
        "spaces, CJK and emoji": [*ODD_TEXTS.values()],
        "a batch of 17": [inputs.sentence() for _ in range(17)],
        "a short text after a long one": ["a"],
    }
    longest = export.context_length and export.context_length // 3
    return {name: [one[:longest] for one in texts] for name, texts in found.items()}


def _embedding(inputs: Inputs, export: Export) -> dict[str, list[Call]]:
    found = {name: [Call("embed_documents", {"texts": texts})] for name, texts in _batches(inputs, export).items()}
    return found | {"the same query again": [Call("embed_query", {"texts": [_QUERY]})] * 2}


def _ranking(inputs: Inputs, export: Export) -> dict[str, list[Call]]:
    return {name: [Call("rerank", {"query": _QUERY, "texts": x})] for name, x in _batches(inputs, export).items()}


def _drawing(inputs: Inputs, export: Export) -> dict[str, list[Call]]:
    def call(height: int, width: int, **settings: Any) -> Call:
        sizes = {"height": height, "width": width, "num_inference_steps": 2, "rng_seed": 1}
        return Call("generate", {"prompt": inputs.sentence(), **sizes, **settings})

    return {
        "a square picture": [call(128, 128)],
        "a wide picture": [call(64, 192)],
        "the same call again": [call(64, 64)] * 2,
        "two pictures in one call": [call(64, 64, num_images_per_prompt=2)],
    }


def _filming(inputs: Inputs, export: Export) -> dict[str, list[Call]]:
    def call(frames: int, height: int, width: int) -> Call:
        sizes = {"num_frames": frames, "height": height, "width": width, "num_inference_steps": 2}
        return Call("generate", {"prompt": inputs.sentence(), **sizes})

    return {
        "a short video": [call(9, 64, 64)],
        "a wide video": [call(17, 32, 128)],
        "the same call again": [call(9, 32, 32)] * 2,
    }
