"""`diagnose`: asking the questions in turn, cheapest first, of each prompt."""

import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovdebug.diagnosis import details, sweep
from ovdebug.diagnosis.baseline import (
    Baseline,
    Reference,
    from_trace,
    is_templated,
    record_baselines,
    reference_name,
    resolve_reference,
)
from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import SELF_REFERENCE, Diagnosis, Finding, Rank, Trial
from ovdebug.diagnosis.questions import (
    cache,
    capacity,
    compression,
    detokenizer,
    generation,
    inputs,
    layers,
    overflow,
    remainder,
    repetition,
    settings,
)
from ovdebug.diagnosis.reproducer import check_folder, write_reproducer
from ovdebug.diagnosis.subject import Subject
from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.files import StrPath
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import require_language_model
from ovdebug.models.exports import MAIN_IR, Export, find_export
from ovdebug.models.hub import Progress
from ovdebug.runners.devices import check_device, is_npu, npu_limits
from ovdebug.runners.prompts import check_generation, encode_prompt
from ovdebug.runners.request import check_emulation
from ovdebug.runners.sizes import estimate_trace
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.recorder import versions
from ovdebug.traces.trace import Trace

# In this order the untapped pipeline, the tapped one and the probe are each built once for a healthy model.
QUESTIONS = (
    capacity.ask,
    detokenizer.ask,
    generation.ask,
    inputs.ask,
    repetition.ask,
    layers.ask,
    cache.ask,
    overflow.ask,
    settings.ask,
    overflow.ask_of_headroom,
    compression.ask,
    remainder.ask,
)
_LARGE_TRACE = 1e9


