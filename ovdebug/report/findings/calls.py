"""The findings on the user's calls."""

import sys
from dataclasses import replace
from typing import Any

from ovdebug.cases.keywords import IgnoredKeyword
from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.calls.check import ScriptDied, ScriptDiffers
from ovdebug.diagnosis.calls.omissions import LostPart
from ovdebug.diagnosis.calls.padding import Padded
from ovdebug.diagnosis.code.stop_tokens import LostStop
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.quick import Unexplained
from ovdebug.diagnosis.search import OnTheCpu, Searched
from ovdebug.kinds.symptoms import (
    Broken,
    Crashed,
    CutShort,
    NotCompiled,
    OtherLogits,
    OtherResult,
    OtherScore,
    OtherToken,
    Raised,
    Sign,
    Symptom,
)
from ovdebug.models.pipelines import SEEING, SPEECH
from ovdebug.report.findings.promises import promise_words
from ovdebug.report.findings.ties import TIE_ADVICE
from ovdebug.report.findings.words import REPORT_IT, Words, amend, describe, token
from ovdebug.runners.pipelines.building import TEXT_KINDS
from ovdebug.text import counted, joined, listing

_WORKAROUNDS = {
    "inputs": "Render the conversation with apply_chat_template, and generate from its ids outside a chat.",
    "batch": "Give each call one text.",
    "streamer": "Let the streamer read the reply to its end.",
    "fresh_pipeline": "Build a new pipeline for this request.",
    "pipeline_per_adapter": "Keep one pipeline for each choice of adapters.",
    "images": "Scale the picture yourself, with Pillow, to the size that the vision encoder takes.",
    "release": "Use the installed release of GenAI.",
    "model": "Save the model once with enable_save_ov_model=True, and load that folder.",
}
_LISTED = 5
_RUN_AGAIN = "Run the script again. If it answers as it did, diagnose on its machine: what differs is not in the case."
_NOT_FINITE = "a batch's padding makes values that are not finite"
_EXPORT_AGAIN = "Generate one prompt a call, and export the model again: the fault is in the IR."


@describe.register
def _searched(facts: Searched, finding: Finding) -> Words:
    evidence = [("" if facts.row is None else f"Prompt {facts.row} of the batch: ") + symptom_text(facts.symptom)]
    if facts.trigger is not None:
        evidence.append(f"Of the earlier calls, call {facts.trigger} alone is enough.")
    if not facts.repeats:
        evidence.append("When the calls were repeated, the fault did not happen.")
    elif facts.needed:
        which = "it" if len(facts.needed) == 1 else "any one of them"
        evidence.append(f"The fault needs {joined(facts.needed)}: without {which}, it is gone.")
    if facts.innocent:
        evidence.append(f"The fault stays without {_some(facts.innocent)}.")
    if facts.untried:
        evidence.append(f"The calls could not be tried without {_some(facts.untried)}.")
    if facts.cure:
        outcome = {NotCompiled: "it compiles", OtherLogits: "the logits are right"}.get(type(facts.symptom.seen))
        outcome = outcome or f"the {_noun(facts)} is right"
        evidence.append(f"With your calls as they are, but without {facts.cure}, {outcome}.")
    if finding.setting == "scheduler_config" and finding.cause == "capacity":
        advice = "Raise cache_size, num_kv_blocks or max_num_batched_tokens in the SchedulerConfig."
        return Words("the scheduler's limits leave no room for this request", tuple(evidence), advice)
    return Words(_summary(facts, finding), tuple(evidence), _advice(facts, finding))


@describe.register
def _unexplained(facts: Unexplained, finding: Finding) -> Words:
    summary = _ending(facts.symptom) if facts.symptom.sign == Sign.CRASH else "a call goes wrong"
    if isinstance(facts.symptom.seen, Broken):
        summary = promise_words(facts.symptom.seen).summary
    evidence = symptom_text(facts.symptom), "Its diagnosis did not get to an end."
    return Words(summary, evidence, "Give its case to `ovdebug diagnose`, which looks for the cause.")


def _ending(symptom: Symptom) -> str:
    return "a call hangs" if isinstance(symptom.seen, Crashed) and symptom.seen.has_hung else "the process crashes"


def _some(phrases: tuple[str, ...]) -> str:
    rest = [f"any one of {len(phrases) - _LISTED + 1} other settings"]
    return joined(phrases if len(phrases) <= _LISTED else [*phrases[: _LISTED - 1], *rest], "or")


def _noun(facts: Searched) -> str:
    return "reply" if facts.pipeline in (*TEXT_KINDS, SPEECH, *SEEING) else "result"


