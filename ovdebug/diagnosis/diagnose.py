"""`diagnose`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovdebug.cases.folder import is_case, read_case
from ovdebug.diagnosis.findings import Diagnosis, Finding, Trial
from ovdebug.diagnosis.ladder import Ladder
from ovdebug.diagnosis.layers.reproducer import check_folder
from ovdebug.diagnosis.merging import merged
from ovdebug.diagnosis.plain import diagnose_plain
from ovdebug.diagnosis.subjects import TextSubject, as_prompts, case_subjects, describe_properties, prompt_workload
from ovdebug.diagnosis.sweep import stretch
from ovdebug.diagnosis.text import TextDiagnoser
from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.experiments.data import IR, Setup
from ovdebug.experiments.describing import Describer
from ovdebug.experiments.lab import Lab, WorkerDied, open_lab
from ovdebug.files import StrPath
from ovdebug.kinds.text.plainest import open_plainest
from ovdebug.kinds.text.requests import requests
from ovdebug.models.exports import Export, find_export
from ovdebug.models.gguf import is_gguf
from ovdebug.models.hub import Progress
from ovdebug.models.references import Reference, Source, describe_reference, resolve_reference
from ovdebug.runners.devices import check_device
from ovdebug.runners.prompts import check_generation
from ovdebug.runners.request import check_emulation
from ovdebug.tokens.chat import Chat
from ovdebug.traces.recorder import versions
from ovdebug.traces.trace import Trace

_KEPT = (
    "It all ran in this process, which a crash would end: a worker cannot be given GenAI's objects, only their paths."
)


def diagnose(
    model: Export | StrPath,
    prompt: str | Iterable[Any] | None = None,
    reference: Trace | Export | StrPath | None = None,
    *,
    device: str | None = None,
    max_new_tokens: int = 32,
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
    a folder for a faulty layer's bug report. Other keywords are the pipeline's properties.
    """
    of_case = not isinstance(model, Export) and is_case(Path(model))
    prompts = as_prompts(prompt, system, messages)
    asks = bool(prompts or batch or sweep or generation or system is not None or not chat_template)
    for wrong, message in (
        (
            max_new_tokens < 1 or any(n < 1 for n in sweep),
            "max_new_tokens and the lengths of a sweep must be 1 or more.",
        ),
        (
            of_case and (asks or inputs or weights),
            f"{model} is a case, which brings its own calls. Leave the prompts and their options out.",
        ),
        (
            not of_case and (call is not None or moved_model),
            f"--call and --model apply to a case, and {model} is none. Make one with `ovdebug capture`.",
        ),
        (inputs and asks, "--input runs an IR alone. Leave the prompts and their options out."),
        (sweep and len(prompts) != 1, "A sweep stretches one prompt, and needs a reference that can run: not a trace."),
    ):
        if wrong:
            raise OvdebugError(message)
    if reproducer is not None:
        check_folder(Path(reproducer))
    if not of_case:
        device = check_device(device or "CPU", properties)
    with open_lab(progress, confined=of_case) as lab, warnings.catch_warnings():
        warnings.simplefilter("ignore", OvdebugWarning)  # What matters of them is in the notes.
        describe = Describer(lab.kept)
        plain = describe_properties(describe, properties, device or "")
        arguments = describe(check_generation(generation or {}))
        if not lab.kept:
            lab.start()
        given = None if reference is None else resolve_reference(reference)
        job = _Job(lab, given, max_new_tokens, portable, Ladder(Path(reproducer) if reproducer else None))
        job.blank = Diagnosis(
            str(getattr(model, "name", model) if isinstance(model, Export) else model),
            "none",
            device or "",
            None,
            "",
            (),
            versions=versions(),
        )
        try:
            if of_case:
                moved = Path(moved_model) if moved_model else None
                subjects, job.unchecked = case_subjects(
                    read_case(Path(str(model))), moved, device, plain, check_emulation(emulate, device or "CPU"), call
                )
                job.of_case(subjects)
            else:
                path, source = _located(model, weights, lab)
                job.reference = job.reference or source
                setup = Setup(
                    IR if inputs else "LLMPipeline",
                    path,
                    device or "CPU",
                    plain,
                    check_emulation(emulate, device or "CPU"),
                )
                if inputs:
                    job.of_inputs(setup, inputs)
                else:
                    limits = {"apply_chat_template": chat_template, **arguments, "max_new_tokens": max_new_tokens}
                    job.of_prompts(setup, prompts, batch, limits, sorted({*sweep}))
        except WorkerDied as death:
            job.results.append(replace(job.blank, findings=(_crash(death),)))
            job.unchecked.append("Nothing after the crash was checked.")
        return job.result()


