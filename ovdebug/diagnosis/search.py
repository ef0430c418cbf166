"""The smallest set of features that brings a fault back, and the workaround."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.kinds.judge import EARLIER_CALLS, Attempt, Feature
from ovdebug.kinds.npu import on_the_cpu
from ovdebug.kinds.symptoms import Broken, Crashed, Sign, Symptom
from ovdebug.runners.devices import is_npu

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


@dataclass(frozen=True)
class OnTheCpu:
    """How the calls go there that go wrong on an NPU."""

    is_right: bool


@dataclass(frozen=True, eq=False)
class SearchTask:
    """A symptom in the attempt that shows it. `symptom_in` runs an attempt anew: it gets what to say, and a repeat."""

    attempt: Attempt
    symptom: Symptom
    features: Sequence[Feature]
    symptom_in: Callable[[Attempt, str, int], Symptom | None]
    in_chat: bool = False
    # The prompt of a batch.
    row: int | None = None

    def shows(self, attempt: Attempt, doing: str, repeat: int = 0) -> bool | None:
        """Whether an attempt still has the fault. None is for one that does not tell."""
        if (sign := self._sign(attempt, doing, repeat)) is None:
            return False
        if sign == self.symptom.sign or (sign, self.symptom.sign) == (Sign.WRONG, Sign.TIE):
            return True
        return None if sign in _INCONCLUSIVE else False

    def is_right(self, attempt: Attempt, doing: str) -> bool:
        sign = self._sign(attempt, doing, 0)
        return sign is None or sign == Sign.TIE != self.symptom.sign

    def _sign(self, attempt: Attempt, doing: str, repeat: int) -> Sign | None:
        try:
            symptom = self.symptom_in(attempt, doing, repeat)
        except WorkerDied:
            return Sign.CRASH
        except OvdebugError:
            return Sign.UNJUDGED  # It cannot be built, which says nothing of the fault.
        return symptom.sign if symptom else None


def crash_symptom(death: WorkerDied, call: int | None = None) -> Symptom:
    return Symptom(Sign.CRASH, Crashed(death.how, call, tuple(death.last_words[-1:])), death.step)


def search(task: SearchTask, number: Callable[[int], int]) -> Finding:
    """`number` gives the number that the user knows one of the workload's calls by."""
    whole, symptom, smallest = task.attempt, task.symptom, task.attempt
    needed, innocent, untried = list[Feature](), list[Feature](), list[Feature]()
    for feature in (one for one in task.features if not one.is_trade):
        trial = feature.undo(smallest)
        # Where a change of adapters is needed, so are the adapters.
        if trial.digest == smallest.digest or any(one.setting == feature.setting for one in needed):
            continue
        outcome = task.shows(trial, f"Trying without {feature.phrase}")
        (untried if outcome is None else innocent if outcome else needed).append(feature)
        smallest = trial if outcome else smallest
    calls, trigger = smallest.earlier, None
    if len(calls) > 1 and not task.in_chat:
        latest = calls[::-1][:_SINGLE_CALLS_TRIED]
        place = next((x for x in latest if task.shows(smallest.keeping(x), "Trying with one earlier call")), None)
        trigger = None if place is None else number(calls.index(place))
    repeats = bool(innocent) or bool(task.shows(whole, "Running your calls again", repeat=1))
    cure, needed = None, needed if repeats else []
    for feature in sorted((x for x in task.features if repeats and (x.is_trade or x in needed)), key=_by_cost):
        trial, doing = feature.undo(whole), f"Trying your calls without {feature.phrase}"
        if not feature.is_condition and task.is_right(trial, doing):
            cure = feature
            needed += [feature] * feature.is_trade
            break
        if feature.is_trade:
            (innocent if task.shows(trial, doing) else untried).append(feature)
    phrases = _phrases(needed), _phrases(innocent), _phrases(untried)
    facts = Searched(symptom, whole.setup.kind, task.row, repeats, *phrases, trigger)
    if needed:
        # The control: a change that should not help does not. Without one to make, the fault must at least repeat.
        tried, control = cure or min(needed, key=_by_cost), f"doing without {innocent[0].phrase}" if innocent else AGAIN
        proof = test(bool, True, (f"doing without {tried.phrase}", cure is None), (control, repeats))
        finding = replace(_finding(facts, needed, cure), proof=proof)
    else:
        finding = _without_a_cause(facts)
    return _with_its_owner(task, finding) if repeats and is_npu(whole.setup.device) else finding


def _by_cost(feature: Feature) -> int:
    return feature.cost


def _with_its_owner(task: SearchTask, finding: Finding) -> Finding:
    """GenAI's code is the same for both devices, but for what it refuses to do on an NPU."""
    if finding.origin == "application" or isinstance(task.symptom.seen, Broken):
        return finding
    on_cpu, doing = on_the_cpu(task.attempt), "Making the same calls on the CPU"
    if not task.is_right(on_cpu, doing):
        is_wrong = task.shows(on_cpu, doing)
        return finding.adding(OnTheCpu(False)) if is_wrong else replace(finding, origin=None)
    is_refusal = task.symptom.sign == Sign.ERROR and finding.origin is None
    return replace(finding.adding(OnTheCpu(True)), origin=None if is_refusal else "plugin")


def _phrases(features: Iterable[Feature]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one.phrase for one in features))


def _finding(facts: Searched, needed: list[Feature], cure: Feature | None) -> Finding:
    # An earlier call goes without saying beside what only acts between calls.
    others = [one for one in needed if one.setting != EARLIER_CALLS]
    named = sorted(needed if all(one.is_condition or one.is_trade for one in others) else others, key=_by_cost)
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
