"""A pipeline on a device that cannot run taps: it gives the tokens, and a stepper replays them for the layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import openvino_genai as genai

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.models.exports import Export
from ovdebug.runners.devices import PIPELINE_PROPERTIES, check_prompt_fits
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.calls import Call, TokenCollector, outcome
from ovdebug.runners.prompts import encode_prompt
from ovdebug.runners.stepper import Stepper
from ovdebug.tokens.vocabulary import token_ids
from ovdebug.traces.event import Event, Hook, Run

_REFUSAL = "The pipeline has finished and this is a replay, so an edit cannot reach it. Assign in a Stepper."


class ReplaySession:
    """Stands in for `TappedSession` where only built-in ops run."""

    assigned = False

    def __init__(self, export: Export, device: str, taps: Sequence[str], hooks: Sequence[Hook]) -> None:
        self._export, self._taps, self._hooks = export, taps, hooks
        self.run = Run("LLMPipeline", -1, export.name, device)

    def build(self, pipeline_class: Any, kind: str, properties: Mapping[str, Any]) -> Any:
        device = self._device = self.run.device or "CPU"
        if kind != "LLMPipeline":
            raise OvdebugError(
                f"A {kind} can be tapped only on the CPU, not on {device}. Record its inputs there, and run one of "
                f"its models on {device} with `ovdebug run MODEL.xml --input NAME=FILE --tap PATTERN`."
            )
        own = {key: value for key, value in properties.items() if key not in PIPELINE_PROPERTIES}
        self._stepper = Stepper(self._export, device, taps=self._taps, hooks=self._forward, portable=True, **own)
        self._properties = properties
        self.run.backend = building.asked_backend(kind, device, properties) or "GenAI's choice"
        self.run.properties, self.run.weights = self._stepper.properties, self._stepper.run.weights
        self.run.notes += [
            f"The pipeline runs untapped on {device}. Events come from a replay of its tokens, with built-in ops.",
            *self._stepper.notes,
        ]
        try:
            return building.construct(pipeline_class, kind, self._export.folder, device, properties)
        except RuntimeError as error:
            raise OvdebugError(f"GenAI cannot build a {kind} on {device}: {native_reason(error)}.") from error

    def call(self, pipeline: Any, call: Call, method: Callable[..., Any]) -> Any:
        settings = call.settings(pipeline)
        inputs = call.inputs[0] if isinstance(call.inputs, list) and len(call.inputs) == 1 else call.inputs
        if settings["num_beams"] > 1 or isinstance(inputs, list | genai.ChatHistory) or pipeline.in_chat:
            raise OvdebugError(f"A replay on {self._device} takes one prompt, as text or ids, without beams or a chat.")
        is_text = isinstance(inputs, str)
        ids = (
            encode_prompt(self._export.tokenizer, inputs, settings["apply_chat_template"])
            if is_text
            else token_ids(inputs)
        )
        check_prompt_fits(self._device, self._properties, len(ids))
        streamer = call.streamer
        collector = TokenCollector(
            genai.TextStreamer(pipeline.get_tokenizer(), streamer) if callable(streamer) else streamer
        )
        streamed = call.with_streamer(collector)
        result = method(*streamed.args, **streamed.kwargs)
        tokens = collector.tokens if is_text else outcome(result)[0]
        text = outcome(result)[0] if is_text else None
        self._stepper.start(ids)
        sequences = self._stepper.run.sequences
        number = self.run.number + 1
        self.run = replace(
            self.run, number=number, prompt=call.prompt, text=text, generation=settings, sequences=sequences
        )
        for token in tokens:
            self._stepper.step(force=token)
        return result

    def _forward(self, event: Event) -> None:
        event.run, event.refusal = self.run, _REFUSAL
        for hook in self._hooks:
            hook(event)
