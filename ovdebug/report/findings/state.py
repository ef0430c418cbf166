"""Faults in what a model keeps between steps, and in how it is run."""

import math
from dataclasses import replace

from ovdebug.checks.precision import PRECISION
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.cache import CachedDecoding, WrongAtOnce
from ovdebug.diagnosis.model.length import FromLength
from ovdebug.diagnosis.model.paging import CuredByPrefixCaching, FirstModule, LostState, PagedGap, WrongRotation
from ovdebug.diagnosis.model.read_back import WrongReadBack
from ovdebug.diagnosis.model.repetition import Unrepeatable
from ovdebug.diagnosis.model.settings import UnexplainedBySettings
from ovdebug.diagnosis.steps.shortening import InTheStart
from ovdebug.kinds.judge import BACKEND
from ovdebug.report.findings.words import REPORT_IT, Words, amend, describe, words_for

_USE_SDPA = f'Pass {BACKEND}="SDPA"'


@describe.register
def _read_back(facts: WrongReadBack, finding: Finding) -> Words:
    cure = f"Pass {PRECISION}={facts.other}" if finding.confirmed else "On this device, do not read or trim the state"
    return Words(
        f"query_state gives wrong values for {facts.name}, although the outputs are right",
        (
            f"After {facts.inferences} inferences, against the CPU in f32: {facts.gap}.",
            f"With {PRECISION}={facts.other}: {facts.in_other}.",
        ),
        f"{cure}. {REPORT_IT}",
    )


@describe.register
def _unrepeatable(facts: Unrepeatable, finding: Finding) -> Words:
    cause = "State leaks from one request to the next" if finding.confirmed else "Loading the model again does not help"
    return Words(
        f"the same request gives other {'outputs' if facts.again.kl is None else 'logits'} when it is repeated",
        (
            f"Between two runs on the same input: {facts.again}.",
            f"Between two runs that each had a new process: {facts.fresh}.",
        ),
        f"{cause}. {REPORT_IT}",
    )


@describe.register
def _cached(facts: CachedDecoding, finding: Finding) -> Words:
    evidence = [
        f"At token {facts.step}, KL to the reference is {facts.cached.kl:.2g} from the cache and "
        f"{facts.recomputed.kl:.2g} recomputed."
    ]
    if finding.layer:
        evidence.append(f"{finding.layer} is right on the prompt and wrong when it reads the cache.")
    advice = (
        "Look at how the cache, the mask and the positions are carried between steps. "
        '`run --tap "kv.**"` shows the cache.'
    )
    return Words("decoding from the KV cache differs from a full recompute", tuple(evidence), advice)


@amend.register
def _same_fault(facts: Finding, words: Words, finding: Finding) -> Words:
    return words.adding(*words_for(facts).evidence)


@amend.register
def _from_length(facts: FromLength, words: Words, finding: Finding) -> Words:
    words = words.adding(f"The first {facts.right:,} tokens of prompt and reply are right, and one more is wrong.")
    if not facts.keys:
        return replace(words, summary=f"{words.summary}, beyond {facts.right:,} tokens")
    key, value = next(iter(facts.keys.items()))
    what = "window" if "window" in key else "chunk" if "chunk" in key else "rotary switch"
    words = words.adding(f"That matches {key}={value} in the model's config.json.")
    return replace(words, summary=f"{words.summary}, beyond the model's {what} of {value:,} tokens")


@amend.register
def _in_the_start(facts: InTheStart, words: Words, finding: Finding) -> Words:
    start = f"The first {facts.tokens:,} of the prompt's {facts.total:,} tokens show it, and the figures are for those."
    return words.adding(start)


@describe.register
def _at_once(facts: WrongAtOnce, finding: Finding) -> Words:
    return Words(
        "the model gives other logits when it reads the prompt at once than in pieces",
        (
            f"On {facts.device}, at token {facts.step}. At once: {facts.whole}. In pieces of up to {facts.longest} "
            f"tokens: {facts.split}.",
            "The layers were measured on those pieces, so they do not show which module is wrong in one pass.",
        ),
        "Find the shortest prompt that shows it with --sweep. To see every module of the whole prompt, record the "
        "model with `ovdebug run --record`, and the reference too, and compare the two.",
    )


@describe.register
def _not_a_setting(facts: UnexplainedBySettings, finding: Finding) -> Words:
    gap, other = facts.gap, facts.other
    if facts.what == "paged attention":
        words = Words(
            "paged attention is further from the reference than SDPA",
            (f"With paged attention: {gap}.", f"With SDPA: {other}."),
            f"{_USE_SDPA}, and report it with the output of `ovdebug env`.",
        )
        if finding.origin:
            return words
        return replace(words.adding("The faulty layer may be the cause."), advice="Fix the layer, and diagnose again.")
    if facts.what == "device":
        evidence = (f"Against the same IR on the CPU in f32: {gap}, which no setting explains.",)
        return Words(f"{facts.device} gives other values than the CPU", evidence, REPORT_IT)
    return Words(
        "the error disappears when debug outputs are added",
        (f"As you run it: {gap}, which no setting explains.", f"With a debug output at every layer: {other}."),
        f"Extra outputs prevent fusions and buffer reuse, so suspect those. {REPORT_IT}",
    )


@describe.register
def _paged(facts: PagedGap, finding: Finding) -> Words:
    return Words(
        "paged attention computes other values than SDPA",
        (f"In f32, against the IR as it is on disk, paged attention has {facts.paged}, and SDPA {facts.plain}.",),
        f"{_USE_SDPA}, and report it with the output of `ovdebug env`.",
    )


@amend.register
def _paged_module(facts: FirstModule, words: Words, finding: Finding) -> Words:
    when = "in the prompt" if facts.step is None else f"at token {facts.step}; the tokens before are right"
    how = f"by {facts.error:.2g} (relative L2)" if math.isfinite(facts.error) else "with NaN or Inf"
    found = f"{facts.name} is the first module to differ, {how}, {when}."
    return replace(words.adding(found), summary=f"{words.summary}, from {finding.layer} on")


@amend.register
def _rotation(facts: WrongRotation, words: Words, finding: Finding) -> Words:
    return Words(
        f"the export ignores position_ids, so paged attention gives {finding.layer} wrong positions",
        (
            *words.evidence,
            f"Its keys are off by {facts.keys:.2g} and its values by {facts.values:.1g}, so the rotary embedding is "
            "what differs.",
            "The export makes its rotary angles from the shapes of its inputs, not from position_ids. Paged attention "
            "puts tokens on the batch axis, where those shapes no longer count them.",
        ),
        f"{_USE_SDPA}, and report it to optimum-intel.",
    )


@amend.register
def _lost_state(facts: LostState, words: Words, finding: Finding) -> Words:
    same = f"SDPA gives the same wrong logits once its {facts.part} states are cleared after each step: {facts.gap}."
    summary = f"paged attention does not carry the {facts.part} state of {finding.layer} to the next step"
    return replace(words.adding(same), summary=summary)


@amend.register
def _prefix_caching(facts: CuredByPrefixCaching, words: Words, finding: Finding) -> Words:
    return Words(
        f"without prefix caching, {words.summary}",
        (*words.evidence, f"With enable_prefix_caching=True in the SchedulerConfig: {facts.gap}."),
        "Set enable_prefix_caching=True in the SchedulerConfig, and report it with the output of `ovdebug env`.",
    )
