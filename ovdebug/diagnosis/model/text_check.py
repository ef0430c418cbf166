"""The check of a text: its request, the baseline's reply, and where that leaves the reference's."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from ovdebug.checks.logits import tie_limit
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.experiments.data import Setup
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.requests import GREEDY, Answer, Request
from ovdebug.text import counted, first_difference


@dataclass(eq=False, kw_only=True)
class TextCheck(ModelCheck):
    """`request` has no adapter and no grammar, which the reference lacks too. `given` names the caller's settings."""

    example: TextExample
    baseline: Baseline
    request: Request
    answer: Answer
    fed_ids: list[int]
    given: frozenset[str]
    # The steps of GenAI's that the user's reply did without.
    unused: frozenset[str] = frozenset()
    # A script's own request, with its own limits.
    captured: Request | None = None
    # The reference's own reply, where the example is the user's.
    own_reply: TextExample | None = None

    @property
    def tokens(self) -> list[int]:
        return self.answer.tokens or []

    @property
    def steps(self) -> int:
        return self.request.settings["max_new_tokens"]

    @property
    def divergence(self) -> int | None:
        """The first step at which the two sides take other tokens, or at which only one goes on."""
        step = first_difference(self.tokens, self.example.tokens)
        return None if step == len(self.example.tokens) and not self.example.stopped else step

    def to_measure(self) -> "TextCheck":
        """Return a copy for the questions about the model. A reply that is cut where the two part is too short."""
        if (forced := self.example.forced) is None:
            return copy(self)
        example = forced.shortened(self.steps)
        outputs = example.measure(self.lab, self.subject, FOLLOWING)[0]
        return replace(self, example=example, outputs=outputs, own_reply=self.example)

    def on_its_own_reply(self) -> "TextCheck":
        own = self.own_reply
        return replace(self, example=own, outputs=self.outputs[: len(own.tokens)], own_reply=None) if own else self

    def with_layers(self) -> "TextCheck":
        """Have the reference record its layers, if it has not."""
        if self.example.is_bare and self.example.origin:
            self.example = self.example.followed_by(self.lab, self.example.origin)
            self.gap = self.example.gap(self.outputs)
        return self

    def of_example(self, example: TextExample, setup: Setup) -> "TextCheck":
        """Return the check of other tokens, which a setup is made to take."""
        outputs, run = example.measure(self.lab, setup, FOLLOWING)
        return TextCheck(
            lab=self.lab,
            subject=setup,
            example=example,
            reference=example.origin or self.reference,
            outputs=outputs,
            run=run,
            baseline=self.baseline,
            request=replace(self.request, prompt=example.prompt_ids),
            answer=Answer(example.tokens),
            fed_ids=example.prompt_ids,
            given=self.given,
        )

    def tokens_with(self, **settings: Any) -> list[int]:
        """Generate with other settings."""
        return self.baseline.answer(self.request, **settings).tokens or []

    def in_the_pipeline(self, setup: Setup) -> tuple[bool, str] | None:
        """The untapped pipeline must take the tokens that the stepper ranks first, while both have read the same."""
        if self.baseline.tapped:
            return None
        example, own = self.example, self.baseline.pipeline
        changes = {key: value for key, value in setup.properties.items() if self.subject.properties.get(key) != value}
        changes = {key: value for key, value in setup.properties.items() if key != BACKEND} | changes
        changes |= dict.fromkeys(self.subject.properties.keys() - setup.properties.keys() - {BACKEND})
        baseline = replace(self.baseline, pipeline=replace(own, model=setup.model).changed(**changes))
        request, steps = replace(self.request, prompt=example.prompt_ids), len(example.tokens)
        tokens = baseline.answer(request, **GREEDY, max_new_tokens=steps, ignore_eos=True, stop_strings=set()).tokens
        rows, step = example.measure(self.lab, setup, FOLLOWING)[0], first_difference(tokens or [], example.tokens)
        if step is None:
            return (
                True,
                f"Without debug outputs, GenAI gives the reference's {counted(steps, 'token')}.",
            )
        row = rows[min(step, steps - 1)]
        if tokens and step < len(tokens) and row.max() - row[tokens[step]] <= tie_limit(row, self.agreement):
            return (
                True,
                f"Without debug outputs, GenAI does as measured, and leaves the reference at step {step}.",
            )
        return (
            False,
            f"Without debug outputs, GenAI takes another token than was measured, at step {step}.",
        )
