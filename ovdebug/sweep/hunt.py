"""Trying conditions in their order, and keeping account of what became of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ovdebug.diagnosis.quick import Aspect, Failure, QuickCheck
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import BuildFailed, OvdebugError
from ovdebug.experiments.data import Setup
from ovdebug.kinds.judge import Answered
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import is_npu
from ovdebug.sweep.budget import Budget
from ovdebug.sweep.findings import first_fault
from ovdebug.sweep.result import ConditionResult
from ovdebug.sweep.triage import Ruling, Sighting, Triage
from ovdebug.sweep.workloads import Condition, Option, Scenario
from ovdebug.text import counted, joined

# With less than this share of the budget left, what has failed goes before further optional features.
_FOR_DIAGNOSES = 0.6
# What optional features may take of the time that is left, while a failure waits for its diagnosis.
_AT_ONCE = 2 / 3
_LATE, _UNBUILT = Ruling("not reached", "the time was up"), Ruling("not reached", "the pipeline cannot be built")


@dataclass(eq=False)
class Hunt:
    """`results` has every condition that was planned."""

    setup: Setup
    triage: Triage
    results: dict[tuple[Scenario, Condition], ConditionResult] = field(default_factory=dict)
    # The requests of the first build.
    answered: Sequence[Answered] | None = None
    is_blocked: bool = False
    _refused: dict[Option, Ruling] = field(default_factory=dict)

    @property
    def budget(self) -> Budget:
        return self.triage.budget

    def plan(self, scenarios: Sequence[Scenario]) -> list[Scenario]:
        for scenario in scenarios:
            self._mark(scenario, scenario.conditions, _UNBUILT if self.is_blocked else _LATE)
        return [one for one in scenarios if one.conditions]

    def sweep(self, scenarios: Sequence[Scenario], reference: Reference | None = None) -> None:
        """A fault of the defaults is diagnosed at once."""
        for scenario in scenarios:
            if self.budget.left < _FOR_DIAGNOSES * self.budget.seconds:
                self._settle(self.triage.new_kinds())
            if self.is_blocked or not self.budget.left:
                return
            with self.budget.share(_AT_ONCE if self.triage.waiting and not scenario.is_default else 1):
                self._try(scenario, reference)
            if scenario.is_default:
                self._settle(self.triage.new_kinds())

    def finish(self) -> None:
        self._settle(self.triage.all_others())

    def examine(self, scenario: Scenario, reference: Reference) -> Iterator[tuple[Condition, QuickCheck, Diagnosis]]:
        """Yield the whole diagnosis of each condition."""
        for condition in scenario.conditions:
            result = None
            with self.budget.share(1):
                self.budget.announce(f"Comparing {condition.name} with the reference")
                run = self.triage.run_of(scenario.program(self.setup, [condition]), reference).run(Aspect(0))
                result = self.triage.findings.diagnose(run)
            if result:
                yield condition, run, result

    def conclude(self, scenario: Scenario, condition: Condition, run: QuickCheck, result: Diagnosis) -> None:
        finding = first_fault(result)
        failure = Failure(len(run.workload.asking) - 1, Aspect.LOGITS, finding) if finding else None
        self._mark(scenario, [condition], self.triage.rule((), run, failure, result))

    def _try(self, scenario: Scenario, reference: Reference | None) -> None:
        conditions, features = [*scenario.conditions], joined([one.name for one in scenario.options])
        assert scenario.aspects is not None
        if refusal := next((self._refused[one] for one in scenario.options if one in self._refused), None):
            self._mark(scenario, conditions, refusal)
            return
        while conditions:
            self.budget.announce(
                f"Trying {counted(len(conditions), 'condition')}" + f" with {features}" * bool(features)
            )
            try:
                for option in scenario.options:
                    option.prepare()
                run = self.triage.run_of(scenario.program(self.setup, conditions), reference).run(scenario.aspects)
            except OvdebugError as error:
                self._could_not(scenario, conditions, error)
                return
            self.answered = self.answered or run.asked
            conditions = self._note(scenario, conditions, run)
            self.triage.working = [{*one.features} for one in self.results.values() if one.status == "passed"]

    def _could_not(self, scenario: Scenario, conditions: Sequence[Condition], error: OvdebugError) -> None:
        if isinstance(error, BuildFailed) and scenario.options:
            self._mark(scenario, conditions, refusal := Ruling("refused", error.reason))
            self._refused |= dict.fromkeys(scenario.options if len(scenario.options) == 1 else (), refusal)
        elif self.answered is not None:
            self._mark(scenario, conditions, Ruling("not judged", str(error)))
        elif isinstance(error, BuildFailed) and is_npu(self.setup.device):
            run = self.triage.run_of(scenario.program(self.setup, conditions[:1]))
            self._block()
            self.conclude(scenario, conditions[0], run, self.triage.findings.diagnose(run))
        else:
            raise error

    def _block(self) -> None:
        self.is_blocked = True
        for (scenario, condition), result in self.results.items():
            self._mark(scenario, [condition] * (result.status == "not reached"), _UNBUILT)

    def _note(self, scenario: Scenario, conditions: list[Condition], run: QuickCheck) -> list[Condition]:
        """Return the conditions for another build: all but one that crashed, or those that an error may have spoilt."""
        program, ends = scenario.program(self.setup, conditions), [*accumulate(len(x.calls) for x in conditions)]
        places = run.workload.asking
        owners = [next(at for at, end in enumerate(ends) if place < end) for place in places]
        spoilt = [owners[x] for x in run.raising if any(y.call > x and y.call not in run.raising for y in run.failures)]
        count = min(spoilt, default=len(conditions) - 1) + 1
        if not run.has_crashed:
            self._mark(scenario, conditions[:count], Ruling("passed"))
            for gap in (one for one in run.gaps if owners[one.call or 0] < count):
                self._mark(scenario, [conditions[owners[gap.call or 0]]], Ruling("not judged", gap.why))
        firsts: dict[tuple[int, object], Failure] = {}
        for failure in run.failures:
            firsts.setdefault((owners[failure.call], failure.kind), failure)
        for (at, _), failure in firsts.items():
            if at < count or run.has_crashed:
                cut = program.with_calls(program.calls[: places[failure.call] + 1])
                asked = [one for one in run.asked if one.call <= failure.call]
                own = len(cut.calls) - ends[at] + len(conditions[at].calls)
                up_to_it = replace(run, workload=cut.workload, asked=asked, failures=[failure])
                self.triage.waiting.append(Sighting(scenario, conditions[at], cut, up_to_it, own, failure))
                self._mark(scenario, [conditions[at]], Ruling("failed"))
        if run.died_building:
            self._mark(scenario, conditions[1:], _UNBUILT)
            if not scenario.options:
                self._block()
            return []
        if run.has_crashed:
            return [one for at, one in enumerate(conditions) if at != owners[run.failures[0].call]]
        return conditions[count:]

    def _settle(self, rulings: Iterable[tuple[Sighting, Ruling]]) -> None:
        """A condition that fails in two ways keeps its first finding."""
        for sighting, ruling in rulings:
            if self.results[sighting.scenario, sighting.condition].finding is None:
                self._mark(sighting.scenario, [sighting.condition], ruling)

    def _mark(self, scenario: Scenario, conditions: Sequence[Condition], ruling: Ruling) -> None:
        for one in conditions:
            features = tuple(option.name for option in (*scenario.options, *one.options))
            self.results[scenario, one] = ConditionResult(one.name, features, ruling.status, ruling.why, ruling.finding)
