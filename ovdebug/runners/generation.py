"""The three things that `ovdebug run` can generate with: the stepper, GenAI's pipeline and transformers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ovdebug.models.exports import Export
from ovdebug.models.hub import Progress
from ovdebug.releases import genai
from ovdebug.runners.pipelines.opening import TapCheck, open_pipeline
from ovdebug.runners.pipelines.replies import TokenCollector
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.pytorch.stepper import OriginalStepper
from ovdebug.runners.step import Step, added_text
from ovdebug.runners.stepper import Stepper
from ovdebug.tokens.logits import best_token
from ovdebug.tokens.vocabulary import Vocabulary
from ovdebug.traces.event import Event, Hook, Run


@dataclass(frozen=True, slots=True)
class Generation:
    """`on_step` is called as soon as a step's token is known. `waiting` shows progress while a model loads."""

    prompt: str
    max_new_tokens: int
    chat_template: bool
    taps: Sequence[str]
    hooks: Sequence[Hook]
    on_step: Callable[[Step], None]
    waiting: Callable[[], AbstractContextManager[Progress]]


def generate(
    job: Generation, subject: Export | str, device: str, options: dict[str, Any], pipeline: bool
) -> tuple[Run, TapCheck | None]:
    """Generate with an export, or with an original by its name."""
    if isinstance(subject, str):
        return _with_transformers(job, subject), None
    return (
        _with_pipeline(job, subject, device, options)
        if pipeline
        else (_with_stepper(job, subject, device, options), None)
    )


def _with_stepper(job: Generation, export: Export, device: str, options: dict[str, Any]) -> Run:
    with job.waiting() as doing:
        doing(f"Compiling for {device}")
        stepper = Stepper(export, device, taps=job.taps, hooks=job.hooks, **options)
    with stepper:
        for step in stepper.start(job.prompt, chat_template=job.chat_template).generate(job.max_new_tokens):
            job.on_step(step)
    return stepper.run


def _with_pipeline(
    job: Generation, export: Export, device: str, options: dict[str, Any]
) -> tuple[Run, TapCheck | None]:
    steps = StepMaker(Vocabulary.of(export.tokenizer), job.on_step)
    hooks = [steps.before, *job.hooks, steps.after]
    with open_pipeline(genai.LLMPipeline, export, device, taps=job.taps, hooks=hooks, **options) as pipe:
        # Beam search takes no streamer. Otherwise it tells the last token, which is never fed.
        collector = TokenCollector() if pipe.get_generation_config().num_beams == 1 else None
        settings = {"max_new_tokens": job.max_new_tokens, "apply_chat_template": job.chat_template}
        result = pipe.generate(job.prompt, streamer=collector, **settings)
        if collector:
            pipe.last_run.sequences[0].tokens[:] = collector.tokens
        steps.catch_up(pipe.last_run)
    return replace(pipe.last_run, text=str(result)), pipe.tap_check


def _with_transformers(job: Generation, original: str) -> Run:
    with job.waiting() as doing:
        doing(f"Loading {original} with transformers")
        model = Transformers(original)
    steps = StepMaker(model.vocabulary(), job.on_step)
    hooks = [steps.before, *job.hooks, steps.after]
    stepper = OriginalStepper(model, job.taps, hooks).start(job.prompt, chat_template=job.chat_template)
    for _ in stepper.generate(job.max_new_tokens):
        steps.catch_up(stepper.run)
    stepper.close()
    return stepper.run


class StepMaker:
    """Makes steps of another loop's events. A step's token is known only when the next step feeds it."""

    def __init__(self, vocabulary: Vocabulary, on_step: Callable[[Step], None]) -> None:
        self._vocabulary, self._on_step = vocabulary, on_step
        self._waiting: tuple[int, np.ndarray] | None = None
        self._tokens: list[int] = []

    def before(self, event: Event) -> None:
        if not event.token_ids or event.rows.beam is not None:
            return
        if event.step:
            self._show(event.token_ids[0], event.run)
        else:  # Whisper begins another window.
            self.finish(event.run)

    def after(self, event: Event) -> None:
        if event.name == "logits" and event.rows.beam is None:
            self._waiting = event.step, event.array[0, -1]

    def catch_up(self, run: Run) -> None:
        if self._waiting and run.sequences and len(tokens := run.sequences[0].tokens) > self._waiting[0]:
            self._show(tokens[self._waiting[0]], run)

    def finish(self, run: Run) -> None:
        """Show the last step, whose token is never fed. Where the run does not tell that, it has the likeliest."""
        if self._waiting:
            index, logits = self._waiting
            tokens = run.sequences[-1].tokens[index:] if run.sequences else []
            self._show(tokens[0] if tokens else best_token(logits), run)

    def _show(self, token: int, run: Run) -> None:
        if self._waiting:
            (index, logits), self._waiting = self._waiting, None
            text = added_text(self._vocabulary, self._tokens, token)
            self._tokens.append(token)
            is_stop = token in run.generation["stop_token_ids"]
            self._on_step(Step(index, token, text, logits, False, is_stop, self._vocabulary))
