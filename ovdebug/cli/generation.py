"""The three things that `ovdebug run` can generate with: the stepper, GenAI's pipeline and transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import openvino_genai

from ovdebug.cli.printers import StepPrinter
from ovdebug.models.exports import Export
from ovdebug.report.console import progress
from ovdebug.runners.pipelines.calls import TokenCollector
from ovdebug.runners.pipelines.opening import TapCheck, open_pipeline
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.step import Step, added_text
from ovdebug.runners.stepper import Stepper
from ovdebug.text import counted
from ovdebug.tokens.vocabulary import Vocabulary
from ovdebug.traces.event import Event, Hook, Run, finish


@dataclass(frozen=True, slots=True)
class Job:
    """One generation. `on_step` is called as soon as a step's token is known."""

    prompt: str
    max_new_tokens: int
    chat_template: bool
    taps: Sequence[str]
    hooks: Sequence[Hook]
    on_step: StepPrinter


def generate(job: Job, subject: Export | str, device: str, options: dict[str, Any], pipeline: bool) -> bool:
    """Generate with an export, or with a source by its name, and show the reply. Return whether all was well."""
    tap_check, printer = None, job.on_step
    if isinstance(subject, str):
        run = _with_transformers(job, subject)
    elif pipeline:
        run, tap_check = _with_pipeline(job, subject, device, options)
    else:
        run = _with_stepper(job, subject, device, options)
    ids, tokens = run.sequences[0].prompt_ids, run.sequences[0].tokens
    if tokens and tokens[-1] in run.generation["stop_token_ids"]:
        ended = "a stop token"
    else:
        ended = "the token limit" if len(tokens) >= job.max_new_tokens else "an unknown reason"
    printer.document.update(text=run.text, tokens=tokens, prompt_ids=ids, ended=ended, run=run)
    outcome = f"{len(tokens)} generated, ended by {ended}" if tokens else "no steps to show under beam search"
    setup = " ".join(filter(None, [run.producer, run.device, run.backend]))
    printer.show(f"\n{run.text}\n\n{counted(len(ids), 'prompt token')}, {outcome} ({setup})")
    if tap_check is not None:
        printer.document["tap_check"] = tap_check
        printer.show(tap_check)
    return not printer.saw_nan and (tap_check is None or tap_check.same or tap_check.edited)


def _with_stepper(job: Job, export: Export, device: str, options: dict[str, Any]) -> Run:
    with progress() as doing:
        doing(f"Compiling for {device}")
        stepper = Stepper(export, device, taps=job.taps, hooks=job.hooks, **options)
    with stepper:
        for step in stepper.start(job.prompt, chat_template=job.chat_template).generate(job.max_new_tokens):
            job.on_step(step)
    return stepper.run


def _with_pipeline(job: Job, export: Export, device: str, options: dict[str, Any]) -> tuple[Run, TapCheck | None]:
    follower = _Follower(Vocabulary.of(export.tokenizer), job.on_step)
    hooks = [follower.before, *job.hooks, follower.after]
    with open_pipeline(openvino_genai.LLMPipeline, export, device, taps=job.taps, hooks=hooks, **options) as pipe:
        # Beam search takes no streamer. Otherwise it tells the last token, which is never fed.
        collector = TokenCollector() if pipe.get_generation_config().num_beams == 1 else None
        settings = {"max_new_tokens": job.max_new_tokens, "apply_chat_template": job.chat_template}
        result = pipe.generate(job.prompt, streamer=collector, **settings)
        if collector:
            pipe.last_run.sequences[0].tokens[:] = collector.tokens
        follower.catch_up(pipe.last_run)
    return replace(pipe.last_run, text=str(result)), pipe.tap_check


def _with_transformers(job: Job, source: str) -> Run:
    with progress() as doing:
        doing(f"Loading {source} with transformers")
        model = Transformers(source)
    follower = _Follower(model.vocabulary(), job.on_step)
    hooks = [follower.before, *job.hooks, follower.after]
    run = model.generate(job.prompt, job.max_new_tokens, taps=job.taps, hooks=hooks, chat_template=job.chat_template)
    follower.catch_up(run)
    finish(job.hooks)
    return run


class _Follower:
    """Makes steps of another loop's events. A step's token is known only when the next step feeds it."""

    def __init__(self, vocabulary: Vocabulary, on_step: Callable[[Step], None]) -> None:
        self._vocabulary, self._on_step = vocabulary, on_step
        self._waiting: tuple[int, np.ndarray] | None = None
        self._tokens: list[int] = []

    def before(self, event: Event) -> None:
        if event.step and event.token_ids and event.rows.beam is None:
            self._show(event.token_ids[0], event.run)

    def after(self, event: Event) -> None:
        if event.name == "logits" and event.rows.beam is None:
            self._waiting = event.step, event.array[0, -1]

    def catch_up(self, run: Run) -> None:
        if self._waiting and run.sequences and len(tokens := run.sequences[0].tokens) > self._waiting[0]:
            self._show(tokens[self._waiting[0]], run)

    def _show(self, token: int, run: Run) -> None:
        if self._waiting:
            (index, logits), self._waiting = self._waiting, None
            text = added_text(self._vocabulary, self._tokens, token)
            self._tokens.append(token)
            is_stop = token in run.generation["stop_token_ids"]
            self._on_step(Step(index, token, text, logits, False, is_stop, self._vocabulary))
