"""A pipeline that cannot be tapped: it gives the tokens, and a stepper replays them for the layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.models.exports import Export
from ovdebug.releases.release import loaded, name_of
from ovdebug.runners.devices import PIPELINE_PROPERTIES, check_prompt_fits, has_taps
from ovdebug.runners.following import follow
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.calls import LiveCall
from ovdebug.runners.pipelines.conversation import Conversation
from ovdebug.runners.pipelines.replies import generate, with_ids
from ovdebug.runners.prompts import encode_prompt
from ovdebug.runners.stepper import open_follower
from ovdebug.traces.event import Event, Hook, Run, Tokens

_REFUSAL = "The pipeline has finished and this is a replay, so an edit cannot reach it. Assign in a Stepper."


class ReplaySession:
    """Stands in for `TappedSession` where only built-in ops run, or where a pass holds tokens that are taken back."""

    assigned = False

    def __init__(self, export: Export, device: str, taps: Sequence[str], hooks: Sequence[Hook]) -> None:
        self._export, self._device, self._taps, self._hooks = export, device, taps, hooks
        self._sequence = 0
        self.conversation = Conversation()
        self.run = Run("LLMPipeline", -1, export.name, device, taps=list(taps))

    def build(self, construct: building.Constructor, kind: str, properties: Mapping[str, Any]) -> Any:
        device = self._device
        if "adapters" in properties:
            raise OvdebugError(
                "A replay has no adapters, so its events would be another model's. "
                "Tap this pipeline on the CPU, from OpenVINO 2026.2 on, without a draft model or prompt lookup."
            )
        own = {key: value for key, value in properties.items() if key not in (*PIPELINE_PROPERTIES, "CACHE_DIR")}
        own["ATTENTION_BACKEND"] = building.asked_backend(kind, device, properties) or "PA"
        self._stepper = open_follower(self._export, device, taps=self._taps, hooks=self._forward, portable=True, **own)
        self._properties, self.conversation = properties, Conversation.of(kind, device, properties)
        self.run.producer = kind
        self.run.backend = building.asked_backend(kind, device, properties) or "GenAI's choice"
        self.run.properties, self.run.weights = self._stepper.properties, self._stepper.run.weights
        self.run.build = self._stepper.run.build
        how = f"on {device}" if has_taps("CPU") else f"under {name_of(loaded())}, which has no in-line taps"
        how = "with speculative decoding" if building.speculates(properties) else how
        self.run.notes += [
            f"The pipeline runs untapped {how}. Events come from a replay of its tokens, with built-in ops.",
            *self._stepper.notes,
        ]
        try:
            return construct(self._export.gguf or self._export.loadable, properties)
        except RuntimeError as error:
            raise OvdebugError(f"GenAI cannot build a {kind} on {device}: {native_reason(error)}.") from error

    def call(self, pipeline: Any, call: LiveCall, method: Callable[..., Any]) -> Any:
        if call.method not in ("generate", "__call__"):
            self._note(f"`{call.method}` gave no events: only `generate` is replayed.")
            return method(*call.args, **call.kwargs)
        settings, tokenizer = call.settings(pipeline), pipeline.get_tokenizer()
        prompts = self.conversation.prompts(call.inputs, settings["apply_chat_template"])
        ids = [encode_prompt(tokenizer, prompt, settings["apply_chat_template"]) for prompt in prompts]
        check_prompt_fits(self._device, self._properties, max(map(len, ids), default=0))
        replies = generate(pipeline, method, call, len(prompts))
        if not replies.cancelled:
            self.conversation.answered(prompts[0], replies.texts[0], replies.tokens[0] if replies.tokens else None)
        tokens = replies.tokens
        if tokens is None and self.conversation.messages is None and not call.has_history:
            again = generate(pipeline, method, with_ids(pipeline, call, prompts), len(prompts))
            tokens = again.tokens if again.texts == replies.texts else None
        if tokens is None:
            self._note("GenAI gave only text for a call, so the replay follows that text, encoded again.")
            tokens = [
                tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist() for text in replies.texts
            ]
        sequences = [Tokens(*pair) for pair in zip(ids, tokens, strict=True)]
        text = replies.texts[0] if len(prompts) == 1 else replies.texts
        changes = {"prompt": call.prompt, "text": text, "generation": settings, "sequences": sequences, "error": None}
        self.run = replace(self.run, number=self.run.number + 1, **changes)  # type: ignore[arg-type]
        for self._sequence, sequence in enumerate(sequences):
            for _ in follow(self._stepper.start(sequence.prompt_ids), sequence.prompt_ids, sequence.tokens):
                pass
        return replies.result

    def _note(self, note: str) -> None:
        building.warn_once(self.run, note)

    def _forward(self, event: Event) -> None:
        event.run, event.refusal, event.rows = self.run, _REFUSAL, replace(event.rows, sequence=self._sequence)
        for hook in self._hooks:
            hook(event)
