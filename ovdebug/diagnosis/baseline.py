"""The reference's side. It is recorded to disk and freed before the model under test is loaded."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.models.exports import Export, find_export
from ovdebug.models.hub import Progress
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.prompts import non_greedy
from ovdebug.runners.pytorch.language import Transformers, is_source
from ovdebug.runners.stepper import Stepper
from ovdebug.tokens.logits import best_token
from ovdebug.tokens.vocabulary import Vocabulary, token_ids
from ovdebug.traces import layout
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.recorder import record
from ovdebug.traces.trace import Trace

Reference = Trace | Export | StrPath


@dataclass(frozen=True, slots=True, eq=False)
class Baseline:
    """The reference's answer to one prompt. `logits` is [steps, vocabulary]; `text` is None where it is not known."""

    prompt: str | None
    trace: Trace
    prompt_ids: list[int]
    tokens: list[int]
    text: str | None
    logits: np.ndarray
    generation: dict[str, Any]


def resolve_reference(reference: Reference | None, subject: Export) -> Trace | Export | str:
    """Return a trace, an export, or the name of a source for transformers."""
    if reference is None:
        return subject.hub_id or subject
    if isinstance(reference, Trace | Export):
        return reference
    if layout.is_trace(Path(reference)):
        return Trace(reference)
    return str(reference) if is_source(reference) else find_export(reference)


def reference_name(reference: Trace | Export | str) -> str:
    if isinstance(reference, Trace):
        return f"the trace {reference.folder}"
    return (
        f"{reference} in transformers, f32"
        if isinstance(reference, str)
        else f"{reference.name} on CPU, full precision"
    )


def record_baselines(
    reference: Export | str,
    subject: Export,
    prompts: Sequence[str],
    steps: int,
    chat_template: bool,
    folder: Path,
    progress: Progress,
    *,
    layers: bool = True,
) -> list[Baseline]:
    """Run the reference on each prompt."""
    progress(f"Running the reference: {reference_name(reference)}")
    # A prompt that already holds the template's markers is taken as the text that the user means to feed.
    jobs = [(prompt, chat_template and not is_templated(prompt, subject)) for prompt in prompts]
    taps = EVERY_LAYER if layers else ()
    produce = _from_source if isinstance(reference, str) else _from_export
    generations = list(produce(reference, jobs, steps, taps, folder))  # type: ignore[arg-type]
    gc.collect()
    return [from_trace(Trace(folder / str(i)), steps, generation) for i, generation in enumerate(generations)]


def from_trace(trace: Trace, steps: int, generation: dict[str, Any] | None = None) -> Baseline:
    """Read a baseline from a trace, as far as its steps are unbroken."""
    logits = []
    for step in range(0 if trace.statistics_only else steps):
        if (step, "logits") not in trace or step > len(trace.tokens):
            break
        logits.append(trace[step, "logits"][0, -1].astype(np.float32))
    if not logits or not trace.prompt_ids:
        raise OvdebugError(
            f"{trace.folder} cannot serve as a reference: it needs the prompt's ids and the values of the logits "
            "from step 0. Record it with `ovdebug run MODEL -p PROMPT --record DIR`."
        )
    tokens = [*trace.tokens, best_token(logits[-1])][: len(logits)]
    text = trace.run.text if isinstance(trace.run.text, str) and tokens == trace.tokens else None
    prompt = trace.run.prompt if isinstance(trace.run.prompt, str) else None
    return Baseline(prompt, trace, trace.prompt_ids, tokens, text, np.stack(logits), generation or trace.run.generation)


def is_templated(prompt: str, export: Export) -> bool:
    """Whether a prompt begins as the chat template's output does, with a special token."""
    tokenizer = export.tokenizer
    if not tokenizer.chat_template:
        return False
    try:
        rendered = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], True)
    except RuntimeError:
        return False
    ids = token_ids(tokenizer.encode(rendered, add_special_tokens=False))
    markers = {Vocabulary.of(tokenizer).text([token]) for token in ids if not tokenizer.decode([token])}
    return any(len(marker) > 2 and prompt.lstrip().startswith(marker) for marker in markers)


def _from_source(
    name: str, jobs: Sequence[tuple[str, bool]], steps: int, taps: Sequence[str], folder: Path
) -> Iterator[dict[str, Any]]:
    model = Transformers(name)
    for index, (prompt, chat_template) in enumerate(jobs):
        with record(folder / str(index)) as hook:
            model.generate(prompt, steps, taps=taps, hooks=[hook], chat_template=chat_template)
        yield model.generation


def _from_export(
    export: Export, jobs: Sequence[tuple[str, bool]], steps: int, taps: Sequence[str], folder: Path
) -> Iterator[dict[str, Any]]:
    stepper = Stepper(export, "CPU", taps=taps, **FULL_PRECISION)
    for index, (prompt, chat_template) in enumerate(jobs):
        with record(folder / str(index)) as hook, stepper:
            stepper.hooks[:] = [hook]
            list(stepper.start(prompt, chat_template=chat_template).generate(steps))
        limits = {key: getattr(stepper.config, key) for key in ("max_new_tokens", "max_length")}
        yield stepper.run.generation | non_greedy(stepper.config) | limits
