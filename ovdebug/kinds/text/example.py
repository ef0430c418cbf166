"""A prompt with the reference's greedy reply, whose tokens every other run is made to take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import REFERENCE, STEPPER, Call, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.references import record_reference
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import language_inputs
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.plainest import Plainest, follow_ids, logits_of
from ovdebug.kinds.text.requests import Request
from ovdebug.kinds.text.routing import Routing, follow_routed
from ovdebug.models.exports import Export
from ovdebug.models.references import Source
from ovdebug.runners.probe import ForwardPass, float_points
from ovdebug.runners.prompts import is_templated
from ovdebug.runners.sizes import bytes_per_token
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.logits import best_token
from ovdebug.traces.event import Run
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

# A pass of the probe holds every layer of the tokens that it reads, twice. A longer prompt is read in pieces.
_PASS_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class TextExample:
    """`text` is None where the reference does not have it. `piece` is how many tokens a pass may read.

    With `routing`, each run that is measured has its routers' ties broken that way.
    """

    reference: Trace
    prompt_ids: list[int]
    tokens: list[int]
    text: str | None
    logits: list[np.ndarray]
    piece: int
    routing: Routing | None = None
    probe_kind: ClassVar[str] = STEPPER
    same_input: ClassVar[str] = "With the reference's tokens forced"

    @classmethod
    def read(cls, trace: Trace, steps: int, piece: int) -> "TextExample":
        """Read a trace as far as its steps are unbroken."""
        most = 0 if trace.statistics_only else min(steps, len(trace.tokens) + 1)
        count = next((step for step in range(most) if (step, "logits") not in trace), most)
        if not count or not trace.prompt_ids:
            raise OvdebugError(
                f"{trace.folder} cannot serve a diagnosis, which needs the prompt's ids and the values of the logits "
                "from step 0. Record it with `ovdebug run MODEL -p PROMPT --record DIR`."
            )
        logits = list(logits_of(trace, range(count)))
        tokens = [*trace.tokens, best_token(logits[-1])][:count]
        text = trace.run.text if isinstance(trace.run.text, str) and tokens == trace.tokens else None
        return cls(trace, trace.prompt_ids, tokens, text, logits, piece)

    @property
    def outputs(self) -> list[np.ndarray]:
        return self.logits

    @property
    def generation(self) -> dict[str, Any]:
        return self.reference.run.generation

    @property
    def stopped(self) -> bool:
        return self.tokens[-1] in self.generation.get("stop_token_ids", ())

    @property
    def passes(self) -> list[ForwardPass]:
        passes, position = [], 0
        for step, ids in enumerate([self.prompt_ids, *([token] for token in self.tokens[:-1])]):
            for first in range(0, len(ids), self.piece):
                part = ids[first : first + self.piece]
                passes.append(ForwardPass(step, language_inputs(part, position), len(ids), first, len(part), position))
                position += len(part)
        return passes

    def inputs_at(self, step: int) -> dict[str, np.ndarray]:
        if not step:
            return language_inputs(self.prompt_ids, 0)
        return language_inputs(self.tokens[step - 1 : step], len(self.prompt_ids) + step - 1)

    def measure(self, lab: Lab, setup: Setup, doing: str, attempt: int = 0) -> tuple[list[np.ndarray], Run]:
        if self.routing:
            trace = follow_routed(lab, doing, setup, self.prompt_ids, self.tokens, self.routing, attempt)[0]
        else:
            trace = follow_ids(lab, doing, setup, self.prompt_ids, self.tokens, attempt)
        logits = list(logits_of(trace, self.tokens))
        if logits[0].shape != self.logits[0].shape:
            raise OvdebugError(
                f"The model gives {logits[0].size} logits a step and the reference {self.logits[0].size}, so "
                "they are not the same model. Give the source that this one was exported from."
            )
        return logits, trace.run

    def gap(self, outputs: Sequence[np.ndarray], against: Sequence[np.ndarray] | None = None) -> Gap:
        return Gap.of_logits(outputs, self.logits if against is None else against)

    def expecting(self, outputs: list[np.ndarray]) -> "TextExample":
        return replace(self, logits=outputs)

    def shortened(self, steps: int) -> "TextExample":
        return replace(self, tokens=self.tokens[:steps], text=None, logits=self.logits[:steps])

    def against_itself(self, lab: Lab, model: str) -> "TextExample":
        workload, doing = (
            Workload.of("generate", inputs=self.prompt_ids),
            "Running the model on the CPU at full precision",
        )
        trace = lab.run(doing, Setup(REFERENCE, model), workload, taps=EVERY_LAYER, follow=self.tokens)
        return replace(self, reference=trace, logits=list(logits_of(trace, self.tokens)))


def piece_length(graph: Graph) -> int:
    return max(_PASS_BYTES // max(2 * bytes_per_token(point.port for point in float_points(graph)), 1), 16)


def rendered_by_genai_alone(plainest: Plainest, chat: Chat) -> str | None:
    """Say why the reference's own template cannot stand for this conversation, if it cannot."""
    if chat.template:
        return "the script sets its own template"
    has_tools = chat.tools or any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)
    if has_tools and "tool" not in plainest.tokenizer.chat_template:
        return "the template has no place for tools, which GenAI then writes out and transformers drops"
    return None


def record_replies(
    plainest: Plainest, reference: Export | Source, asked: Sequence[Request], taps: Sequence[str]
) -> list[Trace]:
    """Run the reference greedily on each request, with its own tokenizer and template."""
    calls = []
    for request in asked:
        prompt, templated = request.prompt, request.settings["apply_chat_template"]
        if isinstance(prompt, str) and prompt.strip():
            # A prompt that already holds the template's markers is taken as the text that the user means to feed.
            templated = templated and not is_templated(plainest.tokenizer, prompt)
        elif not isinstance(prompt, Chat) or rendered_by_genai_alone(plainest, prompt):
            prompt = plainest.ids(request)
        limit = request.settings["max_new_tokens"]
        calls.append(Call("generate", {"inputs": prompt, "apply_chat_template": templated, "max_new_tokens": limit}))
    trace = record_reference(plainest.lab, reference, Workload(tuple(calls)), taps)
    return [Trace(trace.folder, number) for number in range(len(calls))]
