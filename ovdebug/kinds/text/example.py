"""A prompt with the reference's greedy reply, whose tokens every other run is made to take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import STEPPER, Hints, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.language import language_inputs
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import Baseline, follow_ids, leads_to, logits_of
from ovdebug.kinds.text.needs import MIDDLE_PIECE, Needs
from ovdebug.kinds.text.requests import Request
from ovdebug.kinds.text.routing import Routing, follow_routed
from ovdebug.references.models import ExportReference
from ovdebug.references.reference import Reference
from ovdebug.runners.probe import ForwardPass
from ovdebug.runners.prompts import encode_prompt, is_templated
from ovdebug.runners.window import Window
from ovdebug.text import first_difference
from ovdebug.tokens.chat import Chat, Prompt, last_text
from ovdebug.tokens.logits import best_token
from ovdebug.traces.event import PEAK, Run
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

# How a reference is run without its layers.
_BARE = {"at_once": True, "with_peak": True}


@dataclass(frozen=True, eq=False)
class TextExample:
    """`text` is None where the reference does not have it. `origin` is the model that was recorded.

    Of a long prompt, that was done with a `window`. One that `is_bare` has no layers yet.
    With `routing`, each run that is measured has its routers' ties broken that way.
    """

    reference: Trace
    prompt_ids: list[int]
    tokens: list[int]
    text: str | None
    logits: list[np.ndarray]
    needs: Needs
    origin: Reference | None = None
    window: Window | None = None
    routing: Routing | None = None
    first_step: int = 0
    is_bare: bool = False
    # The user's reply as the reference has read it, where its own is known only as far as that shows it.
    forced: "TextExample | None" = None
    probe_kind: ClassVar[str] = STEPPER
    same_input: ClassVar[str] = "With the reference's tokens forced"

    @classmethod
    def read(cls, trace: Trace, steps: int, needs: Needs) -> "TextExample":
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
        return cls(trace, trace.prompt_ids, tokens, text, logits, needs)

    @property
    def outputs(self) -> list[np.ndarray]:
        return self.logits

    @property
    def generation(self) -> dict[str, Any]:
        return self.reference.run.generation

    @property
    def peak(self) -> tuple[str, float] | None:
        """Of a bare one: the layer with the largest value, and that magnitude."""
        return self.generation.get(PEAK)

    @property
    def stopped(self) -> bool:
        return self.tokens[-1] in self.generation.get("stop_token_ids", ())

    @property
    def passes(self) -> list[ForwardPass]:
        ids, piece, passes = self.prompt_ids, self.needs.piece, []
        middle = (self.window and self.window.middle(len(ids))) or range(0)
        edges = [*range(0, middle.start, piece), *middle[:: min(piece, MIDDLE_PIECE)]]
        edges += [*range(middle.stop, len(ids), piece), len(ids)]
        for first, stop in pairwise(edges):
            inputs = language_inputs(ids[first:stop], first)
            passes.append(
                ForwardPass(0, inputs, len(ids), first, stop - first, first, middle=(middle.start, middle.stop))
            )
        for step in range(1, len(self.tokens)):
            passes.append(ForwardPass(step, self.inputs_at(step), 1, 0, 1, len(ids) + step - 1))
        return passes

    @property
    def in_pieces(self) -> bool:
        return self.passes[0].count < len(self.prompt_ids)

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
                "they are not the same model. Give the original model that this one was exported from."
            )
        return logits, trace.run

    def gap(self, outputs: Sequence[np.ndarray], against: Sequence[np.ndarray] | None = None) -> Gap:
        return Gap.of_logits(outputs, self.logits if against is None else against)

    def expecting(self, outputs: list[np.ndarray]) -> "TextExample":
        return replace(self, logits=outputs)

    def shortened(self, steps: int) -> "TextExample":
        return replace(self, tokens=self.tokens[:steps], text=None, logits=self.logits[:steps])

    def against_itself(self, lab: Lab, model: str) -> "TextExample":
        return self.followed_by(lab, ExportReference.at(model))

    def followed_by(self, lab: Lab, origin: Reference, blocks: Sequence[str] = ()) -> "TextExample":
        """Return it with what a model makes of these tokens. Of a long prompt, it has the `blocks` whole."""
        self.needs.require_scratch(len(self.prompt_ids), len(self.tokens), lab.scratch, blocks)
        window = self.needs.window(len(self.prompt_ids), blocks)
        if window:
            lab.stop()  # What the probe has left would add to a pass of the whole prompt.
        workload = Workload.of("generate", inputs=self.prompt_ids, window=window, hints=Hints(blocks=self.needs.blocks))
        trace = origin.record(lab, workload, EVERY_LAYER, self.tokens)
        lab.stop_original()
        logits = [*logits_of(trace, self.tokens)]
        return replace(self, reference=trace, logits=logits, origin=origin, window=window, is_bare=False)

    def read_by(self, lab: Lab, reference: Reference, ids: list[int], tokens: list[int]) -> Trace:
        """Return a reference's logits before each of these tokens, which this example's own trace may have."""
        own = self.reference
        if self.is_bare and reference == self.origin and ids == own.prompt_ids and leads_to(own.tokens, tokens):
            return own
        # An export then needs no other build than it has.
        asked = _BARE if self.is_bare and reference.export else {"at_once": True}
        return reference.record(lab, Workload.of("generate", inputs=ids, **asked), (), tokens)

    def read_anew(self, lab: Lab, ids: list[int], tokens: list[int]) -> "TextExample":
        """Return a bare example of the same reference, which is made to take these tokens."""
        assert self.origin is not None
        trace = self.origin.record(lab, Workload.of("generate", inputs=ids, **_BARE), (), tokens)
        return replace(TextExample.read(trace, len(tokens), self.needs), origin=self.origin, is_bare=True)

    def while_likeliest(self, steps: int) -> "TextExample":
        """Of a reference that was made to take a reply: return its own, up to the first token that differs."""
        best = [*map(best_token, self.logits[:steps])]
        if (step := first_difference(best, self.tokens)) is None:
            return self
        return replace(self.shortened(min(step + 1, steps)), tokens=best[: step + 1], forced=self)

    def opening(self, lab: Lab, blocks: Sequence[str]) -> "TextExample":
        assert self.origin is not None
        return replace(self.followed_by(lab, self.origin, blocks), logits=self.logits)


def rendered_by_genai_alone(baseline: Baseline, chat: Chat) -> str | None:
    """Say why the reference's own template cannot stand for this conversation, if it cannot."""
    if chat.template:
        return "the script sets its own template"
    has_tools = chat.tools or any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)
    if has_tools and "tool" not in baseline.tokenizer.chat_template:
        return "the template has no place for tools, which GenAI then writes out and transformers drops"
    return None


