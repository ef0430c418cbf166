"""When no stage is at fault: does the baseline, with nothing replaced, give the reference's result?"""

from dataclasses import dataclass, replace

from ovdebug.checks.logits import tie_limit
from ovdebug.checks.precision import AGREEMENT, ALIKE
from ovdebug.diagnosis.code.examination import Examination
from ovdebug.diagnosis.code.processing import apart
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.diagnosis.result import StageResult
from ovdebug.kinds.staged import ties
from ovdebug.kinds.staged.data import PICTURE, Outcome
from ovdebug.runners.pipelines.ends import Pass, numbered


@dataclass(frozen=True)
class BaselineResult:
    """How it and the `pixels` that cause it differ from the reference's. A near `tie` has a step, lead and limit."""

    difference: str
    pixels: str | None = None
    tie: tuple[int, float, float] | None = None


def check(exam: Examination) -> None:
    if any(one.origin != "plugin" and (one.rank < Rank.RISK or one.cause == "unknown") for one in exam.findings):
        return
    kind, wanted = exam.kind, exam.expected.flow
    own = exam.outcome("Making each call alone, in the baseline", exam.plain)
    if (distance := kind.distance(own, wanted.outcome)) <= AGREEMENT:
        return
    difference = kind.against(own, wanted.outcome)
    if rounded := next((one for one in exam.findings if one.cause == "weight-compression"), None):
        exam.findings[exam.findings.index(rounded)] = rounded.adding(BaselineResult(difference))
    elif kind.accumulates and distance <= ALIKE:
        exam.notes.append(f"Each step is right, but their rounding adds up. On the CPU in f32: {difference}.")
    elif exam.expected.pictures and (finding := _ask_of_resizing(exam, own, difference)):
        exam.findings.append(finding)
    elif (found := ties.parting(kind, wanted, own)) and found.is_tie(AGREEMENT):
        facts = BaselineResult(difference, tie=(found.step, found.lead, tie_limit(found.logits, AGREEMENT)))
        exam.findings.append(Finding("near-tie", facts, rank=Rank.TIE))
    else:
        exam.findings.append(Finding("unknown", BaselineResult(difference), rank=Rank.UNEXPLAINED))


def _ask_of_resizing(exam: Examination, own: Outcome, difference: str) -> Finding | None:
    """Give the vision encoder the reference's pixels. Two resizers that are right differ beyond rounding."""
    kind, wanted = exam.kind, exam.expected.flow
    given = [
        Pass(model, {name: values for name, values in one.inputs.items() if kind.stage_of(model, name, n) == PICTURE})
        for (model, n), one in numbered(wanted.passes).items()
    ]
    if not any(one.inputs for one in given):
        return None
    after, control = (exam.follow("Trying the reference's pixels", exam.plain, given=x).outcome for x in (given, []))
    change = "feeding the reference's pixels", after
    proof = test(lambda outcome: kind.distance(outcome, wanted.outcome), own, change, (AGAIN, control), AGREEMENT)
    if not proof.holds:
        return None
    flow, detail = exam.follow("", exam.plain), exam.verdicts[PICTURE].detail
    seen = ((ours.inputs, numbered(given).get(place, ours).inputs) for place, ours in numbered(flow.passes).items())
    distance = max(apart(a[name], e[name])[0] for a, e in seen for name in e if name in a)
    facts = BaselineResult(difference, detail)
    found = ties.parting(kind, wanted, flow.outcome)
    if found and distance <= ALIKE and found.is_tie(AGREEMENT + distance):
        facts = replace(facts, tie=(found.step, found.lead, tie_limit(found.logits, AGREEMENT + distance)))
        return Finding("near-tie", facts, proof=proof, origin="genai", rank=Rank.TIE)
    exam.verdicts[PICTURE] = StageResult(PICTURE, "wrong", detail)
    return Finding("preprocessing", facts, proof=proof, origin="genai", stage=PICTURE, rank=Rank.INPUT)
