"""Trying conditions in their order, and keeping account of what became of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ovdebug.diagnosis.quick import Aspect, Failure, QuickCheck
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import BuildFailed, OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup, Workload
from ovdebug.kinds.judge import Answered
from ovdebug.references.models import DIED
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import is_npu
from ovdebug.sweep.budget import Budget
from ovdebug.sweep.result import ConditionResult
from ovdebug.sweep.scope import Scope
from ovdebug.sweep.triage import Ruling, Sighting, Triage
from ovdebug.sweep.workloads import Condition, Option, Scenario
from ovdebug.text import counted, joined

# With less than this share of the budget left, what has failed goes before further optional features.
_FOR_DIAGNOSES = 0.6
# What optional features may take of the time that is left: at their first turn, and while a failure waits.
_AT_FIRST, _AT_ONCE = 1 / 3, 2 / 3
_LATE, _UNBUILT = Ruling("not reached", "the time was up"), Ruling("not reached", "the pipeline cannot be built")


@dataclass(eq=False)
class Hunt:
    """`results` has every condition that was planned."""

    setup: Setup
    scope: Scope
    triage: Triage
    reference: Reference | None
    results: dict[tuple[Scenario, Condition], ConditionResult] = field(default_factory=dict)
    # The requests that were made with the defaults.
    answered: list[Answered] = field(default_factory=list)
    is_blocked: bool = False
    _refused: dict[Option, Ruling] = field(default_factory=dict)
    _has_run: bool = False

    @property
    def budget(self) -> Budget:
        return self.triage.budget

    def plan(self, scenarios: Sequence[Scenario]) -> list[Scenario]:
        """Return what is left of them within the scope."""
        wanted = []
        for scenario in scenarios:
            rulings = {one: self._beforehand(scenario, one) for one in scenario.conditions}
            wanted.append(within := replace(scenario, conditions=[x for x, ruling in rulings.items() if not ruling]))
            for one, ruling in rulings.items():
                self._mark(within, [one], ruling or (_UNBUILT if self.is_blocked else _LATE))
        return [one for one in wanted if one.conditions]

    def _beforehand(self, scenario: Scenario, condition: Condition) -> Ruling | None:
        """A template may refuse a message, such as a system's, but only as the original's does."""
        if flag := self.scope.leaves_out(condition.name, scenario.features_of(condition)):
            return Ruling("skipped", flag)
        if not condition.refusal:
            return None
        ruling = Ruling("refused", condition.refusal)
        if self.reference and scenario.is_default:
            inputs, ruling = next(x.arguments["inputs"] for x in condition.calls if x.gives_result), _LATE
            with self.budget.share(1):
                try:
                    self.reference.record(self.triage.lab, Workload.of("generate", inputs=inputs, max_new_tokens=1), ())
                    ruling = Ruling("not judged", f"only the reference takes it: {condition.refusal}")
                except WorkerDied as death:
                    ruling = Ruling("not judged", DIED.format(death.how))
                except OvdebugError:
                    ruling = Ruling("refused", condition.refusal)
        return ruling

    def sweep(self, scenarios: Sequence[Scenario]) -> None:
        """A fault of the defaults is diagnosed at once. Each optional build gets a turn before any gets a second."""
        turns = [(one, not one.is_default) for one in scenarios] + [(x, False) for x in scenarios if not x.is_default]
        for scenario, is_brief in turns:
            if self.budget.left < _FOR_DIAGNOSES * self.budget.seconds:
                self._settle(self.triage.new_kinds())
            if self.is_blocked or not self.budget.left:
                return
            is_pressed = self.triage.waiting and not scenario.is_default
            with self.budget.share(_AT_FIRST if is_brief else _AT_ONCE if is_pressed else 1):
                self._try(scenario, is_brief)
            if scenario.is_default:
                self._settle(self.triage.new_kinds())

    def finish(self) -> None:
        self._settle(self.triage.all_others())

    def examine(self, scenario: Scenario) -> Iterator[tuple[Condition, QuickCheck, Diagnosis]]:
        """Yield the whole diagnosis of each condition."""
        for condition in scenario.conditions:
            result = None
            with self.budget.share(1):
                self.budget.announce(f"Comparing {condition.name} with the reference")
                try:
                    run = self.triage.run_of(scenario.program(self.setup, [condition]), self.reference).run(Aspect(0))
                    result = self.triage.findings.diagnose(run)
                except OvdebugError as error:
                    self.give_up(scenario, [condition], error)
            if result:
                yield condition, run, result

    def give_up(self, scenario: Scenario, conditions: Sequence[Condition], error: OvdebugError) -> None:
        self._mark(scenario, conditions, Ruling("not judged", str(error)))

    def conclude(self, scenario: Scenario, condition: Condition, run: QuickCheck, result: Diagnosis) -> None:
        """Each fault of a whole diagnosis is a finding. The condition has the first."""
        faults = [one for one in result.findings if not one.expected]
        rulings = [
            self.triage.rule(
                (), run, Failure(len(run.workload.asking) - 1, Aspect.LOGITS, one), replace(result, findings=(one,))
            )
            for one in faults
        ]
        self._mark(scenario, [condition], rulings[0] if rulings else self.triage.rule((), run, None, result))

    def _try(self, scenario: Scenario, is_brief: bool) -> None:
        reference = self.reference if scenario.is_default else None
        conditions = [one for one in scenario.conditions if self.results[scenario, one].why == _LATE.why]
        features = joined([one.name for one in scenario.options])
        assert scenario.aspects is not None
        if refusal := next((self._refused[one] for one in scenario.options if one in self._refused), None):
            self._mark(scenario, conditions, refusal)
            return
        while some := self.budget.that_fit(conditions) or ([] if is_brief else conditions[:1]):
            self.budget.announce(f"Trying {counted(len(some), 'condition')}" + f" with {features}" * bool(features))
            try:
                for option in scenario.options:
                    option.prepare()
                with self.budget.timing(some):
                    run = self.triage.run_of(scenario.program(self.setup, some), reference).run(scenario.aspects)
            except OvdebugError as error:
                self._could_not(scenario, conditions, error)
                return
            self._has_run = True
            self.answered += run.asked if scenario.is_default else ()
            conditions = [*self._note(scenario, some, run), *conditions[len(some) :]]
            self.triage.working = [{*one.features} for one in self.results.values() if one.status == "passed"]
            if run.died_building:
                self._mark(scenario, conditions, _UNBUILT)
                if not scenario.options:
                    self._block()
                return

    def _could_not(self, scenario: Scenario, conditions: Sequence[Condition], error: OvdebugError) -> None:
        if isinstance(error, BuildFailed) and scenario.options:
            self._mark(scenario, conditions, refusal := Ruling("refused", error.reason))
            self._refused |= dict.fromkeys(scenario.options if len(scenario.options) == 1 else (), refusal)
        elif self._has_run:
            self.give_up(scenario, conditions, error)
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
        raising = run.raising
        # What comes after an error says little, as a script would have ended there.
        for failure in (
            x for x in run.failures if not any(y < x.call and owners[y] == owners[x.call] for y in raising)
        ):
            firsts.setdefault((owners[failure.call], failure.kind), failure)
        for (at, _), failure in firsts.items():
            if at < count or run.has_crashed:
                cut = program.with_calls(program.calls[: places[failure.call] + 1])
                asked = [one for one in run.asked if one.call <= failure.call]
                own = len(cut.calls) - ends[at] + len(conditions[at].calls)
                up_to_it = replace(run, workload=cut.workload, asked=asked, failures=[failure])
                self.triage.waiting.append(Sighting(scenario, conditions[at], cut, up_to_it, own, failure))
                self._mark(scenario, [conditions[at]], Ruling("failed"))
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
            features = scenario.features_of(one)
            self.results[scenario, one] = ConditionResult(one.name, features, ruling.status, ruling.why, ruling.finding)
