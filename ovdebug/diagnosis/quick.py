"""The first half of a diagnosis: which calls are wrong, by their results and logits, and not yet why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto

from ovdebug.cases.folder import Entry, entries_of
from ovdebug.checks.coverage import CALL, Coverage, Missed
from ovdebug.diagnosis.calls.check import CallCheck
from ovdebug.diagnosis.code.adapters import AdapterCheck
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.search import crash_symptom
from ovdebug.diagnosis.steps.questions import open_check, question_of, text_examples
from ovdebug.diagnosis.steps.reply import FAR, WholeReply
from ovdebug.errors import BuildFailed, OvdebugError, gist
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Native, Setup, Workload
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.gap import TOLERABLE_LOSS
from ovdebug.kinds.judge import Answered, CallJudge
from ovdebug.kinds.staged.judge import StagedRequest
from ovdebug.kinds.symptoms import Broken, Crashed, OtherLogits, Promise, Raised, Sign, Symptom
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.requests import Request
from ovdebug.references.models import DIED, RUNNING, ExportReference
from ovdebug.references.reference import Reference
from ovdebug.subjects.subject import Observed, Subject
from ovdebug.text import first_difference
from ovdebug.tokens.logits import best_token

# A tokenizer and a template show in the prompt, so the reference need not answer at length.
_TEXT_STEPS = 4
# The tokens over which a mean KL is steady enough to be held to its limit.
_A_REPLY = 32
_OF_DRAWS = (Promise.DRAWABLE, Promise.DISTRIBUTION)


class Aspect(Flag):
    """What is compared: calls with the baseline, and its logits, ids and adapters with the reference."""

    CALLS = auto()
    LOGITS = auto()
    TEXT = auto()
    ADAPTERS = auto()


@dataclass(frozen=True)
class Unexplained:
    """A symptom whose cause was not looked for."""

    symptom: Symptom


@dataclass(frozen=True, eq=False)
class Failure:
    """`call` counts those that give a result. One that is not `in_the_result` has changed only logits so far."""

    call: int
    aspect: Aspect
    finding: Finding
    row: int = 0
    in_the_result: bool = True

    @classmethod
    def of(cls, request: Answered, aspect: Aspect, symptom: Symptom, in_the_result: bool = True) -> "Failure":
        return cls(request.call, aspect, _unexplained(symptom), request.row, in_the_result)

    @property
    def symptom(self) -> Symptom | None:
        return self.finding.facts.symptom if isinstance(self.finding.facts, Unexplained) else None

    @property
    def seen(self) -> object:
        return self.symptom.seen if self.symptom else self.finding.facts

    @property
    def broken(self) -> Broken | None:
        """The promise that it breaks, whatever the logits are."""
        seen = self.seen
        return seen if isinstance(seen, Broken) and seen.promise not in _OF_DRAWS else None

    @property
    def has_hung(self) -> bool:
        return isinstance(self.seen, Crashed) and self.seen.has_hung

    @property
    def kind(self) -> tuple[object, ...]:
        """What failures have in common that look alike."""
        if self.broken:
            return (self.broken.promise,)
        if isinstance(self.seen, Raised):
            return (gist(self.seen.error),)
        if self.symptom:
            return self.aspect, self.symptom.sign, self.has_hung
        return kind_of(self.finding)


@dataclass(eq=False)
class QuickCheck:
    """Makes a workload's calls once. Without a `reference`, that is the same IR on the CPU in f32."""

    lab: Lab
    judge: CallJudge
    setup: Setup
    workload: Workload
    reference: Reference | None = None
    failures: list[Failure] = field(default_factory=list)
    gaps: list[Coverage] = field(default_factory=list)
    asked: Sequence[Answered] = ()
    has_crashed: bool = False
    died_building: bool = False
    # The call that is being judged, to which a crash is put down.
    _call: int = 0

    def run(self, aspects: Aspect, only: int | None = None) -> "QuickCheck":
        """A crash ends it, and leaves the other calls without a verdict."""
        calls = CallCheck(self._subject(only), self.judge)
        try:
            calls.make()
            self.asked = calls.asked
            calls.subject = self._subject(only)
            wanted = [index for index, one in enumerate(calls.judged) if only in (None, one.call)]
            if Aspect.CALLS in aspects:
                self._of_calls(calls, wanted)
            if isinstance(self.judge, TextJudge):
                judged = (calls.judged[index] for index in wanted)
                sound = [x for x in judged if isinstance(x, Request) and x.answer and x.answer.tokens]
                self._of_the_baseline(self.judge.baseline, calls.subject, sound, aspects)
        except WorkerDied as death:
            if death.doing.startswith(RUNNING) and self.reference:
                raise OvdebugError(DIED.format(death.how)) from death
            call = self._call if self.asked else death.call or 0
            self.failures = [Failure(call, Aspect.CALLS, _unexplained(crash_symptom(death, death.call)))]
            self.has_crashed, self.died_building = True, not self.asked and death.call is None
        # Tokens that spell nothing were compared all the same.
        self.gaps += [one for one in calls.coverage if one.is_gap and one.reason != Missed.EMPTY]
        return self

    @property
    def raising(self) -> list[int]:
        """The calls in which GenAI has raised."""
        entries = self.entries()
        return [call for call, place in enumerate(self.workload.asking) if entries[place + 1].error]

    def entries(self) -> list[Entry]:
        """Return the run as a case has it: with each error, and each reply that was streamed."""
        entries = entries_of(self.setup, self.workload)
        for one in self.asked:
            entry, answer = entries[one.place + 1], one.answer if isinstance(one, Request) else None
            if error := one.outcome.error if isinstance(one, StagedRequest) else answer and answer.error:
                entries[one.place + 1] = replace(entry, error=error)
            elif answer and answer.streamed is not None:
                result = Native("DecodedResults", {"texts": [answer.text]})
                entries[one.place + 1] = replace(entry, result=result, streamed=answer.streamed)
        if any(one.has_hung for one in self.failures):
            entries[-1] = replace(entries[-1], finished=False, ending="hung")
        return entries

    def _subject(self, only: int | None) -> Subject:
        built, *entries = self.entries()
        numbered = tuple(entries[place] for place in self.workload.asking)
        observed = Observed(None, numbered, built, False, (), (), (), ())
        return Subject(self.judge.export.name, self.setup, self.workload, (*range(len(numbered)),), observed, only)

    def _of_calls(self, calls: CallCheck, wanted: Sequence[int]) -> None:
        # A closer look at a tie takes other builds, so the baseline's first serves every call.
        for request in (requests[index] for requests in (calls.asked, calls.judged) for index in wanted):
            self._call = request.call
            self.judge.symptom(request)
        for index in wanted:
            request, calls.findings = calls.asked[index], []
            self._call = request.call
            if problem := calls.check(index):
                self.failures.append(Failure.of(request, Aspect.CALLS, problem.symptom))
            self._add(request, Aspect.CALLS, calls.findings)

    def _of_the_baseline(self, baseline: Baseline, subject: Subject, sound: list[Request], aspects: Aspect) -> None:
        own = ExportReference(baseline.export)
        reference = self.reference or own
        if Aspect.TEXT in aspects:
            self._of_texts(baseline, subject, reference, [x for x in sound if not isinstance(x.prompt, list)])
        if Aspect.LOGITS in aspects:
            # The weights' rounding would hide a fault of the logits.
            self._of_logits(baseline, own if baseline.needs.is_rounded else reference, sound)
        if Aspect.ADAPTERS in aspects:
            for request in {digest(one.adapters): one for one in sound[::-1] if one.adapters}.values():
                assert request.answer and request.answer.tokens
                self._call, check = request.call, AdapterCheck(baseline, own, None, request, request.answer.tokens)
                self._add(request, Aspect.ADAPTERS, check.ask())
                self.gaps += [one.at(request.call) for one in check.coverage if one.is_gap]

    def _of_texts(self, baseline: Baseline, subject: Subject, reference: Reference, asked: list[Request]) -> None:
        questions = [question_of(baseline, subject, one, _TEXT_STEPS) for one in asked]
        examples = text_examples(baseline, reference, questions, False, False)
        for request, question, example in zip(asked, questions, examples, strict=True):
            self._call = request.call
            own = None if any(one.call == request.call for one in self.failures) else request
            check = open_check(baseline, subject, question, example, reference, own, request.settings)
            self._add(request, Aspect.TEXT, check.findings)

    def _of_logits(self, baseline: Baseline, reference: Reference, asked: list[Request]) -> None:
        followed = [*self._followed(baseline, reference, asked)]
        steps = sum(len(check.outputs) for _, check in followed)
        is_costly = sum(check.gap.loss * len(check.outputs) for _, check in followed) >= TOLERABLE_LOSS * steps
        for reply, check in followed:
            self._call = reply.request.call
            try:
                found = reply.first_error(check, reply.example.reference)
            except BuildFailed as error:
                self.gaps.append(Coverage.of(CALL, Missed.NOT_IN_F32, error=str(error)).at(self._call))
                continue
            if found and (is_costly or not _is_slight(check, found[0])):
                example, (setup, step) = reply.example, found
                ours = example.measure(self.lab, setup, FOLLOWING)[0]
                parted = first_difference(*([*map(best_token, rows)] for rows in (ours, example.logits)))
                symptom = Symptom(Sign.WRONG, OtherLogits(str(example.gap(ours))), max(step, parted or 0))
                self.failures.append(Failure.of(reply.request, Aspect.LOGITS, symptom, parted is not None))

    def _followed(
        self, baseline: Baseline, reference: Reference, asked: list[Request]
    ) -> Iterator[tuple[WholeReply, ModelCheck]]:
        """Each build reads all replies in turn."""
        replies = []
        for request in asked:
            assert request.answer and request.answer.tokens
            self._call, tokens = request.call, request.answer.tokens
            workload = Workload.of("generate", inputs=baseline.ids(request), at_once=True)
            example = TextExample.read(reference.record(self.lab, workload, (), tokens), len(tokens), baseline.needs)
            replies.append(WholeReply(baseline, reference, request, replace(example, tokens=tokens), None))
        self.lab.stop_original()
        for reply in replies:
            self._call, example, setup = reply.request.call, reply.example, baseline.follower
            outputs, run = example.measure(self.lab, setup, FOLLOWING)
            yield (
                reply,
                ModelCheck(lab=self.lab, subject=setup, example=example, reference=reference, outputs=outputs, run=run),
            )

    def _add(self, request: Answered, aspect: Aspect, findings: Sequence[Finding]) -> None:
        self.failures += [Failure(request.call, aspect, one, request.row) for one in findings if not one.expected]


def _is_slight(check: ModelCheck, wrong: Setup) -> bool:
    """Whether it is right in f32, and rounding costs too much only since the reply is so short."""
    gap, is_rounding = check.gap, check.exact not in (None, wrong)
    return (
        is_rounding and gap.worst <= FAR * check.allowance and gap.loss * len(check.outputs) < TOLERABLE_LOSS * _A_REPLY
    )


def kind_of(finding: Finding) -> tuple[object, ...]:
    """Return what the findings of one fault have in common, whatever the prompt is."""
    seen = getattr(getattr(finding.facts, "symptom", None), "seen", finding.facts)
    marks = (getattr(seen, name, None) for name in ("promise", "has_hung", "pattern"))
    return *finding.identity, type(seen) if finding.cause == "unknown" else None, *marks


def _unexplained(symptom: Symptom) -> Finding:
    return Finding("crash" if symptom.sign == Sign.CRASH else "unknown", Unexplained(symptom), rank=Rank.SYMPTOM)
