"""`diagnose`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ovdebug.cases.folder import is_case
from ovdebug.diagnosis.findings import Diagnosis
from ovdebug.errors import OvdebugError, caveats
from ovdebug.experiments.lab import WorkerDied, open_lab
from ovdebug.files import StrPath
from ovdebug.models.exports import Export
from ovdebug.models.hub import Progress
from ovdebug.traces.trace import Trace


def diagnose(
    model: Export | StrPath,
    prompt: str | Iterable[Any] | None = None,
    reference: Trace | Export | StrPath | None = None,
    *,
    device: str | None = None,
    max_new_tokens: int | None = None,
    chat_template: bool = True,
    generation: Mapping[str, Any] | None = None,
    system: str | None = None,
    messages: Any = None,
    batch: bool = False,
    inputs: Mapping[str, Any] | None = None,
    call: int | None = None,
    moved_model: StrPath | None = None,
    sweep: Sequence[int] = (),
    reproducer: StrPath | None = None,
    portable: bool = False,
    emulate: str | None = None,
    weights: str | None = None,
    partial: bool = False,
    progress: Progress | None = None,
    **properties: Any,
) -> Diagnosis:
    """Find why a model answers otherwise than a reference, and whose fault that is.

    `model` is one of three things. A case of `capture` brings its own calls: `call` picks one, and `moved_model` is
    where its model is now. A language model takes a `prompt` or several, each a text, a list of messages or a
    `ChatHistory`, after `system` and `messages`; `batch` sends them in one call, `generation` holds arguments for
    `generate`, and `sweep` gives prompt lengths to try. Any IR takes `inputs`, as tensors or files.

    `reference` is a Hugging Face id or folder, an export, or a trace. Without one it is the model's source where the
    model is an id, else the same IR on the CPU at full precision. `device` is the CPU, or the case's. `reproducer` is
    a folder for a faulty layer's bug report. `max_new_tokens` is 32, or the steps of a shorter trace. `partial` accepts
    a reference that lacks steps, outputs or all layers. Other keywords are the pipeline's properties.
    """
    of_case = not isinstance(model, Export) and is_case(Path(model))
    prompt = list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str) else prompt
    asks = any((prompt, batch, sweep, generation, system is not None, messages is not None, not chat_template))
    if (max_new_tokens is not None and max_new_tokens < 1) or any(length < 1 for length in sweep):
        raise OvdebugError("max_new_tokens and the lengths of a sweep must be 1 or more.")
    if of_case and (asks or inputs or weights):
        raise OvdebugError(f"{model} is a case, which brings its own calls. Leave the prompts and their options out.")
    if not of_case and (call is not None or moved_model):
        raise OvdebugError(f"--call and --model apply to a case, and {model} is none. Make one with `ovdebug capture`.")
    if inputs and asks:
        raise OvdebugError("--input runs an IR alone. Leave the prompts and their options out.")
    with open_lab(progress, confined=of_case) as lab, caveats() as warned:
        lab.start()
        # This process loads OpenVINO only now, while the worker does the same.
        from ovdebug.diagnosis.job import Job

        job = Job(lab, model, reference, max_new_tokens, portable, reproducer)
        try:
            if of_case:
                job.of_case(device, properties, emulate, moved_model, call)
            elif inputs:
                job.of_inputs(job.setup(device, properties, emulate, weights), inputs)
            else:
                prompts, settings = job.prompts(prompt, system, messages), job.settings(generation, chat_template)
                job.of_prompts(job.setup(device, properties, emulate, weights), prompts, batch, settings, sweep)
        except WorkerDied as death:
            job.note_crash(death)
        return job.result(partial, warned)
