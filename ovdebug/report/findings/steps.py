"""The findings on whole replies and plain IRs, and where in a diagnosis a finding was made."""

from dataclasses import replace

from ovdebug.diagnosis.bisection import GoodUnder
from ovdebug.diagnosis.diagnoser import WorkerCrashed
from ovdebug.diagnosis.findings import Finding, InF32
from ovdebug.diagnosis.merging import OfOtherPrompt
from ovdebug.diagnosis.steps.parts import AlsoRounded, InPart
from ovdebug.diagnosis.steps.plain import NanInput, OtherShape
from ovdebug.diagnosis.steps.reply import LateError
from ovdebug.report.findings.words import REPORT_IT, Words, amend, describe
from ovdebug.text import listing


@describe.register
def _crashed(facts: WorkerCrashed, finding: Finding) -> Words:
    step = "" if facts.step is None else f", at step {facts.step}"
    evidence = (f"The worker died of {facts.how}{step}.", *(f"It printed: {line}" for line in facts.last_words))
    advice = (
        "Check the model's files and the free memory. If it happens again, report it with the output of `ovdebug env`."
    )
    return Words(f"the process crashes: {facts.doing[0].lower()}{facts.doing[1:]}", evidence, advice)


@describe.register
def _nan_input(facts: NanInput, finding: Finding) -> Words:
    evidence = (f"{listing(facts.names)} holds NaN before any op has run.",)
    return Words("an input is not a number", evidence, "Look at what made that input.")


@describe.register
def _other_shape(facts: OtherShape, finding: Finding) -> Words:
    evidence = (f"It is {list(facts.ours)}, and the reference's is {list(facts.theirs)}.",)
    advice = "Check that the reference is the model that this one was exported from."
    return Words(f"the output {facts.name} has another shape", evidence, advice)


@describe.register
def _late_error(facts: LateError, finding: Finding) -> Words:
    measured = f"Over the reply's {facts.count} tokens: {facts.gap}. At its worst, {facts.gap.at_its_worst}."
    if facts.in_f32 is None:
        evidence = measured, "With the tokens before that read as a prompt, no layer is at fault."
        return Words(f"the logits differ at token {facts.step}, and no experiment says why", evidence, REPORT_IT)
    passing = ", ".join(f"{key}={value}" for key, value in (finding.fix or {})["properties"].items())
    evidence = measured, f"With nothing rounded or quantised: {facts.in_f32}."
    advice = f"Pass {passing}, at some cost in speed or memory."
    return Words(f"rounding costs accuracy at token {facts.step} of the reply", evidence, advice)


@amend.register
def _found_late(facts: LateError, words: Words, finding: Finding) -> Words:
    where = (
        f"The logits go wrong at token {facts.step} of the reply's {facts.count}, so the layers were compared there."
    )
    return replace(words, evidence=(where, *words.evidence))


@amend.register
def _in_f32(facts: InF32, words: Words, finding: Finding) -> Words:
    return words.adding("This was measured at full precision, where rounding hides nothing.")


@amend.register
def _in_part(facts: InPart, words: Words, finding: Finding) -> Words:
    if facts.runs > 1:
        words = words.adding(
            f"This is run {facts.shown} of the {facts.runs} that {finding.model} makes, counted from 0."
        )
    if facts.borrowed:
        words = words.adding(
            f"Its inputs {listing(facts.borrowed)} are GenAI's: the original model has no such values."
        )
    return words if facts.is_alone else replace(words, summary=f"in {finding.model}, {words.summary}")


@amend.register
def _also_rounded(facts: AlsoRounded, words: Words, finding: Finding) -> Words:
    return words.adding(f"The same in {facts.model}: {facts.gap}.")


@amend.register
def _of_other_prompt(facts: OfOtherPrompt, words: Words, finding: Finding) -> Words:
    return words.adding(f"Found with the prompt {facts.prompt[:60]!r}.")


@amend.register
def _good_under(facts: GoodUnder, words: Words, finding: Finding) -> Words:
    words = words.adding(f"Under {facts.release}, the same run does not show it.")
    return replace(words, advice=f"Use {facts.release}. Or else: {words.advice}")
