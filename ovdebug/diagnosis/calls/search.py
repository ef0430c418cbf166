"""The smallest set of differences from the baseline that brings a fault back, and the workaround."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ovdebug.diagnosis.calls import omissions, padding
from ovdebug.diagnosis.calls.differences import EARLIER_CALLS, Attempt, Difference, differences, keeping, other_calls
from ovdebug.diagnosis.calls.symptoms import Judge, Sign, Symptom
from ovdebug.diagnosis.findings import REPORT_IT, Finding, Rank
from ovdebug.diagnosis.proof import Proof
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.kinds.text.requests import Request, answers, requests
from ovdebug.text import joined

# Each costs a build. Where none of the latest calls is enough alone, all the earlier ones are named.
_SINGLE_CALLS_TRIED = 4
# A try that ends in one of these, and not in the fault in question, has not shown that fault to be gone.
_INCONCLUSIVE = (Sign.CRASH, Sign.ERROR, Sign.UNJUDGED)
_SYMPTOMS = {
    Sign.CRASH: "the process crashes",
    Sign.ERROR: "generate fails",
    Sign.SHORT: "the reply is cut short",
    Sign.WRONG: "the reply is wrong",
    Sign.TIE: "the reply changes",
}


def crash_symptom(death: WorkerDied, number: Callable[[int], int] = int) -> Symptom:
    if death.call is None:
        where = "while the pipeline was built"
    else:
        where = f"in call {number(death.call)}, at step {death.step}"
    said = "".join(f" It printed: {line}" for line in death.last_words[-1:])
    return Symptom(Sign.CRASH, f"The process died of {death.how} {where}.{said}", death.step)


@dataclass
class Search:
    """`paged` says whether the user's pipeline has paged attention."""

    judge: Judge
    paged: bool

    def observe(self, attempt: Attempt, doing: str, repeat: int = 0) -> Symptom | None:
        """Run an attempt in a new pipeline, and judge the request in question."""
        baseline = self.judge.baseline
        try:
            trace = baseline.lab.run(doing, attempt.setup, attempt.workload, attempt=repeat)
        except WorkerDied as death:
            return crash_symptom(death)
        found = requests(attempt.setup, attempt.workload, baseline.own, answers(trace))
        return self.judge.symptom(
            next(one for one in found if (one.place, one.row) == (len(attempt.before), attempt.row))
        )

    def explain(self, whole: Attempt, request: Request, symptom: Symptom, number: Callable[[int], int]) -> Finding:
        """`number` gives the number that the user knows one of the workload's calls by."""
        faulty: set[Sign] = {Sign.WRONG, Sign.TIE} if symptom.sign == Sign.TIE else {symptom.sign}

        def shows(attempt: Attempt, doing: str, repeat: int = 0) -> bool | None:
            try:
                seen = self.observe(attempt, doing, repeat)
            except OvdebugError:
                return None  # It cannot be built, which says nothing of the fault.
            if seen is not None and seen.sign not in faulty and seen.sign in _INCONCLUSIVE:
                return None
            return seen is not None and seen.sign in faulty

        smallest = whole
        needed: list[Difference] = []
        innocent: list[Difference] = []
        untried: list[Difference] = []
        for difference in differences(whole, request, self.judge.baseline, self.paged):
            trial = difference.undo(smallest)
            # Where a change of adapters is needed, so are the adapters.
            if trial.digest == smallest.digest or any(one.setting == difference.setting for one in needed):
                continue
            outcome = shows(trial, f"Trying without {difference.phrase}")
            (untried if outcome is None else innocent if outcome else needed).append(difference)
            smallest = trial if outcome else smallest
        evidence, calls = [symptom.evidence], other_calls(smallest)
        if len(calls) > 1 and not request.in_chat:
            latest = calls[::-1][:_SINGLE_CALLS_TRIED]
            one = next((p for p in latest if shows(keeping(smallest, [p]), "Trying with one earlier call")), None)
            evidence += (
                [] if one is None else [f"Of the earlier calls, call {number(calls.index(one))} alone is enough."]
            )
        # The control: a change that should not help does not. Without one to make, the fault must at least repeat.
        stays = bool(innocent) or bool(shows(whole, "Running your calls again", repeat=1))
        if not stays:
            evidence.append("Run again in the same way, it did not happen.")
            needed = []
        elif needed:
            which = "it" if len(needed) == 1 else "any one of them"
            evidence.append(f"It needs {joined([one.phrase for one in needed])}: without {which}, it is gone.")
        if innocent:
            evidence.append(f"It stays without {joined([one.phrase for one in innocent], 'or')}.")
        if untried:
            evidence.append(f"It could not be tried without {joined([one.phrase for one in untried], 'or')}.")
        cure = next((one for one in sorted(needed, key=lambda one: one.cost) if self._cures(one, whole, faulty)), None)
        if cure:
            evidence.append(f"With your calls as they are, but without {cure.phrase}, the reply is right.")
        if not needed:
            return _without_a_cause(symptom, tuple(evidence), stays, whole.setup.kind)
        tried = cure or min(needed, key=lambda one: one.cost)
        control = f"doing without {innocent[0].phrase}" if innocent else "running the calls again"
        proof = Proof.of_signs(f"doing without {tried.phrase}", control, symptom.sign in faulty, cure is None, stays)
        finding = replace(_finding(symptom, needed, cure, tuple(evidence)), proof=proof)
        if [one.setting for one in needed] == ["batch"] and symptom.sign == Sign.WRONG:
            return padding.refine(self.judge.baseline, whole, request, finding)
        if symptom.sign == Sign.WRONG and finding.cause == "pipeline":
            return omissions.refine(self.judge, request, finding)
        return finding

    def _cures(self, difference: Difference, whole: Attempt, faulty: set[Sign]) -> bool:
        try:
            seen = self.observe(difference.undo(whole), f"Trying your calls without {difference.phrase}")
        except OvdebugError:
            return False
        return seen is None or (seen.sign == Sign.TIE and Sign.TIE not in faulty)


