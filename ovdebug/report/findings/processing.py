"""Faults in GenAI's own code before and after the models of a pipeline."""

from ovdebug.diagnosis.code.ending import BaselineResult
from ovdebug.diagnosis.code.processing import OtherPictureSize, WrongCode, WrongSetting, both_values
from ovdebug.diagnosis.findings import Finding
from ovdebug.report.findings.ties import TIE_ADVICE, near_tie_at
from ovdebug.report.findings.words import REPORT_IT, Words, amend, describe
from ovdebug.text import joined, listing

# Two values that take this many characters are left out of a summary.
_LONG_VALUES = 60


@describe.register
def _setting(facts: WrongSetting, finding: Finding) -> Words:
    suspect, setting = facts.suspect, facts.suspect.setting
    those = (
        "that value" if len(facts.every) == 1 else f"the reference's {joined([*dict.fromkeys(facts.every)])} together"
    )
    evidence = (
        both_values(suspect),
        f"That stage as it runs now: {facts.step[0]}. With the reference's value: {facts.step[1]}.",
        f"Your final result against the reference's: {facts.result[0]}. With {those}: {facts.result[1]}.",
    )
    value = f"PoolingType.{suspect.theirs}" if setting == "pooling_type" else f"{suspect.theirs!r:.120}"
    advice = "" if setting == "chat_template" else f"Pass {setting}={value}."
    if finding.origin == "genai":
        advice = f"GenAI does not read {suspect.their_file}. {advice}"
    elif suspect.file:
        advice = f"Put the reference's {setting} into {suspect.file}. --fix DIR writes a copy of the model with it."
    values = f"is {suspect.ours!r}, not {suspect.theirs!r}"
    summary = f"{setting} {values if len(values) < _LONG_VALUES else 'is wrong'}, which changes {facts.what}"
    return Words(summary, evidence, advice)


@describe.register
def _picture_size(facts: OtherPictureSize, finding: Finding) -> Words:
    given, wanted = (listing([f"{width}x{height}" for width, height in side]) for side in (facts.given, facts.wanted))
    evidence = (
        f"The reference scales {given} pixels to {wanted}.",
        f"As it is: {facts.step[0]}. With that size given to GenAI: {facts.step[1]}.",
    )
    return Words("GenAI scales a picture to another size", evidence, f"Scale to {wanted} yourself, and report it.")


@describe.register
def _code(facts: WrongCode, finding: Finding) -> Words:
    evidence = [f"With each model's outputs replaced by the reference's, {facts.what}: {facts.difference}."]
    advice = "No setting explains it. Report it to openvino.genai."
    if facts.lacking:
        evidence.append(f"The original model's {listing(facts.lacking)}.")
        advice = "GenAI cannot do that. Make up for it in your own code or in the settings, and report it."
    return Words(f"GenAI differs from the reference in {facts.what}", tuple(evidence), advice)


@describe.register
def _result(facts: BaselineResult, finding: Finding) -> Words:
    words = _with_the_result(facts, Words("the results differ, and no stage says why", (), REPORT_IT), finding)
    if facts.pixels is not None:
        evidence = *words.evidence, f"{facts.pixels}. With the reference's pixels, the replies are the same."
        if facts.tie:
            summary = f"GenAI resizes a little differently, which decides a near tie at token {facts.tie[0]}"
            return Words(summary, evidence, TIE_ADVICE)
        advice = "Resize the picture to the model's size yourself, and report it to openvino.genai."
        return Words("GenAI resizes the picture differently from the reference", evidence, advice)
    if facts.tie:
        step, lead, limit = facts.tie
        close = f"The reference prefers its choice by {lead:.2g} logits; rounding could explain up to {limit:.1g}."
        return Words(near_tie_at(step), (*words.evidence, close), TIE_ADVICE)
    return words


@amend.register
def _with_the_result(facts: BaselineResult, words: Words, finding: Finding) -> Words:
    return words.adding(f"On the CPU in f32, against the reference: {facts.difference}.")
