"""The smallest set of features that brings a fault back, and the workaround."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.kinds.judge import EARLIER_CALLS, Answered, Attempt, CallJudge, Feature
from ovdebug.kinds.symptoms import Broken, Crashed, Sign, Symptom

# Each costs a build. Where none of the latest calls is enough alone, all the earlier ones are named.
_SINGLE_CALLS_TRIED = 4
# A try that ends in one of these, and not in the fault in question, has not shown that fault to be gone.
_INCONCLUSIVE = (Sign.CRASH, Sign.ERROR, Sign.UNJUDGED)


@dataclass(frozen=True)
class Searched:
    """What a symptom needs, by the features' phrases. `named` are those of the `needed` that are worth a headline."""

    symptom: Symptom
    pipeline: str
    # The prompt of a batch.
    row: int | None
    repeats: bool
    needed: tuple[str, ...]
    innocent: tuple[str, ...]
    untried: tuple[str, ...]
    # The one earlier call that is enough.
    trigger: int | None
    named: tuple[str, ...] = ()
    cure: str | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """A request with a symptom, in the attempt that shows it."""

    judge: CallJudge
    attempt: Attempt
    request: Answered
    symptom: Symptom
    is_in_f32: bool = False
    # Whether it is not the user's own request, but the same with sampling off.
    is_unsampled: bool = False

    def observe(self, attempt: Attempt, doing: str, repeat: int = 0) -> Symptom | None:
        """Run an attempt in a new pipeline, and judge the request in question."""
        try:
            found = self.judge.make(doing, attempt.setup, attempt.workload, repeat)
            return self.judge.symptom(next(x for x in found if (x.place, x.row) == (len(attempt.before), attempt.row)))
        except WorkerDied as death:
            return crash_symptom(death)
        except OvdebugError as error:
            return Symptom(Sign.UNJUDGED, str(error))  # It cannot be built, which says nothing of the fault.

    def shows(self, attempt: Attempt, doing: str, repeat: int = 0) -> bool | None:
        """Whether an attempt still has the fault. None is for one that does not tell."""
        if (seen := self.observe(attempt, doing, repeat)) is None:
            return False
        if seen.sign == self.symptom.sign or (seen.sign, self.symptom.sign) == (Sign.WRONG, Sign.TIE):
            return True
        return None if seen.sign in _INCONCLUSIVE else False

    def is_cured_by(self, feature: Feature) -> bool:
        seen = self.observe(feature.undo(self.attempt), f"Trying your calls without {feature.phrase}")
        return seen is None or seen.sign == Sign.TIE != self.symptom.sign


def crash_symptom(death: WorkerDied, call: int | None = None) -> Symptom:
    return Symptom(Sign.CRASH, Crashed(death.how, call, tuple(death.last_words[-1:])), death.step)


def search(problem: Problem, number: Callable[[int], int]) -> Finding:
    """`number` gives the number that the user knows one of the workload's calls by."""
    whole, request, symptom = problem.attempt, problem.request, problem.symptom
    every, smallest = [*problem.judge.features(whole, request, symptom.sign == Sign.CRASH)], whole
    needed, innocent, untried = list[Feature](), list[Feature](), list[Feature]()
    for feature in (one for one in every if not one.is_trade):
        trial = feature.undo(smallest)
        # Where a change of adapters is needed, so are the adapters.
        if trial.digest == smallest.digest or any(one.setting == feature.setting for one in needed):
            continue
        outcome = problem.shows(trial, f"Trying without {feature.phrase}")
        (untried if outcome is None else innocent if outcome else needed).append(feature)
        smallest = trial if outcome else smallest
    calls, trigger = smallest.earlier, None
    if len(calls) > 1 and not request.in_chat:
        latest = calls[::-1][:_SINGLE_CALLS_TRIED]
        place = next((x for x in latest if problem.shows(smallest.keeping(x), "Trying with one earlier call")), None)
        trigger = None if place is None else number(calls.index(place))
    # The control: a change that should not help does not. Without one to make, the fault must at least repeat.
    control = f"doing without {innocent[0].phrase}" if innocent else AGAIN
    repeats = bool(innocent) or bool(problem.shows(whole, "Running your calls again", repeat=1))
    needed, trades = (needed, [one for one in every if one.is_trade]) if repeats else ([], [])
    cure = next(filter(problem.is_cured_by, sorted([*needed, *trades], key=lambda one: one.cost)), None)
    if cure and cure.is_trade:
        needed.append(cure)
    elif not needed:
        innocent += trades
    phrases = _phrases(needed), _phrases(innocent), _phrases(untried)
    facts = Searched(symptom, whole.setup.kind, request.row if request.rows > 1 else None, repeats, *phrases, trigger)
    if not needed:
        return _without_a_cause(facts)
    tried = cure or min(needed, key=lambda one: one.cost)
    proof = test(bool, True, (f"doing without {tried.phrase}", cure is None), (control, repeats))
    return replace(_finding(facts, needed, cure), proof=proof)


def _phrases(features: Iterable[Feature]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one.phrase for one in features))


def _finding(facts: Searched, needed: list[Feature], cure: Feature | None) -> Finding:
    # An earlier call goes without saying beside what only acts between calls.
    named = sorted([one for one in needed if one.setting != EARLIER_CALLS] or needed, key=lambda one: one.cost)
    lead, sign, settings = cure or named[0], facts.symptom.sign, [one.setting for one in needed]
    finding = Finding(
        next((one.cause for one in named if one.cause != "state"), "state"),
        replace(facts, named=_phrases(named), cure=cure.phrase if cure else None),
        setting=lead.setting,
        origin=lead.origin,
        fix=cure.fix if cure else None,
        rank=Rank.CALLS,
    )
    if isinstance(facts.symptom.seen, Broken) and settings == ["num_beams"]:
        return finding
    if sign == Sign.CRASH:
        return replace(finding, cause="crash", rank=Rank.BLOCKING)
    if sign in (Sign.SHORT, Sign.ERROR) and any(one.is_room for one in needed):
        return replace(finding, cause="capacity", setting="scheduler_config", origin="application", rank=Rank.BLOCKING)
    # GenAI raises alike for its own faults and for a combination that it does not take. And where beams are wrong,
    # so are the baseline's, by a fault of the IR, of the plugin or of GenAI.
    is_refusal = sign == Sign.ERROR and EARLIER_CALLS not in settings and lead.origin != "application"
    return replace(finding, origin=None) if is_refusal or settings == ["num_beams"] else finding


def of_a_promise(broken: Broken) -> Finding:
    return Finding("pipeline", broken, setting=broken.setting, origin="genai", rank=Rank.CALLS)


def _without_a_cause(facts: Searched) -> Finding:
    if isinstance(facts.symptom.seen, Broken) and facts.repeats:
        return replace(of_a_promise(facts.symptom.seen), facts=facts)
    if facts.symptom.sign == Sign.CRASH:
        return Finding("crash", facts)
    if facts.symptom.sign == Sign.ERROR and facts.repeats:
        return Finding("unknown", facts, rank=Rank.INPUT)
    if facts.pipeline == "ContinuousBatchingPipeline" and facts.repeats:
        return Finding("pipeline", facts, setting=facts.pipeline, origin="genai", rank=Rank.CALLS)
    return Finding("unknown", facts, rank=Rank.SYMPTOM)