def _finding(symptom: Symptom, needed: list[Difference], cure: Difference | None, evidence: tuple[str, ...]) -> Finding:
    # An earlier call goes without saying beside what only acts between calls.
    named = sorted([one for one in needed if one.setting != EARLIER_CALLS] or needed, key=lambda one: one.cost)
    lead, summary = cure or named[0], f"{_SYMPTOMS[symptom.sign]} with {joined([one.phrase for one in named])}"
    finding = Finding(
        next((one.cause for one in named if one.cause != "state"), "state"),
        summary,
        evidence,
        f"{cure.advice} {REPORT_IT}" if cure else REPORT_IT,
        setting=lead.setting,
        origin=lead.origin,
        fix=cure.fix if cure else None,
        rank=Rank.CALLS,
    )
    if symptom.sign == Sign.CRASH:
        return replace(finding, cause="crash", rank=Rank.BLOCKING)
    if symptom.sign == Sign.ERROR and all(one.setting != EARLIER_CALLS for one in needed):
        # GenAI raises alike for its own faults and for a combination that it does not take.
        advice = f"{cure.advice if cure else ''} If GenAI's message does not point at your arguments, report it."
        finding = replace(finding, origin=None, advice=advice.strip())
    elif [one.setting for one in needed] == ["num_beams"]:
        # The baseline's beams are wrong too, by a fault of the IR, of the plugin or of GenAI.
        finding = replace(finding, origin=None)
    if symptom.sign not in (Sign.SHORT, Sign.ERROR) or not any(one.is_room for one in needed):
        return finding
    return replace(
        finding,
        cause="capacity",
        summary="the scheduler's limits leave no room for this request",
        advice="Raise cache_size, num_kv_blocks or max_num_batched_tokens in the SchedulerConfig.",
        setting="scheduler_config",
        origin="application",
        rank=Rank.BLOCKING,
    )


def _without_a_cause(symptom: Symptom, evidence: tuple[str, ...], repeats: bool, kind: str) -> Finding:
    what = _SYMPTOMS[symptom.sign]
    summary = f"{what}, also without any feature" if repeats else f"{what}, but not every time"
    if symptom.sign == Sign.CRASH:
        return Finding("crash", summary, evidence, f"Check the model's files and the free memory. {REPORT_IT}")
    if symptom.sign == Sign.ERROR and repeats:
        advice = "Check the generation settings and the properties."
        return Finding("unknown", "GenAI's generate failed", evidence, advice, rank=Rank.INPUT)
    if kind == "LLMPipeline" or not repeats:
        return Finding("unknown", summary, evidence, REPORT_IT, rank=Rank.SYMPTOM)
    advice = f"Try LLMPipeline. {REPORT_IT}"
    return Finding("pipeline", f"{what} in a {kind}", evidence, advice, setting=kind, origin="genai", rank=Rank.CALLS)