def _located(model: Export | StrPath, weights: str | None, lab: Lab) -> tuple[str, Source | None]:
    """Return a model's path, and its source where it is an id. A GGUF file is left for the worker to convert."""
    if not isinstance(model, Export) and is_gguf(Path(model)) and Path(model).is_file() and weights is None:
        return str(Path(model).absolute()), None
    export = find_export(model, weights, lab.progress)
    return str(export.xml.absolute()), Source(export.hub_id) if export.hub_id else None


def _crash(death: WorkerDied) -> Finding:
    step = "" if death.step is None else f", at step {death.step}"
    evidence = (
        f"The worker died of {death.how}{step}, while it was at this: {death.doing}.",
        *(f"It printed: {line}" for line in death.last_words),
    )
    advice = "Check the model's files and the free memory. If it happens again, report it with `ovdebug env`."
    return Finding("crash", f"the process crashes: {death.doing[0].lower()}{death.doing[1:]}", evidence, advice)


@dataclass(eq=False)
class _Job:
    """What has been found stays here, so that a crash still leaves a report."""

    lab: Lab
    reference: Reference | None
    steps: int
    portable: bool
    ladder: Ladder
    blank: Diagnosis = field(init=False)
    results: list[Diagnosis] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    calls_checked: int | None = None

    def of_case(self, subjects: Sequence[TextSubject]) -> None:
        models = list(dict.fromkeys(subject.setup.model for subject in subjects))
        if self.reference is not None and len(models) > 1:
            raise OvdebugError(
                f"The case has {len(models)} models, and a reference is for one. Choose a call with --call."
            )
        self.calls_checked = 0
        for subject in subjects:
            diagnoser = self._diagnoser(subject.setup, subject.name)
            diagnoser.diagnose(subject)
            self.calls_checked += len(diagnoser.checked)

    def of_prompts(
        self, setup: Setup, prompts: list[str | Chat], batch: bool, arguments: dict[str, Any], sweep: list[int]
    ) -> None:
        if not prompts and isinstance(self.reference, Trace) and isinstance(self.reference.run.prompt, str):
            prompts = [self.reference.run.prompt]
        if not prompts:
            raise OvdebugError(
                "There is no prompt. Give one with -p, a file of them with --prompts, or an IR's inputs with --input."
            )
        prompt_workload(setup, prompts, batch, arguments)
        diagnoser = self._diagnoser(setup, self.blank.model)
        lone = [
            requests(setup, prompt_workload(setup, [one], False, arguments), diagnoser.plainest.own, [])[0]
            for one in prompts
        ]
        if sweep:
            text, self.trials = stretch(diagnoser.plainest, diagnoser.reference, lone[0], sweep)
            prompts, lone = [text], [replace(lone[0], prompt=text)]
        refusals = [diagnoser.refusal(request) for request in lone]
        if fitting := [prompt for prompt, refusal in zip(prompts, refusals, strict=True) if refusal is None]:
            workload = prompt_workload(setup, fitting, batch and len(fitting) > 1, arguments)
            diagnoser.diagnose(TextSubject(self.blank.model, setup, workload))
        self.results += filter(None, refusals)

    def of_inputs(self, setup: Setup, inputs: Mapping[str, Any]) -> None:
        reference = self.reference or replace(find_export(Path(setup.model)), name=self.blank.model)
        self.blank = replace(self.blank, reference=describe_reference(reference))
        self.results.append(diagnose_plain(self.lab, setup, reference, inputs, self.ladder, self.blank))

    def result(self) -> Diagnosis:
        result = merged(self.results)
        unchecked = tuple(dict.fromkeys([*result.unchecked, *self.unchecked]))
        notes = [*result.notes, *unchecked, *self.ladder.notes, *([_KEPT] if self.lab.kept else [])]
        trials = tuple(self.trials) or result.trials
        return replace(
            result,
            notes=tuple(dict.fromkeys(notes)),
            unchecked=unchecked,
            trials=trials,
            calls_checked=self.calls_checked,
        )

    def _diagnoser(self, setup: Setup, name: str) -> TextDiagnoser:
        self.blank = replace(self.blank, model=name, device=setup.device)
        plainest = open_plainest(self.lab, setup, name, self.portable)
        diagnoser = TextDiagnoser(
            plainest, self.reference or plainest.export, self.steps, self.ladder, self.results, self.unchecked
        )
        self.blank = diagnoser.blank()
        return diagnoser
