"""Making the user's calls, and judging each against the baseline and against what the script got.

The *baseline* is the same model with the script's device, precisions and backend, and no other feature. It is made to
take the tokens of each reply, and says how far behind its own best token each one was. The script's pipeline is never
tapped.

How each kind of call is judged:
- Greedy decoding: Token by token. Within what rounding explains, it is run again at full precision, where a real tie is
  gone.
- Sampling, penalties, beams: With its own settings.
- Structured output: Against the grammar, and against the baseline under it, where the two first part.
- Cache eviction that evicts, sparse attention: Without it, since it drops tokens by design. If it changes a reply, the
  verdict is `incomplete`.
- An adapter: Against a new pipeline with that adapter. The adapter itself is checked apart.

For a reply that is wrong, cut short, an error or a crash, the differences from the baseline are taken away one at a
time: the chat, the batch, beams, several sequences, a streamer that stops, earlier calls, a change of adapters, the
draft model, prompt lookup, `CACHE_DIR`, GGUF and each field of the scheduler. Those that the fault needs are named. The
cheapest of them is then taken from the script's own calls; if that cures it, the finding is confirmed and has that
`fix`. Each try is one build. A wrong reply in a chat is also held against the conversation without its system message,
and without its earlier turns.

Each distinct prompt then gets the other checks as a lone prompt does, and each reply and returned sequence is compared
with the reference to its last token. In a long script, `--call N` checks one call alone. Settings that the script chose
itself are not blamed. If those checks find a fault that depends on the shape of a pass, the baseline is no yardstick,
and how a call differs from it is only noted. A module's fault counts as such if the prompt gives other logits in parts
than at once.

If the replay gives another reply than the script got, and neither a tie nor a draw explains it, the finding is
`unknown`: what differs is then not in the case, or was not replayed. A call that was not replayed, or that returned
nothing, makes the verdict `incomplete`. A pipeline that could not be built is only a note if the script went on to
build another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ovdebug.cases.folder import Entry
from ovdebug.cases.keywords import IgnoredKeyword
from ovdebug.checks.coverage import CALL, Compared, Coverage, Missed, NoOracle, Reason
from ovdebug.diagnosis.calls import media
from ovdebug.diagnosis.calls.problem import Problem
from ovdebug.diagnosis.findings import Finding, InF32, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.diagnosis.search import crash_symptom, of_a_promise, search
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.documents import digest
from ovdebug.kinds.judge import Answered, Attempt, CallJudge
from ovdebug.kinds.symptoms import Broken, OtherResult, OtherToken, Raised, Sign, Symptom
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


@dataclass(frozen=True)
class LateRead:
    """The script took an `output` in one line and read it in another, when a share of it had `changed`."""

    output: str
    taken: str | None
    overwritten: str | None
    read: str
    changed: float


@dataclass(frozen=True)
class SamplingOff:
    """The fault was seen in the same calls with sampling off, and not in the user's own reply."""


@dataclass(eq=False)
class _Run:
    """The user's calls, or the same with sampling off."""

    judge: CallJudge
    setup: Setup
    workload: Workload
    requests: Sequence[Answered]

    def attempt(self, request: Answered) -> Attempt:
        return Attempt.of(self.setup, self.workload, request.place, request.row)

    @cached_property
    def uncached(self) -> Sequence[Answered]:
        """A compiled model from the cache must not differ in a single bit. On a GPU, any two runs may."""
        if "CACHE_DIR" not in self.setup.properties or is_gpu(self.setup.device):
            return ()
        return self.judge.make("Trying without CACHE_DIR", self.setup.changed(CACHE_DIR=None), self.workload)

    @cached_property
    def in_f32(self) -> "_Run | None":
        if (exact := self.judge.in_f32(self.attempt(self.requests[-1]))) is None:
            return None
        judge, setup = exact[0], exact[1].setup
        return _Run(judge, setup, self.workload, judge.make("Running your calls in f32", setup, self.workload))