def diagnose(
    model: Export | StrPath,
    prompt: str | Iterable[str] | None = None,
    reference: Reference | None = None,
    *,
    device: str = "CPU",
    max_new_tokens: int = 32,
    chat_template: bool = True,
    generation: Mapping[str, Any] | None = None,
    sweep: Sequence[int] = (),
    reproducer: StrPath | None = None,
    portable: bool = False,
    emulate: str | None = None,
    weights: str | None = None,
    progress: Progress | None = None,
    **properties: Any,
) -> Diagnosis:
    """Find why a model's `LLMPipeline` answers a prompt, or several, otherwise than a reference.

    `reference` is a Hugging Face id or folder, an exported folder, or a trace, which brings its own prompt. Without
    one it is the model's source where the model is an id, else the same IR on the CPU at full precision.
    `generation` holds arguments for `generate`. `sweep` gives prompt lengths to try. `reproducer` is a folder for a
    faulty layer's bug report. Other keywords are the pipeline's properties.
    """
    say = progress or (lambda _: None)
    device = check_device(device, properties)
    if max_new_tokens < 1 or any(length < 1 for length in sweep):
        raise OvdebugError("max_new_tokens and the lengths of a sweep must be 1 or more.")
    if reproducer is not None:
        check_folder(Path(reproducer))
    export = find_export(model, weights, say)
    require_language_model(Graph.read(export.xml))
    if export.xml.name != MAIN_IR:
        raise OvdebugError(f"LLMPipeline reads {MAIN_IR}, not {export.xml.name}. Give a folder that has it.")
    arguments = check_generation(generation or {})
    subject = Subject(export, device, properties, arguments, portable, check_emulation(emulate, device), say)
    prompts = [] if prompt is None else [prompt] if isinstance(prompt, str) else list(prompt)
    with (
        tempfile.TemporaryDirectory(prefix="ovdebug-", ignore_cleanup_errors=True) as scratch,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", OvdebugWarning)  # What matters of them is in the notes.
        source = resolve_reference(reference, export)
        job = _Job(subject, source, max_new_tokens, chat_template, Path(scratch), reproducer and Path(reproducer))
        try:
            return job.sweep(prompts, sorted({*sweep})) if sweep else job.diagnose(prompts)
        finally:
            subject.release()


@dataclass(eq=False)
class _Job:
    subject: Subject
    reference: Trace | Export | str
    steps: int
    chat_template: bool
    scratch: Path
    reproducer: Any

    def diagnose(self, prompts: list[str]) -> Diagnosis:
        if isinstance(self.reference, Trace):
            baseline = from_trace(self.reference, self.steps)
            prompts, baselines = [self._prompt_for(baseline, prompts)], [baseline]
        elif not prompts:
            raise OvdebugError("There is no prompt. Give one with -p, or a file of them with --prompts.")
        refused = {prompt: self._refusal(prompt) for prompt in prompts}
        runnable = [prompt for prompt, result in refused.items() if result is None]
        if not isinstance(self.reference, Trace):
            baselines = self._record(runnable, self.steps, "layers") if runnable else []
        found = {prompt: self._examine(prompt, baseline) for prompt, baseline in zip(runnable, baselines, strict=False)}
        result = _merged([refusal or found[prompt] for prompt, refusal in refused.items()])
        if self.reproducer and not any(finding.layer for finding in result.findings):
            return replace(result, notes=(*result.notes, "No reproducer was written: no layer is at fault."))
        return result

    def sweep(self, prompts: list[str], lengths: list[int]) -> Diagnosis:
        if len(prompts) != 1 or isinstance(self.reference, Trace):
            raise OvdebugError("A sweep stretches one prompt, and needs a reference that can run: not a trace.")
        self._length(prompts[0])
        texts = [sweep.prompt_of_length(self.subject.export, prompts[0], n, self.chat_template) for n in lengths]
        texts = list(dict.fromkeys(texts))
        fitting = [text for text in texts if self._refusal(text) is None]
        trials, onset = (
            sweep.measure(self.subject, self._record(fitting, sweep.STEPS, "logits")) if fitting else ([], 0)
        )
        trials += [Trial(text, self._length(text), None, None, None, "capacity") for text in texts[len(fitting) :]]
        if fitting != texts and not (fitting and trials[onset].verdict == "the error jumps here"):
            onset = len(fitting)
        self.subject.release()
        return replace(self.diagnose([texts[onset]]), trials=tuple(trials))

    def _record(self, prompts: list[str], steps: int, what: str) -> list[Baseline]:
        assert not isinstance(self.reference, Trace)
        subject, longest = self.subject, max(prompts, key=len)
        if what == "layers":
            size = estimate_trace(subject.export, EVERY_LAYER, longest, self.chat_template, steps)
            if (message := size.checked(self.scratch / what)) and size.most > _LARGE_TRACE:
                subject.progress(message.rstrip("."))
        arguments = self.reference, subject.export, prompts, steps, self.chat_template, self.scratch / what
        return record_baselines(*arguments, subject.progress, layers=what == "layers")

    def _length(self, prompt: str) -> int:
        return len(encode_prompt(self.subject.export.tokenizer, prompt, self.chat_template))

    def _refusal(self, prompt: str) -> Diagnosis | None:
        finding = capacity.ask_before_running(self.subject, self._length(prompt))
        notes = ["Nothing else was checked, since the prompt does not fit."]
        return self._diagnosis(prompt, [finding], notes) if finding else None

    def _prompt_for(self, baseline: Baseline, prompts: list[str]) -> str:
        known = baseline.prompt
        if len(prompts) > 1 or not (prompts or known):
            raise OvdebugError(f"{baseline.trace.folder} is the answer to one prompt. Give that prompt, and no other.")
        prompt = prompts[0] if prompts else known or ""
        shorter, longer = sorted((prompt.strip(), (known or prompt).strip()), key=len)
        if shorter != longer and not (shorter in longer and is_templated(longer, self.subject.export)):
            raise OvdebugError(f"{baseline.trace.folder} was recorded for {known!r:.80}. Give that prompt, or none.")
        return prompt

    def _examine(self, prompt: str, baseline: Baseline) -> Diagnosis:
        subject = self.subject
        if is_npu(subject.device):
            room = max(npu_limits(subject.properties)[1] - len(baseline.prompt_ids), 1)
            baseline = (
                baseline if room >= len(baseline.tokens) else from_trace(baseline.trace, room, baseline.generation)
            )
        case = Case(subject, baseline, prompt, self.steps, self.chat_template)
        if isinstance(self.reference, Export) and self.reference.folder.samefile(subject.export.folder):
            case.notes.append(SELF_REFERENCE)
        if not subject.tappable:
            case.notes.append("The pipeline ran untapped for its tokens; logits and layers come from built-in ops.")
        for ask in QUESTIONS:
            case.findings += ask(case)
        if case.survey.in_pieces:
            case.notes.append("To bound memory, the layers were measured with the prompt read in pieces.")
        findings = sorted(case.findings, key=lambda finding: finding.rank)
        layer_details, (actual, expected) = details.layer_details(case), details.replies(case)
        if self.reproducer and (module := next((f.layer for f in findings if f.layer), None)):
            write_reproducer(case, module, self.reproducer)
            self.reproducer = None
        return replace(
            self._diagnosis(prompt, findings, case.notes),
            first_divergent_step=case.divergence,
            actual=actual,
            expected=expected,
            mean_kl=case.gap.kl,
            top1_agreement=case.gap.top1,
            steps=details.step_details(case),
            layers=layer_details,
        )

    def _diagnosis(self, prompt: str, findings: Sequence[Finding], notes: Sequence[str]) -> Diagnosis:
        subject = self.subject
        properties = subject.effective | ({"emulate": subject.emulate} if subject.emulate else {})
        sides = subject.export.name, reference_name(self.reference), subject.device, subject.backend
        return Diagnosis(
            *sides, prompt, tuple(findings), properties=properties, versions=versions(), notes=tuple(notes)
        )


def _merged(results: list[Diagnosis]) -> Diagnosis:
    """Show the prompt with the most important finding, and add what only the others found."""
    if len(results) == 1:
        return results[0]
    ordered = sorted(
        results,
        key=lambda one: (one.findings[0].rank if one.findings else len(Rank) + 1, one.first_divergent_step is None),
    )
    findings: dict[tuple[str, str | None, str | None], Finding] = {}
    for result in ordered:
        for finding in result.findings:
            source = () if result is ordered[0] else (f"Found with the prompt {result.prompt[:60]!r}.",)
            identity = finding.cause, finding.layer, finding.setting
            findings.setdefault(identity, replace(finding, evidence=(*finding.evidence, *source)))
    trials = [
        Trial(
            one.prompt,
            len(one.actual.prompt_ids) if one.actual else 0,
            one.first_divergent_step,
            one.mean_kl,
            one.top1_agreement,
            one.findings[0].cause if one.findings else "healthy",
        )
        for one in results
    ]
    notes = dict.fromkeys([*ordered[0].notes, *(note for one in results for note in one.notes if "reproducer" in note)])
    ranked = sorted(findings.values(), key=lambda finding: finding.rank)
    return replace(ordered[0], findings=tuple(ranked), trials=tuple(trials), notes=tuple(notes))
