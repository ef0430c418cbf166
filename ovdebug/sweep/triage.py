"""Which failures have one cause. Each new kind is shrunk and diagnosed, and what only looks like it gets less time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ovdebug.diagnosis.quick import Aspect, Failure, QuickCheck
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Setup
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.judge import CallJudge
from ovdebug.kinds.registry import KINDS
from ovdebug.kinds.symptoms import Raised
from ovdebug.references.reference import Reference
from ovdebug.sweep.budget import Budget
from ovdebug.sweep.findings import Findings
from ovdebug.sweep.result import Status
from ovdebug.sweep.shrinking import Shrinker
from ovdebug.sweep.workloads import Condition, Program, Scenario

# Of the failures that look like a known one, so many are shrunk, and so many diagnosed although they need the same.
_SHRUNK, _DIAGNOSED = 6, 2
_ALIKE = "it fails in the same way, and was not diagnosed apart"


@dataclass(frozen=True)
class Ruling:
    """What a failure has turned out to be."""

    status: Status
    why: str = ""
    finding: int | None = None


@dataclass(frozen=True, eq=False)
class Sighting:
    """A condition's failure, in the `run` of a `program` that ends with it. The last `own` calls are its own."""

    scenario: Scenario
    condition: Condition
    program: Program
    run: QuickCheck
    own: int
    failure: Failure

    @property
    def features(self) -> tuple[str, ...]:
        return self.scenario.features_of(self.condition)


@dataclass(eq=False)
class _Known:
    """A kind of failure, with the features and the earlier calls that it needs. The `shrunk` ones looked like it."""

    first: Sighting
    needs: set[str]
    has_history: bool
    ruling: Ruling
    shrunk: list[Sighting] = field(default_factory=list)
    diagnosed: int = 0

    def covers(self, other: Sighting) -> bool:
        is_alike = other.failure.kind == self.first.failure.kind and self.ruling.status != "passed"
        return is_alike and self.needs <= {*other.features}

    def is_unsure_of(self, other: Sighting) -> bool:
        """A broken promise, an error or a wrong id tells its cause. A wrong result may have any."""
        is_vague = other.failure.symptom and not (other.failure.broken or isinstance(other.failure.seen, Raised))
        tried = {(one.scenario, one.condition.group) for one in (self.first, *self.shrunk)}
        return bool(is_vague) and len(self.shrunk) < _SHRUNK and (other.scenario, other.condition.group) not in tried