@dataclass(eq=False)
class CallCheck:
    """`asked` are the requests as the user made them, and `judged` the same without what is random or lossy.

    Both are judged, but for what is lossy. Only the user's own reply can have a tie.
    """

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
    _runs: list[_Run] = field(default_factory=list)
    _making: tuple[Setup, Workload] = field(init=False)
    _same_history: bool = True

    def run(self) -> Finding | None:
        """Make the calls. Return a finding only if the process dies in them."""
        subject, judge = self.subject, self.judge
        try:
            self.make()
        except WorkerDied as death:
            call = None if death.call is None else subject.numbers[death.call]
            attempt, request = judge.unanswered(*self._making, death.call or 0)
            finding = self.explain(Problem(judge, attempt, request, crash_symptom(death, call)))
            return finding if death.call is not None else replace(finding, call=None)
        self.ask_of_the_script()
        return None

    def make(self) -> None:
        subject, judge = self.subject, self.judge
        self.asked = self._made("Running your calls", subject.setup, subject.workload).requests
        setup, greedy, lossy = judge.comparable(subject.setup, subject.workload, self.asked)
        if setup == subject.setup:
            self._runs = [_Run(judge, setup, subject.workload, self.asked)]
        else:
            self._runs = [self._made("Running them without losses", setup, subject.workload)]
        if digest(greedy) != digest(subject.workload):
            self._runs.append(self._made("Running them with sampling off", setup, greedy))
        self.judged = self._runs[-1].requests
        self.coverage += [one.at(subject.numbers[one.call or 0]) for one in lossy if subject.wants(one.call or 0)]

    def _made(self, doing: str, setup: Setup, workload: Workload) -> _Run:
        self._making = setup, workload
        return _Run(self.judge, setup, workload, self.judge.make(doing, setup, workload))

    def check(self, index: int) -> Problem | None:
        """Judge one request. Return a fault that is still to be explained."""
        request, problem, known = self.asked[index], None, len(self.findings)
        self._note(request, Compared.WHOLE, against="the baseline: the same model with every optional feature off")
        for run in self._runs:
            problem = problem or (self._check_in(run, index) if len(self.findings) == known else None)
        if problem is None and not any(isinstance(one.facts, Raised | ScriptDiffers) for one in self.findings[known:]):
            self._against_script(index)
            if request.is_empty:
                self._note(request, Missed.EMPTY)
        if (observed := self.subject.observed) and (entry := observed.entries[request.call]).finished:
            for one in self.judge.delivered(entry, request):
                if isinstance(one, Coverage):
                    self.coverage.append(one.at(self.subject.numbers[request.call]))
                elif not any(finding.setting == one.setting for finding in self.findings):
                    self._found(request, of_a_promise(one))
        return problem

    def explain(self, problem: Problem) -> Finding:
        finding = self.placed(search(problem.search_task(), self.subject.numbers.__getitem__), problem.request)
        return finding.adding(*[InF32()] * problem.is_in_f32, *[SamplingOff()] * problem.is_unsampled)

    def _check_in(self, run: _Run, index: int) -> Problem | None:
        request = run.requests[index]
        symptom = self.symptoms[index] = self.judge.symptom(request)
        problem = None
        if symptom is None:
            problem = self._outside_the_chat(request)
        elif symptom.sign == Sign.UNJUDGED:
            self._note(request, Missed.UNJUDGED, why=symptom.seen)
        elif symptom.sign == Sign.TIE or symptom.may_be_routing:
            problem = self._look_closer(run, index, symptom) or self._outside_the_chat(request)
        elif finding := self._of_error(request, symptom):
            self._found(request, finding)
        else:
            problem = Problem(self.judge, run.attempt(request), request, symptom)
        return problem and replace(problem, is_unsampled=not self._is_own(run, index))

    def _is_own(self, run: _Run, index: int) -> bool:
        place = run.requests[index].place
        return digest(run.workload.calls[place]) == digest(self.subject.workload.calls[place])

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

    def _outside_the_chat(self, request: Answered) -> Problem | None:
        if (found := self.judge.outside_the_chat(request)) is None:
            return None
        symptom = self.judge.symptom(found[1])
        return Problem(self.judge, *found, symptom) if symptom and symptom.sign == Sign.WRONG else None

    def _look_closer(self, run: _Run, index: int, symptom: Symptom) -> Problem | None:
        """What rounding has made is gone in f32, where limits are tight. A small fault is not."""
        request, seen = run.requests[index], symptom.seen
        try:
            if run.uncached and self.judge.symptom(run.uncached[index]) is None:
                return Problem(self.judge, run.attempt(request), request, symptom)
            closer = exact.judge.symptom(exact.requests[index]) if (exact := run.in_f32) else None
        except WorkerDied:
            raise
        except OvdebugError as error:
            self._note(request, Missed.NOT_IN_F32, error=str(error))
            return None
        if exact and closer and closer.sign in (Sign.WRONG, Sign.SHORT):
            return Problem(exact.judge, exact.attempt(request), exact.requests[index], closer, True)
        if closer and closer.sign != Sign.TIE:
            self._note(request, Missed.NOT_IN_F32, error=getattr(closer.seen, "error", closer.seen))
        elif symptom.may_be_routing:
            self._note(request, Compared.ROUTER_TIE)
        elif isinstance(seen, OtherResult) and seen.adds_up:
            self.remarks.append(f"Rounding adds up from step to step. Against the CPU in f32: {seen.difference}.")
        elif isinstance(seen, OtherToken) and seen.took is None:
            self._of_a_tie(run, index, symptom, closer)
        return None

    def _of_a_tie(self, run: _Run, index: int, symptom: Symptom, closer: Symptom | None) -> None:
        """Only the first token at which such replies part can be judged. The run in f32 speaks for the others."""
        request, proof = run.requests[index], None
        if run.in_f32 is None:
            self._note(request, Missed.NOT_IN_F32, error=f"From token {symptom.step} on, the replies differ.")
        elif self._is_own(run, index):
            again = self.judge.make("Running your calls again", run.setup, run.workload, 1)[index]
            proof = test(bool, symptom, ("running it in f32", closer), (AGAIN, self.judge.symptom(again)))
        if self._is_own(run, index) and run is self._runs[0]:
            self._found(request, Finding("near-tie", symptom, proof=proof, origin="plugin", rank=Rank.TIE))

    def _against_script(self, index: int) -> None:
        """Compare with what the script got. After one difference in a chat, later calls have another history."""
        request, observed = self.asked[index], self.subject.observed
        if not (observed and observed.is_exact):
            return
        self._same_history |= not request.in_chat
        if not self._same_history:
            self._note(request, Missed.SCRIPT_DIFFERS, difference="an earlier turn of its chat differs")
            return
        seen = self.judge.against_script(observed.entries[request.call], request, observed.types)
        if seen is None:
            return
        self._same_history = not request.in_chat
        if seen.sign == Sign.TIE:
            self._note(request, Compared.SCRIPT_DRAW if request.is_sampled else Compared.SCRIPT_TIE, step=seen.step)
        elif isinstance(seen.seen, Broken):
            self._found(request, of_a_promise(seen.seen))
        elif seen.sign == Sign.UNJUDGED:
            self._note(request, Missed.SCRIPT_DIFFERS, difference=seen.seen)
        elif isinstance(seen.seen, Raised) and seen.seen.is_invalid:
            self._found(request, _of_settings(seen.seen))
        else:
            self._found(request, Finding("unknown", ScriptDiffers(seen, False, observed.omitted), rank=Rank.SYMPTOM))

    def ask_of_the_script(self) -> None:
        """This needs no model. Did the script's process end in a call, or did GenAI ignore an argument?"""
        if (observed := self.subject.observed) is None:
            return
        for call, entry in [(None, observed.built), *zip(self.subject.numbers, observed.entries, strict=True)]:
            ending = entry.ending if entry and self.subject.only in (None, call) else None
            if ending == "crashed":
                self.findings.append(Finding("crash", ScriptDied(), call=call, rank=Rank.SYMPTOM))
            elif ending:
                self.coverage.append(
                    Coverage.of(CALL, Missed.VANISHED if ending == "vanished" else NoOracle.STOPPED).at(call)
                )
        if observed.built and observed.built.error:
            difference = f"the script could not build its pipeline ({observed.built.error})"
            self.coverage.append(Coverage.of(CALL, Missed.SCRIPT_DIFFERS, difference=difference))
        self.findings += map(_of_a_late_read, observed.overwritten)
        for call, entry in zip(self.subject.numbers, observed.entries, strict=True):
            found = media.ask(entry) if self.subject.only in (None, call) else ()
            self.findings += [replace(one, call=call, line=entry.line) for one in found]
        for entry in observed.raised if self.subject.only is None else ():
            if entry.method == "set_generation_config":
                self.findings.append(replace(_of_settings(Raised(str(entry.error), True)), line=entry.line))
        firsts: dict[tuple[str, str | None], IgnoredKeyword] = {}
        for one in observed.ignored:
            if self.subject.only in (None, one.call):
                firsts.setdefault((one.given, one.line), one)
        for one in firsts.values():
            self.findings.append(replace(_of_settings(one), setting=one.given, call=one.call, line=one.line))

    def _found(self, request: Answered, finding: Finding) -> None:
        self.findings.append(self.placed(finding, request))

    def _note(self, request: Answered, reason: Reason, **values: object) -> None:
        self.coverage.append(Coverage.of(CALL, reason, **values).at(self.subject.numbers[request.call]))


def _of_a_late_read(entry: Entry) -> Finding:
    """The capture has compared the array with a copy from before the next inference."""
    given = entry.arguments
    facts = LateRead(
        str(given.get("output")), entry.line, given.get("overwritten"), str(given["read"]), given.get("changed") or 1
    )
    proof = test(float, facts.changed, ("copying it before the next inference", 0), ("keeping the view", facts.changed))
    return Finding(
        "state", facts, proof=proof, setting=facts.output, origin="application", line=entry.line, rank=Rank.INPUT
    )


def _of_settings(facts: Raised | IgnoredKeyword) -> Finding:
    return Finding("generation-config", facts, origin="application", rank=Rank.SETTING)