def as_the_reference_reads(baseline: Baseline, request: Request) -> tuple[Prompt, bool]:
    """Return a request's prompt for the reference's own tokenizer, and whether that is to apply its template."""
    prompt, templated = request.prompt, request.settings["apply_chat_template"]
    text, prompt = last_text(prompt), replace(prompt, ids=None) if isinstance(prompt, Chat) else prompt
    if text and is_templated(baseline.tokenizer, text):
        # A prompt that already holds the template's markers is taken as the text that the user means to feed.
        return text, False
    if rendered_by_genai_alone(baseline, prompt) if isinstance(prompt, Chat) else not (text and text.strip()):
        return baseline.ids(request), templated
    return prompt, templated


def record_reply(
    baseline: Baseline, reference: Reference, request: Request, taps: Sequence[str], forced: list[int] | None = None
) -> Trace:
    """Run the reference on a request, with its own tokenizer and template: greedily, unless tokens are `forced`."""
    prompt, templated = as_the_reference_reads(baseline, request)
    if baseline.files and reference.is_model(baseline.pipeline.model) and not isinstance(prompt, list):
        # The model is its own reference, but its tokenizer is not.
        theirs = baseline.files.ids(prompt, templated)
        prompt = prompt if theirs == encode_prompt(baseline.tokenizer, prompt, templated) else theirs
    # Where the model is right, its reply is the reference's, which one pass then confirms.
    hints = Hints(request.answer.tokens if request.answer else None, baseline.needs.blocks)
    arguments = {"apply_chat_template": templated, "max_new_tokens": request.settings["max_new_tokens"], "hints": hints}
    arguments |= {"window": baseline.window(request)} if taps else _BARE
    return reference.record(baseline.lab, Workload.of("generate", inputs=prompt, **arguments), taps, forced)
