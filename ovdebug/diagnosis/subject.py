"""The model under test, as the user runs it and with one thing changed. Only one build is held at a time."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import openvino_genai as genai

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.models.exports import Export
from ovdebug.models.hub import Progress
from ovdebug.runners.devices import PIPELINE_PROPERTIES, runs_python_ops
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.calls import Call, TokenCollector, outcome
from ovdebug.runners.pipelines.opening import open_pipeline
from ovdebug.runners.prompts import encode_prompt
from ovdebug.runners.stepper import Stepper
from ovdebug.tensors.convert import to_tensor
from ovdebug.traces.event import Event

Built = TypeVar("Built")


@dataclass(frozen=True, slots=True)
class Answer:
    """What the untapped pipeline gave. `error` is GenAI's reason when it gave nothing."""

    tokens: list[int]
    text: str
    settings: dict[str, Any]
    error: str | None = None


@dataclass(eq=False)
class Subject:
    """`generation` holds the arguments that the user gives to `generate`."""

    export: Export
    device: str
    properties: Mapping[str, Any]
    generation: Mapping[str, Any]
    portable: bool
    emulate: str | None
    progress: Progress
    # What the pipeline turned out to use.
    backend: str | None = None
    effective: dict[str, str] = field(default_factory=dict)
    _held: tuple[object, Any] | None = None
    _stack: ExitStack = field(default_factory=ExitStack)
    _forcing: Sequence[int] | None = None
    _logits: list[np.ndarray] = field(default_factory=list)

    @property
    def tappable(self) -> bool:
        """Whether logits can be read inside the real pipeline. Otherwise they come from a stepper."""
        return runs_python_ops(self.device) and not self.portable

    def hold(self, key: object, doing: str, build: Callable[[], Built]) -> Built:
        """Return the build of this key, freeing any other first."""
        if self._held is None or self._held[0] != key:
            self.release()
            self.progress(doing)
            self._held = key, build()
        return self._held[1]

    def release(self) -> None:
        self._stack.close()
        self._held = None
        gc.collect()

    def answer(self, prompt: str, steps: int, chat_template: bool, without: str = "", **overrides: Any) -> Answer:
        """Generate freely with GenAI's pipeline exactly as the user builds it, or `without` one property."""
        properties = {key: value for key, value in self.properties.items() if key != without}
        if self.emulate:
            pipeline = self._tapped({}, self.emulate)
        else:
            pipeline = self.hold(("plain", without), "Running your pipeline", lambda: self._plain(properties))
        options = {"apply_chat_template": chat_template, **self.generation, **overrides, "max_new_tokens": steps}
        settings = Call("generate", (), options).settings(pipeline)
        collector = TokenCollector()
        try:
            if settings["num_beams"] == 1:
                text = outcome(pipeline.generate(prompt, streamer=collector, **options))[0]
                return Answer(collector.tokens, text, settings)
            # Beam search takes no streamer, and gives ids only for ids.
            ids = encode_prompt(self.export.tokenizer, prompt, settings["apply_chat_template"])
            tokens = outcome(pipeline.generate(to_tensor([ids]), **options))[0]
            return Answer(tokens, self.export.tokenizer.decode(tokens), settings)
        except (RuntimeError, ValueError) as error:
            return Answer([], "", settings, native_reason(error))

    def fed_ids(self, prompt: str, chat_template: bool) -> list[int]:
        """Return the ids that the pipeline feeds for a prompt: read inside it where it can be tapped."""
        if not self.tappable:
            return encode_prompt(self.export.tokenizer, prompt, chat_template)
        pipeline = self._tapped({}, self.emulate)
        pipeline.generate(prompt, genai.GenerationConfig(max_new_tokens=1, apply_chat_template=chat_template))
        return pipeline.last_run.sequences[0].prompt_ids

    def forced(self, ids: Sequence[int], tokens: Sequence[int], **changes: Any) -> np.ndarray:
        """Return the logits of each step, [steps, vocabulary], when these tokens are taken.

        `changes` replace properties, or `emulate`.
        """
        emulate = changes.pop("emulate", self.emulate)
        if not self.tappable:
            stepper = self._stepper(changes, emulate).start(list(ids))
            return np.stack([stepper.step(force=token).logits for token in tokens])
        pipeline = self._tapped(changes, emulate)
        self._forcing, self._logits = tokens, []
        try:
            config = genai.GenerationConfig(max_new_tokens=len(tokens), ignore_eos=True)
            pipeline.generate(to_tensor([list(ids)], "i64"), config)
        finally:
            self._forcing = None
        return np.stack(self._logits)

    def _force(self, event: Event) -> None:
        if self._forcing is not None and event.name == "logits":
            self._logits.append(event.array[0, -1])
            choice = np.zeros(event.array.shape, np.float32)
            choice[..., self._forcing[event.step]] = 1
            event.assign(choice)

    def _plain(self, properties: Mapping[str, Any]) -> Any:
        options = {"tokenizer": self.export.tokenizer, **properties}
        try:
            return building.construct(genai.LLMPipeline, "LLMPipeline", self.export.folder, self.device, options)
        except RuntimeError as error:
            raise OvdebugError(
                f"GenAI cannot load {self.export.name} on {self.device}: {native_reason(error)}. "
                "Check the device and the properties."
            ) from error

    def _tapped(self, changes: dict[str, Any], emulate: str | None) -> Any:
        # GenAI's default scheduler, so that neither a cached prefix nor a small cache gets into the measurement.
        properties = {key: value for key, value in self.properties.items() if key != "scheduler_config"}
        properties.setdefault("tokenizer", self.export.tokenizer)
        opened = open_pipeline(
            genai.LLMPipeline, self.export, hooks=self._force, emulate=emulate, **properties | changes
        )
        key, doing = self._label(changes, emulate)
        pipeline = self.hold(key, doing, lambda: self._stack.enter_context(opened))
        if not changes and emulate == self.emulate:
            self.backend, self.effective = pipeline.last_run.backend, dict(pipeline.last_run.properties)
            self.effective.pop("enable_prefix_caching", None)
        return pipeline

    def _stepper(self, changes: dict[str, Any], emulate: str | None) -> Stepper:
        properties = {key: value for key, value in self.properties.items() if key not in PIPELINE_PROPERTIES}
        key, doing = self._label(changes, emulate)
        stepper = self.hold(
            key, doing, lambda: Stepper(self.export, self.device, emulate=emulate, **properties | changes)
        )
        if not changes and emulate == self.emulate:
            self.backend = building.asked_backend("LLMPipeline", self.device, self.properties)
            self.effective = dict(stepper.properties)
        return stepper

    def _label(self, changes: dict[str, Any], emulate: str | None) -> tuple[object, str]:
        tried = [f"{key}={value}" for key, value in changes.items()]
        tried += [f"{emulate or 'no'} emulation"] if emulate != self.emulate else []
        return tuple(
            tried
        ), f"Trying {', '.join(tried)}" if tried else "Reading logits with the reference's tokens forced"
