"""Spending a budget: on the conditions in their order, and on shrinking and diagnosing those that fail."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ovdebug.diagnosis.quick import Aspect, Failure, QuickCheck
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import BuildFailed, OvdebugError
from ovdebug.experiments.data import Setup
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.judge import CallJudge
from ovdebug.kinds.registry import KINDS
from ovdebug.kinds.symptoms import Raised
from ovdebug.models.hub import Progress
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import is_npu
from ovdebug.sweep.findings import Findings, first_fault
from ovdebug.sweep.result import ConditionResult, Status
from ovdebug.sweep.shrinking import Shrinker
from ovdebug.sweep.workloads import Condition, Program, Scenario
from ovdebug.text import counted, joined

# Failures that look like a known one may have another cause. So many of them are diagnosed too.
_LOOKALIKES = 2
# Once this share of the budget is spent, what has failed goes before further optional features.
_FOR_SWEEPING = 0.5
_UNBUILT = "the pipeline cannot be built"


@dataclass(eq=False)
class Sighting:
    """A condition's failure in the `program` that ends with it. Its last `own` calls are the condition's."""

    scenario: Scenario
    condition: Condition
    program: Program
    own: int
    failure: Failure
    reference: Reference | None


@dataclass(eq=False)
class _Explained:
    """What became of a sighting once it was shrunk to the options in `needs`."""

    sightings: list[Sighting]
    needs: set[str]
    result: ConditionResult

    def covers(self, other: Sighting) -> bool:
        is_alike = other.failure.kind == self.sightings[0].failure.kind and self.result.status != "passed"
        return is_alike and self.needs <= {one.name for one in (*other.scenario.options, *other.condition.options)}


@dataclass(eq=False)
class Hunt:
    """`results` has every condition that was planned, and is true whenever the hunt is left."""

    lab: Lab
    setup: Setup
    name: str
    findings: Findings
    start: float
    deadline: float
    progress: Progress
    notes: list[str] = field(default_factory=list)
    results: dict[tuple[Scenario, Condition], ConditionResult] = field(default_factory=dict)
    # The first run that gave results.
    first: QuickCheck | None = None
    is_blocked: bool = False
    _sightings: list[Sighting] = field(default_factory=list)
    _explained: list[_Explained] = field(default_factory=list)
    _judge: tuple[str, CallJudge] | None = None

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    def announce(self, line: str) -> None:
        self.progress(f"[{time.monotonic() - self.start:.0f} s of {self.deadline - self.start:.0f}] {line}")

    def plan(self, scenarios: Sequence[Scenario]) -> list[Scenario]:
        for scenario in scenarios:
            self._mark(scenario, scenario.conditions, "not reached", _UNBUILT if self.is_blocked else "the time was up")
        return [one for one in scenarios if one.conditions]

    def judge_of(self, setup: Setup) -> CallJudge:
        if self._judge is None or self._judge[0] != digest(setup):
            self._judge = digest(setup), KINDS[setup.kind].open(self.lab, setup, self.name, False)
        return self._judge[1]

    def run_of(self, program: Program, reference: Reference | None = None) -> QuickCheck:
        return QuickCheck(self.lab, self.judge_of(program.setup), program.setup, program.workload, reference)

    def sweep(self, scenarios: Sequence[Scenario], reference: Reference | None = None) -> None:
        """Only a fault of the defaults is diagnosed at once. A call that hangs may take a share of the time."""
        for scenario in scenarios:
            is_late = self.left < (1 - _FOR_SWEEPING) * (self.deadline - self.start)
            self.explain(only_new=True) if is_late else None
            if self.left <= 0 or self.is_blocked:
                break
            with self.lab.until(self.deadline - (0 if scenario.is_default else self.left / 3)):
                self._try(scenario, reference)
            self.explain(only_new=True) if scenario.is_default else None

    def examine(self, scenario: Scenario, reference: Reference) -> Iterator[tuple[Condition, QuickCheck, Diagnosis]]:
        """Yield the whole diagnosis of each condition."""
        for condition in scenario.conditions:
            result = None
            with self.lab.until(self.deadline - self.left / 3):
                self.announce(f"Comparing {condition.name} with the reference")
                run = self.run_of(scenario.program(self.setup, [condition]), reference).run(Aspect(0))
                result = self.findings.diagnose(run)
            if result:
                yield condition, run, result

    def conclude(self, scenario: Scenario, condition: Condition, run: QuickCheck, result: Diagnosis) -> None:
        finding, program = first_fault(result), scenario.program(self.setup, [condition])
        failure = Failure(len(run.workload.asking) - 1, Aspect.LOGITS, finding) if finding else None
        outcome = self._outcome(program, run, failure, result)
        self._mark(scenario, [condition], outcome.status, outcome.why, outcome.finding)

    def explain(self, only_new: bool = False) -> None:
        """Shrink and diagnose what has failed in a new way, and then some of what only looks known."""
        while sighting := self._next(only_new):
            self._sightings.remove(sighting)
            known = next((one for one in self._explained if one.covers(sighting)), None)
            explained = self._explain(sighting, known is None)
            if known and (explained is None or explained.result.finding == known.result.finding):
                known.sightings.append(sighting)
                explained = known
            elif explained:
                self._explained.insert(0, explained)
            if explained:
                self._settle(sighting, explained.result)
        for sighting in () if only_new else self._sightings:
            self._settle(sighting, next(one for one in self._explained if one.covers(sighting)).result)

    def _next(self, only_new: bool) -> Sighting | None:
        covered = [(x, next((one for one in self._explained if one.covers(x)), None)) for x in self._sightings]
        if new := [sighting for sighting, known in covered if known is None]:
            return min(new, key=lambda one: len(one.scenario.options) + len(one.condition.options))
        if only_new or self.left <= 0:
            return None
        for sighting, known in covered:
            # A broken promise or a wrong id names its cause by itself.
            if known and sighting.failure.symptom and not sighting.failure.broken and known.result.status == "failed":
                groups = {one.condition.group for one in known.sightings}
                if len(known.sightings) <= _LOOKALIKES and sighting.condition.group not in groups:
                    return sighting
        return None

    def _try(self, scenario: Scenario, reference: Reference | None) -> None:
        """After a crash, the other conditions get another build."""
        conditions, features = [*scenario.conditions], joined([one.name for one in scenario.options])
        assert scenario.aspects is not None
        while conditions:
            with_what = f" with {features}" if features else ""
            self.announce(f"Trying {counted(len(conditions), 'condition')}{with_what}")
            try:
                for option in scenario.options:
                    option.prepare()
                run = self.run_of(scenario.program(self.setup, conditions), reference).run(scenario.aspects)
            except OvdebugError as error:
                self._could_not(scenario, conditions, error)
                return
            self.first = self.first or run
            conditions = self._note(scenario, conditions, run)

    def _could_not(self, scenario: Scenario, conditions: Sequence[Condition], error: OvdebugError) -> None:
        if self.first:
            is_refused = isinstance(error, BuildFailed) and scenario.options
            self._mark(
                scenario, conditions, "refused" if is_refused else "not judged", getattr(error, "reason", str(error))
            )
            return
        if not (isinstance(error, BuildFailed) and is_npu(self.setup.device)):
            raise error
        run = self.run_of(scenario.program(self.setup, conditions[:1]))
        self._block()
        self.conclude(scenario, conditions[0], run, self.findings.diagnose(run))

    def _block(self) -> None:
        self.is_blocked = True
        self.results = {
            k: replace(x, why=_UNBUILT) if x.status == "not reached" else x for k, x in self.results.items()
        }

    def _note(self, scenario: Scenario, conditions: list[Condition], run: QuickCheck) -> list[Condition]:
        """Return the conditions that a crash has left without a verdict."""
        program, ends = scenario.program(self.setup, conditions), [*accumulate(len(x.calls) for x in conditions)]
        places = run.workload.asking
        owners = [next(at for at, end in enumerate(ends) if place < end) for place in places]
        if not run.has_crashed:
            self._mark(scenario, conditions, "passed")
            for gap in run.gaps:
                self._mark(scenario, [conditions[owners[gap.call or 0]]], "not judged", gap.why)
        seen = set()
        for failure in run.failures:
            at, stop = owners[failure.call], places[failure.call] + 1
            if (at, failure.kind) not in seen:
                seen.add((at, failure.kind))
                own, cut = stop - ends[at] + len(conditions[at].calls), program.with_calls(program.calls[:stop])
                self._sightings.append(Sighting(scenario, conditions[at], cut, own, failure, run.reference))
                self._mark(scenario, [conditions[at]], "failed")
        if run.died_building:
            self._mark(scenario, conditions[1:], "not reached", _UNBUILT)
            self._block() if not scenario.options else None
        if run.died_building or not run.has_crashed:
            return []
        return [one for at, one in enumerate(conditions) if at != owners[run.failures[0].call]]

    def _explain(self, sighting: Sighting, is_new: bool) -> _Explained | None:
        """Each new kind of failure gets its share of the time. One that is not new is dropped if that runs out."""

        def check(program: Program) -> QuickCheck:
            return self.run_of(program, sighting.reference).run(aspect, len(program.workload.asking) - 1)

        aspect, result = sighting.failure.aspect, None
        shrinker = Shrinker(sighting.program, sighting.failure, check)
        kinds = {x.failure.kind for x in self._sightings if not any(one.covers(x) for one in self._explained)}
        share = max(self.left, 0) / len(kinds | {sighting.failure.kind})
        self.announce(f"Shrinking what fails with {sighting.condition.name}")
        with self.lab.until(time.monotonic() + share / 2):
            shrinker.calls_and_options(sighting.own)
        program, symptom = shrinker.program, shrinker.failure.symptom
        seen = symptom.seen if symptom else shrinker.failure.finding.facts
        needs = {one.name for one in program.options}
        if isinstance(seen, Raised) and needs and len(program.workload.asking) == 1:
            return _Explained([sighting], needs, ConditionResult("", (), "refused", seen.error))
        alone = shrinker.run
        with self.lab.until(time.monotonic() + share / 5):
            shrinker.tokens()
        run = shrinker.run or self.run_of(shrinker.program, sighting.reference)
        self.announce("Diagnosing it")
        with self.lab.until(self.deadline - (self.left / 4 if len(kinds) > 1 else 0)), self._noting():
            found = self.findings.diagnose(run)
            # That a shorter prompt is right says nothing of this one.
            if found.healthy and alone and alone is not run:
                found, run = self.findings.diagnose(alone), alone
            result = found
        if result is None and not is_new:
            return None
        if result and result.healthy and alone is None:
            return _Explained([sighting], needs, ConditionResult("", (), "not judged", "it failed once, and not again"))
        return _Explained([sighting], needs, self._outcome(shrinker.program, run, shrinker.failure, result))

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OvdebugError as error:
            self.notes.append(f"A failure could not be diagnosed. {error}")

    def _outcome(
        self, program: Program, run: QuickCheck, failure: Failure | None, result: Diagnosis | None
    ) -> ConditionResult:
        """The diagnosis has the last word."""
        if result and result.verdict != "faulty":
            return ConditionResult("", (), "passed" if result.healthy else "not judged", " ".join(result.gaps))
        assert failure is not None
        return ConditionResult(
            "", (), "failed", finding=self.findings.add(program, run, failure, result, self.deadline)
        )

    def _settle(self, sighting: Sighting, outcome: ConditionResult) -> None:
        if self.results[sighting.scenario, sighting.condition].finding is None:
            self._mark(sighting.scenario, [sighting.condition], outcome.status, outcome.why, outcome.finding)

    def _mark(
        self,
        scenario: Scenario,
        conditions: Sequence[Condition],
        status: Status,
        why: str = "",
        finding: int | None = None,
    ) -> None:
        for one in conditions:
            features = tuple(option.name for option in (*scenario.options, *one.options))
            self.results[scenario, one] = ConditionResult(one.name, features, status, why, finding)
