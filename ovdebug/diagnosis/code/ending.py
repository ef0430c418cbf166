"""When no stage is at fault: does the baseline, with nothing replaced, give the reference's result?"""

from dataclasses import replace

from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.code.examination import Examination
from ovdebug.diagnosis.code.processing import apart
from ovdebug.diagnosis.findings import REPORT_IT, TIE_ADVICE, Finding, Rank, StageResult
from ovdebug.diagnosis.proof import Proof
from ovdebug.diagnosis.stages.calls import ALIKE
from ovdebug.kinds.staged import ties
from ovdebug.kinds.staged.data import PICTURE
from ovdebug.runners.pipelines.ends import Pass, numbered


def check(exam: Examination) -> None:
    if any(one.origin != "plugin" and (one.rank < Rank.RISK or one.cause == "unknown") for one in exam.findings):
        return
    kind, wanted = exam.kind, exam.expected.flow
    own = exam.outcome("Making each call alone, in the baseline", exam.plain)
    if (distance := kind.distance(own, wanted.outcome)) <= AGREEMENT:
        return
    symptom = f"On the CPU in f32, against the reference: {kind.against(own, wanted.outcome)}."
    if rounded := next((one for one in exam.findings if one.cause == "weight-compression"), None):
        exam.findings[exam.findings.index(rounded)] = replace(rounded, evidence=(*rounded.evidence, symptom))
    elif kind.accumulates and distance <= ALIKE:
        exam.notes.append(f"Each step is right, and what they round adds up. {symptom}")
    elif exam.expected.pictures and (finding := _ask_of_resizing(exam, symptom)):
        exam.findings.append(finding)
    elif (found := ties.parting(kind.decoder, wanted, own)) and found.is_tie(AGREEMENT):
        summary = f"step {found.step} is a toss-up between two tokens"
        evidence = symptom, found.said("the reference", AGREEMENT)
        exam.findings.append(Finding("near-tie", summary, evidence, TIE_ADVICE, rank=Rank.TIE))
    else:
        summary = "the results differ, and no stage says why"
        exam.findings.append(Finding("unknown", summary, (symptom,), REPORT_IT, rank=Rank.UNEXPLAINED))


def _ask_of_resizing(exam: Examination, symptom: str) -> Finding | None:
    """Give the vision encoder the reference's pixels. Two resizers that are right differ beyond rounding."""
    kind, wanted = exam.kind, exam.expected.flow
    given = [
        Pass(model, {name: values for name, values in one.inputs.items() if kind.stage_of(model, name, n) == PICTURE})
        for (model, n), one in numbered(wanted.passes).items()
    ]
    if not any(one.inputs for one in given):
        return None
    runs = (exam.follow("Trying the reference's pixels", exam.plain, given=some).outcome for some in (given, []))
    after, control = (kind.distance(outcome, wanted.outcome) > AGREEMENT for outcome in runs)
    if after or not control:
        return None
    flow, detail = exam.follow("", exam.plain), exam.verdicts[PICTURE].detail
    seen = ((ours.inputs, numbered(given).get(place, ours).inputs) for place, ours in numbered(flow.passes).items())
    distance = max(apart(a[name], e[name])[0] for a, e in seen for name in e if name in a)
    proof = Proof.of_signs("feeding the reference's pixels", "running it again", True, after, control)
    evidence = symptom, f"{detail}. With the reference's pixels, the replies are the same."
    found = ties.parting(kind.decoder, wanted, flow.outcome)
    if found and distance <= ALIKE and found.is_tie(AGREEMENT + distance):
        summary = f"GenAI resizes a little otherwise, which turns a close choice at step {found.step}"
        return Finding("near-tie", summary, evidence, TIE_ADVICE, proof=proof, origin="genai", rank=Rank.TIE)
    exam.verdicts[PICTURE] = StageResult(PICTURE, "wrong", detail)
    advice = "Resize the picture to the model's size yourself, and report it to openvino.genai."
    summary = "GenAI resizes the picture otherwise than the reference"
    return Finding(
        "preprocessing", summary, evidence, advice, proof=proof, origin="genai", stage=PICTURE, rank=Rank.INPUT
    )
