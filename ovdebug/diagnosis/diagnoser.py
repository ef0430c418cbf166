"""The one way through a diagnosis: a subject's calls against its baseline, and that against the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovdebug.checks.coverage import CALL, MODEL, Coverage, Missed, completed
from ovdebug.diagnosis import compiling
from ovdebug.diagnosis.calls.check import CallCheck
from ovdebug.diagnosis.calls.problem import Problem
from ovdebug.diagnosis.code import tokenizer_release
from ovdebug.diagnosis.elsewhere.loops import LoopCheck
from ovdebug.diagnosis.elsewhere.pasted import PastedCheck
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.merging import merged
from ovdebug.diagnosis.model.examining import Reproduce
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.diagnosis.steps.plain import PlainSteps
from ovdebug.diagnosis.steps.staged import StagedSteps
from ovdebug.diagnosis.steps.steps import Examined, Question, Sample, Steps
from ovdebug.diagnosis.steps.text import TextSteps
from ovdebug.diagnosis.tolerating import tolerating
from ovdebug.errors import BuildFailed, OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import IR, OPTIMUM, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.judge import BACKEND, CallJudge
from ovdebug.kinds.plain.kind import PlainJudge
from ovdebug.kinds.registry import KINDS
from ovdebug.kinds.staged.judge import StagedJudge
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.models.gguf import is_gguf
from ovdebug.models.origins import original_of
from ovdebug.references.models import DIED, RUNNING, ExportReference
from ovdebug.references.opening import reference_of
from ovdebug.references.reference import Reference
from ovdebug.releases.release import Release, loaded, name_of
from ovdebug.runners.devices import is_npu
from ovdebug.shell import command_line
from ovdebug.subjects.replies import Looped, Pasted
from ovdebug.subjects.subject import Subject
from ovdebug.traces.recorder import versions

_STEPS: dict[type, type[Steps[Any]]] = {TextJudge: TextSteps, PlainJudge: PlainSteps, StagedJudge: StagedSteps}
_CHECKS: dict[type, type[CallCheck]] = {Looped: LoopCheck, Pasted: PastedCheck}
_KEPT = "It all ran in this process, which a crash would end: a worker takes paths, but not GenAI's loaded objects."


@dataclass(frozen=True)
class WorkerCrashed:
    """In a run that is not the user's calls, for which there is a search."""

    doing: str
    how: str
    step: int | None
    last_words: tuple[str, ...]


