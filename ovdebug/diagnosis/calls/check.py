"""Making the user's calls, and judging each against the baseline and against what the script got."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ovdebug.cases.keywords import IgnoredKeyword
from ovdebug.checks.coverage import CALL, Compared, Coverage, Missed, Reason
from ovdebug.diagnosis.calls.search import Problem, crash_symptom, search
from ovdebug.diagnosis.findings import Finding, InF32, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.kinds.judge import Answered, Attempt, CallJudge
from ovdebug.kinds.symptoms import OtherResult, OtherToken, Raised, Sign, Symptom
from ovdebug.runners.devices import is_gpu
from ovdebug.subjects.subject import Subject


@dataclass(frozen=True)
class ScriptDiffers:
    """The script's call and its replay went differently. Either the replay `has_failed`, or the script has `seen`."""

    seen: Symptom
    has_failed: bool
    omitted: tuple[str, ...]


@dataclass(frozen=True)
class ScriptDied:
    pass


@dataclass(eq=False)
class CallCheck:
    """`asked` are the requests as the user made them, and `judged` the same without what is random or lossy."""

    subject: Subject
    judge: CallJudge
    asked: Sequence[Answered] = ()
    judged: Sequence[Answered] = ()
    # What each request that was judged shows, by its index.
    symptoms: dict[int, Symptom | None] = field(default_factory=dict)
    # Those that need no search.
    findings: list[Finding] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    _same_history: bool = True

    def run(self) -> Finding | None:
        """Make the calls. Return a finding only if the process dies in them."""
        subject, judge = self.subject, self.judge
        self._setup, self._workload = subject.setup, subject.workload
        try:
            self.asked = self.judged = judge.make("Running your calls", self._setup, self._workload)
            self._setup, self._workload, lossy = judge.comparable(self._setup, self._workload, self.asked)
            if any(not one.checked or one.reason != Compared.WHOLE for one in lossy):
                self.judged = judge.make("Running your calls without sampling", self._setup, self._workload)
        except WorkerDied as death:
            call = None if death.call is None else subject.numbers[death.call]
            attempt, request = judge.unanswered(self._setup, self._workload, death.call or 0)
            finding = self.explain(Problem(judge, attempt, request, crash_symptom(death, call)))
            return finding if death.call is not None else replace(finding, call=None)
        self.coverage += [one.at(subject.numbers[one.call or 0]) for one in lossy if subject.wants(one.call or 0)]
        self._ask_of_the_script()
        return None

    def check(self, index: int) -> Problem | None:
        """Judge one request. Return a fault that is still to be explained."""
        request, judge = self.judged[index], self.judge
        symptom = self.symptoms[index] = judge.symptom(request)
        self._note(request, Compared.WHOLE, against="the baseline: the same model with every optional feature off")
        problem = None
        if symptom is None:
            problem = self._outside_the_chat(index)
        elif symptom.sign == Sign.UNJUDGED:
            self._note(request, Missed.UNJUDGED, why=symptom.seen)
        elif symptom.sign == Sign.TIE or symptom.may_be_routing:
            problem = self._look_closer(index, symptom)
        elif finding := self._of_error(request, symptom):
            self._found(request, finding)
            return None
        else:
            problem = Problem(judge, self._attempt(request), request, symptom)
        if problem is None:
            self._against_script(index)
            if self.asked[index].is_empty:
                self._note(request, Missed.EMPTY)
        return problem

    def explain(self, problem: Problem) -> Finding:
        finding = self.placed(search(problem, self.subject.numbers.__getitem__), problem.request)
        return finding.adding(InF32()) if problem.is_in_f32 else finding

    def placed(self, finding: Finding, request: Answered) -> Finding:
        """Give a finding its call's number, and its line in the script if the script is at fault."""
        call, observed = self.subject.call_in_case(request.call), self.subject.observed
        is_own = observed and call is not None and finding.origin == "application"
        return replace(finding, call=call, line=observed.entries[request.call].line if observed and is_own else None)

    def _of_error(self, request: Answered, symptom: Symptom) -> Finding | None:
        """Return a finding for an error that needs no search."""
        if not isinstance(symptom.seen, Raised):
            return None
        if (observed := self.subject.observed) and observed.is_exact:
            entry = observed.entries[request.call]
            if entry.finished and not entry.error and entry.method != "add_request":
                return Finding("unknown", ScriptDiffers(symptom, True, observed.omitted), rank=Rank.SYMPTOM)
        if symptom.seen.is_invalid:
            return _of_settings(symptom.seen)
        return None

    def _outside_the_chat(self, index: int) -> Problem | None:
        if (found := self.judge.outside_the_chat(self.asked[index])) is None:
            return None
        symptom = self.judge.symptom(found[1])
        return Problem(self.judge, *found, symptom) if symptom and symptom.sign == Sign.WRONG else None

    def _look_closer(self, index: int, symptom: Symptom) -> Problem | None:
        """What rounding has made is gone in f32, where limits are tight. A small fault is not."""
        request, seen = self.judged[index], symptom.seen
        try:
            if self._uncached and self.judge.symptom(self._uncached[index]) is None:
                return Problem(self.judge, self._attempt(request), request, symptom)
            closer = self._in_f32 and self._in_f32[0].symptom(self._in_f32[2][index])
        except WorkerDied:
            raise
        except OvdebugError as error:
            self._note(request, Missed.NOT_IN_F32, error=str(error))
            return None
        if self._in_f32 and closer and closer.sign in (Sign.WRONG, Sign.SHORT):
            judge, whole, requests = self._in_f32
            return Problem(judge, replace(self._attempt(request), setup=whole.setup), requests[index], closer, True)
        if closer and closer.sign != Sign.TIE:
            self._note(request, Missed.NOT_IN_F32, error=getattr(closer.seen, "error", closer.seen))
        elif symptom.may_be_routing:
            self._note(request, Compared.ROUTER_TIE)
        elif isinstance(seen, OtherResult) and seen.adds_up:
            self.remarks.append(f"Rounding adds up from step to step. Against the CPU in f32: {seen.difference}.")
        elif isinstance(seen, OtherToken) and seen.took is None:
            self._of_a_tie(index, symptom, closer)
        return None

    def _of_a_tie(self, index: int, symptom: Symptom, closer: Symptom | None) -> None:
        """Only the first token at which such replies part can be judged. The run in f32 speaks for the others."""
        request, proof = self.judged[index], None
        if self._in_f32 is None:
            self._note(request, Missed.NOT_IN_F32, error=f"From token {symptom.step} on, the replies differ.")
        else:
            again = self.judge.make("Running your calls again", self._setup, self._workload, 1)[index]
            proof = test(bool, symptom, ("running it in f32", closer), (AGAIN, self.judge.symptom(again)))
        self._found(request, Finding("near-tie", symptom, proof=proof, origin="plugin", rank=Rank.TIE))

    @cached_property
    def _uncached(self) -> Sequence[Answered]:
        """A compiled model from the cache must not differ in a single bit. On a GPU, any two runs may."""
        if "CACHE_DIR" not in self._setup.properties or is_gpu(self._setup.device):
            return ()
        return self.judge.make("Trying without CACHE_DIR", self._setup.changed(CACHE_DIR=None), self._workload)

    @cached_property
    def _in_f32(self) -> tuple[CallJudge, Attempt, Sequence[Answered]] | None:
        if (exact := self.judge.in_f32(self._attempt(self.judged[-1]))) is None:
            return None
        return *exact, exact[0].make("Running your calls in f32", exact[1].setup, self._workload)

    def _against_script(self, index: int) -> None:
        """Compare with what the script got. After one difference in a chat, later calls have another history."""
        request, observed = self.asked[index], self.subject.observed
        if not (observed and observed.is_exact):
            return
        self._same_history |= not request.in_chat
        if not self._same_history:
            self._note(request, Missed.SCRIPT_DIFFERS, difference="an earlier turn of its chat differs")
            return
        seen = self.judge.against_script(observed.entries[request.call], request, self.judged[index], observed.types)
        if seen is None:
            return
        self._same_history = not request.in_chat
        if seen.sign == Sign.TIE:
            self._note(request, Compared.SCRIPT_TIE, step=seen.step)
        elif seen.sign == Sign.UNJUDGED:
            self._note(request, Missed.SCRIPT_DIFFERS, difference=seen.seen)
        elif isinstance(seen.seen, Raised) and seen.seen.is_invalid:
            self._found(request, _of_settings(seen.seen))
        else:
            self._found(request, Finding("unknown", ScriptDiffers(seen, False, observed.omitted), rank=Rank.SYMPTOM))

    def _ask_of_the_script(self) -> None:
        """The replay has run to its end. Did the script's process end in a call, or did GenAI ignore an argument?"""
        if (observed := self.subject.observed) is None:
            return
        for call, entry in [(None, observed.built), *zip(self.subject.numbers, observed.entries, strict=True)]:
            if entry and not entry.finished and not entry.error and self.subject.only in (None, call):
                self.findings.append(Finding("crash", ScriptDied(), call=call, rank=Rank.SYMPTOM))
        for entry in observed.raised if self.subject.only is None else ():
            if entry.method == "set_generation_config":
                self.findings.append(replace(_of_settings(Raised(str(entry.error), True)), line=entry.line))
        firsts: dict[tuple[str, str | None], IgnoredKeyword] = {}
        for one in observed.ignored:
            if self.subject.only in (None, one.call):
                firsts.setdefault((one.given, one.line), one)
        for one in firsts.values():
            self.findings.append(replace(_of_settings(one), setting=one.given, call=one.call, line=one.line))

    def _attempt(self, request: Answered) -> Attempt:
        return Attempt.of(self._setup, self._workload, request.place, request.row)

    def _found(self, request: Answered, finding: Finding) -> None:
        self.findings.append(self.placed(finding, request))

    def _note(self, request: Answered, reason: Reason, **values: object) -> None:
        self.coverage.append(Coverage.of(CALL, reason, **values).at(self.subject.numbers[request.call]))


def _of_settings(facts: Raised | IgnoredKeyword) -> Finding:
    return Finding("generation-config", facts, origin="application", rank=Rank.SETTING)