def _summary(facts: Searched, finding: Finding) -> str:
    noun, sign = _noun(facts), facts.symptom.sign
    what = {
        Sign.CRASH: _ending(facts.symptom),
        Sign.ERROR: "generate fails" if noun == "reply" else "the call fails",
        Sign.SHORT: "the reply is cut short" if noun == "reply" else "the call returns nothing",
        Sign.TIE: f"the {noun} changes",
    }.get(sign, f"the {noun} is wrong")
    if isinstance(facts.symptom.seen, Broken) and facts.repeats:
        return promise_words(facts.symptom.seen).summary + (f", with {joined(facts.named)}" if facts.named else "")
    if isinstance(seen := facts.symptom.seen, NotCompiled):
        what = f"the model does not compile for the NPU {seen.platform}".strip()
        return what + (f" with {joined(facts.named)}" if facts.named else "")
    if isinstance(seen, OtherLogits):
        what = "the NPU's LLM mode gives wrong logits"
    if facts.named:
        return f"{what} with {joined(facts.named)}"
    if finding.cause == "pipeline":
        return f"{what} in a {facts.pipeline}"
    if not facts.repeats:
        return f"{what}, but not every time"
    if finding.origin == "plugin":
        return what if isinstance(seen, OtherLogits) else f"{what} on the NPU"
    is_npu = any(isinstance(one, OnTheCpu) for one in finding.also)
    return f"{what}, and no single change cures it" if is_npu else f"{what}, even with every feature off"


def _advice(facts: Searched, finding: Finding) -> str:
    sign, workaround = facts.symptom.sign, _workaround(finding.fix or {})
    if isinstance(facts.symptom.seen, Broken) and not workaround:
        return f"{promise_words(facts.symptom.seen).advice} {REPORT_IT}".strip()
    if finding.origin == "application":
        return workaround
    if facts.named and sign == Sign.ERROR and finding.origin is None:
        return f"{workaround} If GenAI's message does not point at your arguments, report it.".strip()
    if facts.named:
        return f"{workaround} {REPORT_IT}".strip()
    if sign == Sign.WRONG and finding.origin == "plugin":
        return f"Use the CPU or the GPU, or another release of OpenVINO. {REPORT_IT}"
    if sign == Sign.CRASH:
        return f"Check the model's files and the free memory. {REPORT_IT}"
    if sign == Sign.ERROR and facts.repeats:
        return "Check the input, the generation settings and the properties."
    return f"Try LLMPipeline. {REPORT_IT}" if finding.cause == "pipeline" else REPORT_IT


def _workaround(fix: dict[str, Any]) -> str:
    values = fix.get("properties") or fix.get("generation") or {}
    if scheduler := values.get("scheduler_config"):
        return f"Pass a scheduler_config with {_assigned(scheduler)}."
    if given := {key: value for key, value in values.items() if value is not None}:
        return f"Pass {_assigned(given)}."
    if "CACHE_DIR" in values:
        return "Empty the folder of CACHE_DIR, so that the model is compiled anew, or leave CACHE_DIR out."
    if values:
        return f"Build the pipeline without {joined([*values])}."
    return next((_WORKAROUNDS[key] for key in fix if key in _WORKAROUNDS), "")