@dataclass(eq=False)
class Triage:
    lab: Lab
    name: str
    budget: Budget
    findings: Findings
    waiting: list[Sighting] = field(default_factory=list)
    # The features with which a condition has passed.
    working: list[set[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _known: list[_Known] = field(default_factory=list)
    _judge: tuple[str, CallJudge] | None = None

    def judge_of(self, setup: Setup) -> CallJudge:
        if self._judge is None or self._judge[0] != digest(setup):
            self._judge = digest(setup), KINDS[setup.kind].open(self.lab, setup, self.name, False)
        return self._judge[1]

    def run_of(self, program: Program, reference: Reference | None = None) -> QuickCheck:
        return QuickCheck(self.lab, self.judge_of(program.setup), program.setup, program.workload, reference)

    def new_kinds(self) -> Iterator[tuple[Sighting, Ruling]]:
        """Those with the fewest features come first, since they may explain the others."""
        while new := [one for one in self.waiting if self._covering(one) is None]:
            sighting = min(new, key=lambda one: len(one.features))
            share = 1 / len({(one.failure.kind, len(one.features) > 1) for one in new})
            yield sighting, self._explain(sighting, self._isolated(sighting, share), share)
            self.waiting.remove(sighting)

    def all_others(self) -> Iterator[tuple[Sighting, Ruling]]:
        yield from self.new_kinds()
        while self.waiting:
            sighting = self.waiting[0]
            known = self._covering(sighting)
            assert known is not None
            ruling = self._second_look(sighting, known) if self.budget.left and known.is_unsure_of(sighting) else None
            yield sighting, ruling or replace(known.ruling, why=known.ruling.why or _ALIKE)
            del self.waiting[0]

    def rule(
        self, needs: tuple[str, ...], run: QuickCheck, failure: Failure | None, result: Diagnosis | None
    ) -> Ruling:
        """The diagnosis has the last word. Without one, a wrong result is a finding of its own."""
        if result and result.verdict != "faulty":
            return Ruling("passed" if result.healthy else "not judged", " ".join(result.gaps))
        assert failure is not None
        if result is None and failure.aspect == Aspect.LOGITS:
            # Only the diagnosis can tell a fault from a tie between two experts.
            return Ruling("not judged", "its logits differ from the reference's, and that was not diagnosed")
        return Ruling("failed", finding=self.findings.add(needs, run, failure, result, self.budget.left))

    def _covering(self, sighting: Sighting) -> _Known | None:
        return max((one for one in self._known if one.covers(sighting)), key=lambda one: len(one.needs), default=None)

    def _isolated(self, sighting: Sighting, share: float) -> Shrinker:
        def check(program: Program) -> QuickCheck:
            run = self.run_of(program, sighting.run.reference)
            return run.run(sighting.failure.aspect, len(program.workload.asking) - 1)

        shrinker = Shrinker(sighting.program, sighting.failure, check)
        self.budget.announce(f"Shrinking what fails with {sighting.condition.name}")
        with self.budget.share(share / 2):
            shrinker.calls_and_options(sighting.own)
        return shrinker

    def _second_look(self, sighting: Sighting, known: _Known) -> Ruling | None:
        """Return None where it needs what the known one needs, or the time is too short to tell its cause."""
        is_new_ground = not known.needs and all(x.condition.group != sighting.condition.group for x in known.shrunk)
        known.shrunk.append(sighting)
        shrinker = self._isolated(sighting, 1 / 2)
        if shrinker.run is None:
            return None
        if _shape(shrinker.program) == (known.needs, known.has_history):
            if not is_new_ground or sighting.scenario.options or known.diagnosed == _DIAGNOSED:
                return None
            known.diagnosed += 1
        run, result = self._diagnosed(shrinker, shrinker.run, 1 / 2)
        return self._learn(sighting, shrinker, run, result) if result else None

    def _explain(self, sighting: Sighting, shrinker: Shrinker, share: float) -> Ruling:
        (needs, has_history), seen = _shape(shrinker.program), shrinker.failure.seen
        # GenAI raises alike for its faults and for features that it does not take. Those never work.
        if isinstance(seen, Raised) and needs and not has_history and not any(needs <= one for one in self.working):
            self._known.append(_Known(sighting, needs, False, Ruling("refused", seen.error)))
            return self._known[-1].ruling
        return self._learn(sighting, shrinker, *self._diagnosed(shrinker, sighting.run, share))

    def _diagnosed(self, shrinker: Shrinker, run: QuickCheck, share: float) -> tuple[QuickCheck, Diagnosis | None]:
        """`run` stands in where nothing smaller was seen to fail."""
        whole, result = shrinker.run or run, None
        for step, part in ((shrinker.prompts, 1 / 4), (shrinker.replies, 1 / 8)) * (not shrinker.failure.has_hung):
            with self.budget.share(share * part):
                step()
        run = shrinker.run or run
        self.budget.announce("Diagnosing it")
        with self.budget.share(1 if share == 1 else 3 / 4), self._noting():
            found = self.findings.diagnose(run)
            # That a shorter prompt is right says nothing of the whole one.
            if found.healthy and whole is not run:
                found, run = self.findings.diagnose(whole), whole
            result = found
        return run, result

    def _learn(self, sighting: Sighting, shrinker: Shrinker, run: QuickCheck, result: Diagnosis | None) -> Ruling:
        needs = tuple(one.name for one in shrinker.program.options) if shrinker.run else sighting.features
        if result and result.healthy and shrinker.run is None:
            ruling = Ruling("not judged", "it failed once, and not again")
        else:
            ruling = self.rule(needs, run, shrinker.failure, result)
        if all((one.ruling, one.needs) != (ruling, {*needs}) or not one.covers(sighting) for one in self._known):
            self._known.append(_Known(sighting, {*needs}, _shape(shrinker.program)[1], ruling))
        return ruling

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OvdebugError as error:
            self.notes.append(f"A failure could not be diagnosed. {error}")


def _shape(program: Program) -> tuple[set[str], bool]:
    return {one.name for one in program.options}, len(program.workload.asking) > 1