@dataclass(eq=False)
class Diagnoser:
    """What has been found stays here, so that a crash still leaves a report. `limit` is the user's, on a reply."""

    lab: Lab
    # None is the original model where a subject's name tells it, and else the subject's own.
    reference: Reference | None
    limit: int | None
    portable: bool = False
    reproduce: Reproduce | None = None
    max_kl: float | None = None
    thorough: bool = False
    results: list[Diagnosis] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    # What each subject was compared with and judged by, and what each result is of.
    opened: list[Steps[Any]] = field(default_factory=list)
    samples: list[tuple[Diagnosis, Sample]] = field(default_factory=list)
    subjects: list[Subject] = field(default_factory=list)
    _blank: Diagnosis = field(init=False)
    _versions: dict[str, str] = field(default_factory=dict)

    def diagnose(self, subjects: Sequence[Subject]) -> None:
        self.subjects += subjects
        if self.reference and (count := len({subject.setup.model for subject in subjects})) > 1:
            raise OvdebugError(f"The case has {count} models, and a reference is for one. Choose a call with --call.")
        for subject in subjects:
            entries = subject.observed.entries if subject.observed else ()
            self.lab.patience.ends_hangs |= any(one.ending == "hung" for one in entries)
            self._blank = Diagnosis(subject.name, "none was reached", subject.setup.device, versions=versions())
            known = len(self.results)
            try:
                if steps := self._open(subject):
                    self._examine(steps)
            except WorkerDied as death:
                reference = self.opened[-1].reference if self.opened else None
                if death.doing.startswith(RUNNING) and reference and not reference.is_model(subject.setup.model):
                    self.coverage.append(Coverage.of(MODEL, Missed.FAILED, error=DIED.format(death.how)))
                    return
                facts = WorkerCrashed(death.doing, death.how, death.step, tuple(death.last_words))
                self.results.append(self._with(Finding("crash", facts)))
                return
            finally:
                self.results[known:] = [_built_by(subject, one) for one in self.results[known:]]

    def result(self, ended: Missed | None = None) -> Diagnosis:
        """What no check has spoken for is missed, so nothing passes by giving nothing, or that has `ended` early."""
        result, lab = merged(self.results or [self._blank]), self.lab
        expected = [
            (number, step)
            for subject in self.subjects
            for call, number in enumerate(subject.numbers)
            if subject.wants(call)
            for step in (CALL, *(one.name for one in KINDS[subject.setup.kind].steps))
        ]
        lacking = Missed.NOT_REACHED if all(one.expected for one in result.findings) else Missed.AFTER_FAULT
        coverage = completed([*self.coverage, *([Coverage(MODEL, ended)] if ended else [])], expected, ended or lacking)
        remarks = dict.fromkeys([*result.remarks, *lab.warnings, *([_KEPT] if lab.kept else [])])
        result = replace(result, coverage=coverage, remarks=tuple(remarks))
        if any(subject.observed for subject in self.subjects):
            is_judged = (Missed.NOT_REPLAYED, Missed.AFTER_FAULT, Missed.NOT_REACHED, ended)
            calls = {one.call for one in coverage if one.step == CALL and one.reason not in is_judged} - {None}
            result = replace(result, calls_checked=len(calls))
        release = self.subjects[0].setup.release if self.subjects else None
        return result if release is None else self._under(release, result)

    def _open(self, subject: Subject) -> Steps[Any] | None:
        """Return None where the tokenizer is found to crash this release."""
        lab, setup = self.lab, subject.setup
        if setup.release and lab.kept:
            raise OvdebugError(
                "GenAI's loaded objects cannot go to another release. Give paths, or capture the script."
            )
        if setup.release:
            self._versions = lab.compute("Starting", _versions, Setup(IR, "", release=setup.release))
        reference = self.reference or self._original(subject)
        if reference:
            reference.expect(lab, setup)
        try:
            judge: CallJudge = KINDS[setup.kind].open(lab, setup, subject.name, self.portable)
        except WorkerDied as death:
            if (finding := tokenizer_release.ask(lab, setup, death)) is None:
                raise
            self.results.append(self._with(finding))
            return None
        reference = reference or ExportReference(judge.export)
        self._blank = replace(self._blank, reference=reference.description)
        options = self.limit, self._blank, self.reproduce, self.thorough
        steps = _STEPS[type(judge)](lab, subject, judge, reference, *options)
        self.results += steps.start()
        self._blank = steps.blank
        replies = subject.observed.replies if subject.observed else ()
        steps.calls = (_CHECKS[type(replies[0])] if replies else CallCheck)(steps.subject, judge)
        self.opened.append(steps)
        return steps

    def _original(self, subject: Subject) -> Reference | None:
        """Return the original model that a subject's name tells, or that its files do if it is on this machine."""
        if subject.original:
            return reference_of(subject.original)
        path = Path(subject.setup.model)
        folder = path if path.is_dir() else path.parent
        is_named = subject.setup.kind != IR and not is_gguf(path)
        if not (is_named and (original := original_of(folder))):
            return None
        named = f"The export's {original.file} names {original.name} as its original"
        if original.folder is None:
            flag = command_line(["--reference", original.name])
            self.lab.warnings.append(f"{named}. To check the export against it, add {flag}")
            return None
        self.lab.warnings.append(f"{named}, and that is on this machine, so it is the reference.")
        return reference_of(original.folder)

    def _examine(self, steps: Steps[Any]) -> None:
        """Of a case, stop at the first call that is wrong."""
        subject = steps.subject
        if not (subject.numbers or subject.observed):
            return
        calls = steps.calls
        try:
            if steps.answer:
                calls.ask_of_the_script()
                self.results.append(steps.answer)
                self.coverage += steps.answer.coverage
                return
            if not self._makes_calls(steps):
                return
            questions, problems = self._judge_calls(steps)
            self._tell_of_calls(steps, [*problems.values()])
            for examined in steps.examine(questions, problems):
                self._add(steps, examined, problems.pop(examined.question[0], None))
                if subject.observed and not problems and any(one.is_decisive for one in self.results[-1].findings):
                    break
        finally:
            self.results += map(self._with, calls.findings)
            self.coverage += calls.coverage
            self.lab.warnings += calls.remarks

    def _tell_of_calls(self, steps: Steps[Any], problems: Sequence[Problem]) -> None:
        found = [one for one in steps.calls.findings if not one.expected]
        for finding in found:
            self.lab.tell(f"Calls: {finding.summary}.")
        for problem in problems:
            self.lab.tell(f"Calls: number {steps.subject.numbers[problem.request.call]} is wrong. Its cause is next.")
        is_whole = not any(one.is_gap for one in steps.calls.coverage)
        if is_whole and not (found or problems) and steps.subject.setup.kind != IR:
            self.lab.tell("Calls: they agree with the same model with every optional feature off.")

    def _makes_calls(self, steps: Steps[Any]) -> bool:
        """Return False where the process dies in them, or an NPU's model cannot be built."""
        subject = steps.subject
        try:
            found = steps.calls.run()
        except BuildFailed as error:
            if not is_npu(subject.setup.device):
                raise
            if isinstance(
                why := compiling.explain(self.lab, steps.judge, subject.setup, subject.workload, error), Coverage
            ):
                self.coverage += map(why.at, subject.numbers or [None])
                return False
            found = why
        self.results += [self._with(found)] if found else []
        return found is None

    def _judge_calls(self, steps: Steps[Any]) -> tuple[list[Question], dict[int, Problem]]:
        """Return the questions to put to the reference, and the first problem of each that has one."""
        subject, calls, by_key = steps.subject, steps.calls, dict[str, list[int]]()
        for index in (index for index, one in enumerate(calls.judged) if subject.wants(one.call)):
            by_key.setdefault(steps.key(index), []).append(index)
        firsts = {index: question[0] for question in steps.prepare([*by_key.values()]) for index in question}
        problems, last = dict[int, Problem](), len(calls.judged)
        for index in sorted(firsts):
            if firsts[index] not in problems and (problem := calls.check(index)):
                problems[firsts[index]] = problem
                if subject.observed:
                    last = index
                    break
        return [[index for index in one if index <= last] for one in by_key.values() if one[0] <= last], problems

    def _add(self, steps: Steps[Any], examined: Examined, problem: Problem | None) -> None:
        subject, result = steps.subject, tolerating(examined.result, self.max_kl)
        calls = dict.fromkeys(steps.calls.judged[index].call for index in examined.question)
        first = steps.calls.judged[examined.question[0]]
        self.coverage += [one.at(subject.numbers[own]) for own in calls for one in result.coverage]
        findings = [steps.calls.placed(one, first) for one in result.findings]
        result = replace(result, findings=tuple(findings), call=subject.call_in_case(first.call))
        if problem and examined.explains:
            self.coverage.append(Coverage.of(CALL, Missed.EXPLAINED_BY_MODEL).at(subject.numbers[problem.request.call]))
        elif problem:
            result, finding = steps.shown_with(result, steps.calls.explain(problem), problem)
            findings = sorted((finding, *result.findings), key=lambda one: one.rank)
            result = replace(result, findings=tuple(findings), call=findings[0].call)
        self.results.append(result)
        self.samples += [(result, examined.sample)] if examined.sample else []

    def _with(self, finding: Finding) -> Diagnosis:
        return replace(self._blank, findings=(finding,), call=finding.call)

    def _under(self, release: Release, result: Diagnosis) -> Diagnosis:
        trusted = self.lab.trusted.name if self.lab.trusted else name_of(loaded())
        is_ir = all(one.reference.export for one in self.opened)
        theirs = {key: value for key, value in result.versions.items() if not key.startswith("openvino")}
        reference = result.reference + f", with OpenVINO {trusted}" * is_ir
        return replace(result, release=release.name, reference=reference, versions=theirs | self._versions)


def _built_by(subject: Subject, result: Diagnosis) -> Diagnosis:
    """Give the findings what the user's Python builds. GenAI only stands in for a loop, and a pasted reply has none."""
    setup: Setup | None = subject.setup
    if reply := next(iter(subject.observed.replies if subject.observed else ()), None):
        own = subject.setup.changed(**{BACKEND: None})
        setup = replace(own, kind=IR if reply.settings is None else OPTIMUM) if isinstance(reply, Looped) else None
    return replace(result, findings=tuple(replace(one, setup=setup) for one in result.findings))


def _versions(bench: Bench, setup: Setup) -> dict[str, str]:
    return versions()
