"""One run of `diagnose`, from its arguments to its result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovdebug.cases.folder import read_case
from ovdebug.diagnosis.bundles.sending import Sent
from ovdebug.diagnosis.calls.padding import ask_of_batching
from ovdebug.diagnosis.code import tokenizer_release
from ovdebug.diagnosis.findings import Diagnosis, Finding, Rank, Trial
from ovdebug.diagnosis.merging import concluded, merged
from ovdebug.diagnosis.model.examining import Ladder
from ovdebug.diagnosis.outputs.bug_report import Reporter
from ovdebug.diagnosis.plain import diagnose_plain, plain_inputs
from ovdebug.diagnosis.stages.diagnoser import StagedDiagnoser
from ovdebug.diagnosis.stages.subjects import StagedSubject
from ovdebug.diagnosis.subjects import TextSubject, as_prompts, case_subjects, describe_properties, prompt_workload
from ovdebug.diagnosis.sweep import stretch
from ovdebug.diagnosis.text import TextDiagnoser
from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import IR, Setup, Workload
from ovdebug.experiments.describing import Describer
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.references import expect_reference
from ovdebug.files import StrPath
from ovdebug.graph.ir import Graph
from ovdebug.kinds.staged.data import Given
from ovdebug.kinds.text.baseline import open_baseline
from ovdebug.kinds.text.requests import requests
from ovdebug.models.exports import Export, find_export
from ovdebug.models.gguf import is_gguf
from ovdebug.models.pipelines import EMBEDDING, RERANK, TEXT, pipeline_of, refuse_settings
from ovdebug.models.references import Source, describe_reference, resolve_reference
from ovdebug.releases.release import Release, loaded, name_of
from ovdebug.runners.devices import check_device
from ovdebug.runners.prompts import STEPS, check_generation
from ovdebug.runners.request import check_emulation
from ovdebug.tokens.chat import Chat
from ovdebug.traces.recorder import versions
from ovdebug.traces.trace import Trace

_KEPT = "It all ran in this process, which a crash would end: a worker takes paths, but not GenAI's loaded objects."


class Job:
    """What has been found stays here, so that a crash still leaves a report."""

    def __init__(
        self,
        lab: Lab,
        model: Export | StrPath,
        reference: Trace | Export | StrPath | None,
        steps: int | None,
        portable: bool,
        reporter: Reporter | None,
        release: Release | None,
    ) -> None:
        self._lab, self._model, self._portable, self._release = lab, model, portable, release
        self._reference = None if reference is None else resolve_reference(reference)
        # Unless told how far to go, go as far as a trace does.
        recorded = self._reference.steps[-1] + 1 if isinstance(self._reference, Trace) else STEPS
        self._steps = min(recorded, STEPS) if steps is None else steps
        self._ladder = Ladder(reporter)
        self._describe = Describer(lab.kept)
        name = model.name if isinstance(model, Export) else str(model)
        self._blank = Diagnosis(name, "none was reached", "", None, "", (), versions=versions())
        self._results: list[Diagnosis] = []
        self._unchecked: list[str] = []
        self._versions: dict[str, str] = {}
        self._trials: list[Trial] = []
        self._calls_checked: int | None = None
        # What each of the results is of, by its call and its prompt. None is for whatever was begun last.
        self._sent: dict[tuple[int | None, str] | None, Sent] = {}
        # Every subject so far, by its IR.
        self._subjects: list[tuple[str, TextSubject | Sent]] = []
        self.staged: list[StagedSubject] = []
        self.for_a_bundle = False

    def setup(
        self,
        device: str | None,
        properties: Mapping[str, Any],
        emulate: str | None,
        weights: str | None,
        given: Given | None,
    ) -> Setup:
        """Return the setup of a model that is not a case. With nothing `given`, it is run as a plain IR.

        A GGUF file is left for the worker to convert.
        """
        model, device, kind = self._model, check_device(device or "CPU", properties), TEXT
        plain = describe_properties(self._describe, properties, device)
        emulate = check_emulation(emulate, device, self._release)
        if not isinstance(model, Export) and is_gguf(Path(model)) and Path(model).is_file() and weights is None:
            path = Path(model)
        else:
            export = find_export(model, weights, self._lab.progress)
            kind = TEXT if given is None else pipeline_of(export, bool(given.documents))
            path = export.xml if kind == TEXT else export.folder
            self._reference = self._reference or (Source(export.hub_id) if export.hub_id else None)
        if kind not in (EMBEDDING, RERANK):
            refuse_settings(self._blank.model, plain)
        self._blank = replace(self._blank, device=device)
        return Setup(kind, str(path.absolute()), device, plain, emulate, self._release)

    def prompts(self, prompt: Any, system: str | None, messages: Any) -> list[str | Chat]:
        """Without a prompt, a trace brings its own."""
        known = self._reference.run.prompt if isinstance(self._reference, Trace) else None
        return as_prompts(prompt, system, messages) or as_prompts(
            known if isinstance(known, str) else None, system, None
        )

    def settings(self, generation: Mapping[str, Any] | None, chat_template: bool) -> dict[str, Any]:
        given = self._describe(check_generation(generation or {}))
        return {"apply_chat_template": chat_template, **given, "max_new_tokens": self._steps}

    def of_case(
        self,
        device: str | None,
        properties: Mapping[str, Any],
        emulate: str | None,
        moved: StrPath | None,
        call: int | None,
    ) -> None:
        overrides = device, describe_properties(self._describe, properties, device or ""), emulate
        case, model = read_case(Path(str(self._model))), Path(moved) if moved else None
        subjects, self._unchecked = case_subjects(case, model, *overrides, call, self._release)
        if self._reference is not None and (count := len({subject.setup.model for subject in subjects})) > 1:
            raise OvdebugError(f"The case has {count} models, and a reference is for one. Choose a call with --call.")
        self._calls_checked = 0
        for subject in subjects:
            if isinstance(subject, StagedSubject):
                self._blank = replace(self._blank, model=subject.setup.model)
                self._calls_checked += self.of_stages(subject)
                continue
            if (diagnoser := self._diagnoser(subject.setup, subject.setup.model, case.folder)) is None:
                continue
            self._diagnose(diagnoser, subject, case.folder)
            self._calls_checked += len(diagnoser.checked)

    def of_prompts(
        self, setup: Setup, prompts: list[str | Chat], batch: bool, settings: dict[str, Any], sweep: Sequence[int]
    ) -> None:
        if not prompts:
            raise OvdebugError("There is no prompt. Give one with -p, a file of them with --prompts, or --input.")
        if sweep and len(prompts) > 1:
            raise OvdebugError("A sweep stretches one prompt. Leave the others out.")
        if batch and (len(prompts) < 2 or not all(isinstance(one, str) for one in prompts)):
            raise OvdebugError("A batch needs two prompts or more, and LLMPipeline takes none of conversations.")
        if (diagnoser := self._diagnoser(setup, self._blank.model, None)) is None:
            return
        baseline = diagnoser.baseline
        lone = [requests(setup, prompt_workload(setup, [one], settings), baseline.own, [])[0] for one in prompts]
        if sweep:
            text, self._trials = stretch(baseline, diagnoser.reference, lone[0], sorted({*sweep}))
            prompts, lone = [text], [replace(lone[0], prompt=text)]
        refusals = [diagnoser.refusal(request) for request in lone]
        if fitting := [prompt for prompt, refusal in zip(prompts, refusals, strict=True) if refusal is None]:
            workload = prompt_workload(setup, [fitting] if batch else fitting, settings)
            self._diagnose(diagnoser, TextSubject(setup, workload), workload)
        self._results += filter(None, refusals)
        if not (batch or any(refusals)) and (finding := ask_of_batching(baseline, lone)):
            self._results.append(replace(self._blank, findings=(finding,)))

    def of_stages(self, subject: StagedSubject) -> int:
        """Return how many calls were checked."""
        if self.for_a_bundle:
            raise OvdebugError(f"A bundle holds a text model or one IR, not a {subject.setup.kind}. Send its case.")
        self._blank = replace(self._blank, device=subject.setup.device)
        self._begin(Sent(subject.setup, subject.setup.model))
        self.staged.append(subject)
        lists = self._results, self._unchecked
        diagnoser = StagedDiagnoser(self._lab, subject, self._reference, self._steps, self._ladder, self._blank, *lists)
        self._blank = diagnoser.blank
        diagnoser.diagnose()
        return diagnoser.checked

    def of_inputs(self, setup: Setup, inputs: Mapping[str, Any]) -> None:
        if is_gguf(Path(setup.model)):
            raise OvdebugError("--input runs an IR, not a GGUF file. Give a prompt with -p.")
        reference = self._reference or replace(find_export(Path(setup.model)), name=self._blank.model)
        self._blank = replace(self._blank, reference=describe_reference(reference))
        setup, graph = replace(setup, kind=IR), Graph.read(Path(setup.model))
        feed = plain_inputs(graph, inputs)
        self._begin(sent := Sent(setup, setup.model, inputs=feed))
        self._subjects.append((sent.model, sent))
        self._results.append(diagnose_plain(self._lab, setup, graph, reference, feed, self._ladder, self._blank))

    def again(self, model: str, edited: Path) -> Diagnosis:
        """Put all that was asked of one IR, or of a folder of several, to an edited copy of it."""
        job = Job(self._lab, edited, None, self._steps, self._portable, None, self._release)
        job._reference, job._blank = self._reference or find_export(Path(model)), self._blank
        try:
            for staged in (one for one in self.staged if one.setup.model == model):
                job.of_stages(replace(staged, setup=replace(staged.setup, model=str(edited)), is_exact=False))
            for subject in (subject for own, subject in self._subjects if own == model):
                setup = replace(subject.setup, model=str(edited))
                if isinstance(subject, Sent):
                    job.of_inputs(setup, subject.inputs or {})
                elif diagnoser := job._diagnoser(setup, str(edited), None):
                    diagnoser.diagnose(replace(subject, setup=setup, is_exact=False))
        except WorkerDied as death:
            job.note_crash(death)
        return job.result(partial=True)

    def sent(self, finding: Finding) -> Sent:
        """Return what a finding of this job's result is of."""
        same = (one for one in self._results if any(other.fix == finding.fix for other in one.findings))
        result = next((one for one in same if one.call == finding.call), self._results[0])
        return replace(self._sent.get((result.call, result.prompt), self._sent[None]), reply=result.expected)

    def note_crash(self, death: WorkerDied) -> None:
        """Of a run that is not the user's calls, for which there is a search."""
        step = "" if death.step is None else f", at step {death.step}"
        evidence = (f"The worker died of {death.how}{step}.", *(f"It printed: {line}" for line in death.last_words))
        advice = "Check the model's files and the free memory. If it happens again, report it with `ovdebug env`."
        finding = Finding("crash", f"the process crashes: {death.doing[0].lower()}{death.doing[1:]}", evidence, advice)
        self._results.append(replace(self._blank, findings=(finding,)))
        self._unchecked.append("Nothing after the crash was checked.")

    def result(self, partial: bool) -> Diagnosis:
        """Conclude, and write the report that was asked for."""
        result, reporter = self._concluded(partial), self._ladder.reporter
        return replace(result, notes=(*result.notes, *reporter.report(result, self._release))) if reporter else result

    def _concluded(self, partial: bool) -> Diagnosis:
        result, lab = concluded(merged(self._results), self._unchecked, partial), self._lab
        notes = dict.fromkeys([*result.notes, *lab.warnings, *([_KEPT] if lab.kept else [])])
        trials = tuple(self._trials) or result.trials
        result = replace(result, notes=tuple(notes), trials=trials, calls_checked=self._calls_checked)
        if self._release is None:
            return result
        trusted = lab.trusted.name if lab.trusted else name_of(loaded())
        is_ir = self._reference is None or isinstance(self._reference, Export)
        theirs = {key: value for key, value in result.versions.items() if not key.startswith("openvino")}
        return replace(
            result,
            release=self._release.name,
            reference=result.reference + f", under {trusted}" * is_ir,
            versions=theirs | self._versions,
        )

    def shown(self, result: Diagnosis) -> Sent:
        """Return what a result of this job is of. Where no call is wrong, the longest prompt has most to show."""
        if result.actual is None or all(one.rank >= Rank.COMPRESSION for one in result.findings):
            result = max(self._results, key=lambda one: len(one.actual.prompt_ids) if one.actual else 0)
        return replace(self._sent.get((result.call, result.prompt), self._sent[None]), reply=result.actual)

    def _begin(self, sent: Sent) -> None:
        self._sent[None] = sent
        if self._release and self._lab.kept:
            raise OvdebugError(
                "GenAI's loaded objects cannot go to another release. Give paths, or capture the script."
            )
        if self._release:
            self._versions = self._lab.compute("Starting", _versions, Setup(IR, "", release=sent.setup.release))

    def _diagnoser(self, setup: Setup, name: str, case: Path | None) -> TextDiagnoser | None:
        """Return None where the tokenizer is found to crash this release."""
        self._blank = replace(self._blank, model=name, device=setup.device)
        self._begin(
            Sent(setup, setup.model if is_gguf(Path(setup.model)) else str(find_export(Path(setup.model)).xml), case)
        )
        expect_reference(self._lab, self._reference, Path(setup.model))
        try:
            baseline = open_baseline(self._lab, setup, name, self._portable)
        except WorkerDied as death:
            if (finding := tokenizer_release.ask(self._lab, setup, death)) is None:
                raise
            self._results.append(replace(self._blank, findings=(finding,)))
            self._unchecked.append("Nothing else was checked, since the tokenizer does not load.")
            return None
        reference = self._reference or baseline.export
        diagnoser = TextDiagnoser(baseline, reference, self._steps, self._ladder, self._results, self._unchecked)
        self._blank = diagnoser.blank()
        return diagnoser

    def _diagnose(self, diagnoser: TextDiagnoser, subject: TextSubject, calls: Path | Workload) -> None:
        self._sent[None] = sent = Sent(subject.setup, diagnoser.baseline.pipeline.model, calls)
        self._subjects.append((sent.model, subject))
        diagnoser.diagnose(subject)
        self._sent |= {key: replace(sent, request=request) for key, request in diagnoser.shown.items()}


def _versions(bench: Bench, setup: Setup) -> dict[str, str]:
    return versions()