def _assigned(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={'sys.maxsize' if value == sys.maxsize else repr(value)}" for key, value in values.items())


def symptom_text(symptom: Symptom) -> str:
    match symptom.seen:
        case Crashed(how, call, last_words):
            where = "while the pipeline was built" if call is None else f"in call {call}, at step {symptom.step}"
            return f"The process died of {how} {where}." + "".join(f" It printed: {line}" for line in last_words)
        case Raised(error):
            return f"GenAI raised: {error}."
        case CutShort(None):
            return "It returned nothing, and the baseline gives a result."
        case CutShort(int() as tokens):
            return f"It gave {counted(tokens, 'token')}, and the baseline goes on."
        case OtherToken(took, best, lead, limit):
            return (
                f"Token {symptom.step} is {token(took)}. The baseline prefers {token(best)} by {lead:.2g} logits; "
                f"rounding could explain at most {limit:.1g}."
            )
        case OtherScore(claimed, actual):
            return f"It gives a beam a log-probability of {claimed:.4g}. The baseline gives it {actual:.4g}."
        case Broken() as broken:
            return " ".join(promise_words(broken).evidence)
        case OtherLogits(gap):
            return f"Against the reference, on the same tokens: {gap}."
        case NotCompiled(error):
            return f"OpenVINO says: {error}."
        case OtherResult(difference):
            return f"Your call against the baseline: {difference}."
    return f"{symptom.seen}."


@describe.register
def _tie(facts: Symptom, finding: Finding) -> Words:
    seen = facts.seen
    assert isinstance(seen, OtherToken)
    choice = f"{token(seen.best)} leads {token(seen.took)}" if seen.took else "the best token leads"
    evidence = [f"In f32, {choice} by {seen.lead:.2g} logits; rounding could explain up to {seen.limit:.1g}."]
    evidence += ["With nothing rounded, your model takes the same token."] * finding.confirmed
    return Words(f"token {facts.step} is a near tie between two choices", tuple(evidence), TIE_ADVICE)


@describe.register
def _invalid_settings(facts: Raised, finding: Finding) -> Words:
    evidence = (f"GenAI raised: {facts.error}.",)
    return Words("GenAI refuses the generation settings", evidence, "Correct them where they are set.")


@describe.register
def _script_differs(facts: ScriptDiffers, finding: Finding) -> Words:
    if facts.has_failed:
        summary = "the replay fails where the script did not"
        evidence = ["The script got a result.", f"In the replay, {symptom_text(facts.seen)}"]
    elif isinstance(seen := facts.seen.seen, OtherResult):
        summary = f"the script got another {'result' if facts.seen.step is None else 'reply'} than its replay gives"
        evidence = [f"The script got {seen.difference}."]
        if facts.seen.step is not None:
            evidence.append(f"The replies differ at token {facts.seen.step}, by more than rounding explains.")
    else:
        summary = "the script's call failed, and its replay does not"
        evidence = [f"In the script, {symptom_text(facts.seen)}", "The replay gives a result."]
    if not facts.omitted:
        return Words(summary, tuple(evidence), _RUN_AGAIN)
    advice = "Load that from a path, and after the capture has begun. `ovdebug capture` sees the whole script."
    return Words(summary, (*evidence, f"The replay lacks {listing(facts.omitted)}."), advice)


@describe.register
def _script_died(facts: ScriptDied, finding: Finding) -> Words:
    where = "while the pipeline was built" if finding.call is None else f"in call {finding.call}"
    evidence = (f"The script's process ended {where}, without a Python error.", "The replay ran to its end.")
    advice = "Look at what else runs in that process, such as a streamer, and at the free memory."
    return Words("the script died, but its replay does not", evidence, advice)


@describe.register
def _ignored_keyword(facts: IgnoredKeyword, finding: Finding) -> Words:
    evidence = (f"GenAI accepts {facts.given}= without an error, and does not read it.",)
    if facts.instead is None:
        return Words(
            f"GenAI ignores {facts.given}=", evidence, "Leave it out. GenerationConfig lists what GenAI reads."
        )
    is_method = facts.instead in ("start_chat", "set_generation_config")
    instead = f"{facts.instead}(...)" if is_method else f"{facts.instead}="
    return Words(f"GenAI ignores {facts.given}=, and needs {instead} for that", evidence, f"Use {instead} instead.")


@describe.register
def _lost_stop(facts: LostStop, finding: Finding) -> Words:
    evidence = (
        f"set_generation_config made {token(facts.token)} a stop token.",
        f"It is token {facts.step} of the reply, which goes on.",
        "With paged attention, a call that brings its own GenerationConfig gets the stop tokens that the pipeline was "
        "built with. With SDPA it gets those that were set.",
    )
    advice = f"{_workaround(finding.fix or {})} {REPORT_IT}".strip()
    return Words("a stop token of set_generation_config does not end the reply", evidence, advice)


@amend.register
def _lost_part(facts: LostPart, words: Words, finding: Finding) -> Words:
    part, (seen, *others) = "the system message" if facts.is_system else "every earlier turn", words.evidence
    evidence = (seen, f"It is the baseline's reply to the conversation without {part}.", *others)
    return replace(words, summary=f"{words.summary}: {part} is lost", evidence=evidence)


@describe.register
def _padding_would_overflow(facts: Padded, finding: Finding) -> Words:
    evidence = (
        "The prompts differ in length, so a batch pads the shorter. They were asked one by one.",
        f"Without GenAI, on the CPU in f32, {facts.count} masked tokens before a row make its logits NaN or Inf.",
    )
    return Words(_NOT_FINITE + _first_in(finding), evidence, _EXPORT_AGAIN)


@amend.register
def _padded(facts: Padded, words: Words, finding: Finding) -> Words:
    if facts.gap.distance <= AGREEMENT:
        return words.adding("The IR itself treats a padded row rightly, on the CPU in f32.")
    words = words.adding(
        f"Without GenAI, on the CPU in f32, {facts.count} masked tokens before this row give {facts.gap}."
    )
    summary = _NOT_FINITE
    if facts.gap.finite and facts.is_seen:
        summary = "attention sees a batch's padding"
        words = words.adding("Other tokens in the padding change the result, although the mask hides them.")
    elif facts.gap.finite:
        summary = "positions count a batch's padding"
        words = words.adding("Other tokens in the padding change nothing, so it acts only by its length.")
    return Words(summary + _first_in(finding), words.evidence, _EXPORT_AGAIN)


def _first_in(finding: Finding) -> str:
    return f", first in {finding.layer}" if finding.layer else ""
