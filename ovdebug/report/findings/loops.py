"""The findings on a loop of the user's own, and on transformers' `generate`."""

import math
from collections.abc import Iterator

from ovdebug.diagnosis.calls.check import LateRead
from ovdebug.diagnosis.elsewhere.loops import (
    DefaultLength,
    InferenceFailed,
    OtherChoice,
    OtherLogits,
    WronglyFed,
    WronglyRead,
)
from ovdebug.diagnosis.findings import Finding
from ovdebug.report.findings.calls import symptom_text
from ovdebug.report.findings.words import REPORT_IT, Words, describe, token
from ovdebug.subjects.replies import Misfed, Slip
from ovdebug.text import counted, first_difference, joined

_PADDING = "the batch is padded on the right"
_PAD_LEFT = 'Pad on the left: set tokenizer.padding_side = "left".'
_INPUTS = {
    "attention_mask": "Give attention_mask a column for every token so far, cached or new, with 0 only at the padding.",
    "position_ids": "Number each token by the tokens before it, cached ones too: cumsum(attention_mask) - 1.",
    "beam_idx": "Give beam_idx the row that each row goes on from. Without beams, that is np.arange(batch).",
}
_SHOWN = 6


@describe.register
def _wrongly_fed(facts: WronglyFed, finding: Finding) -> Words:
    mistake, (got, right) = facts.mistake, facts.tokens
    effect = (
        f"The likeliest tokens' scores are off by up to {facts.error:.2g} logits"
        if math.isfinite(facts.error)
        else "The logits are not finite"
    )
    effect = f"{effect} against the same tokens in a fresh request."
    if got is None:
        effect = f"That inference fails{f': {mistake.error}' if mistake.error else ''}."
    elif got != right:
        effect += f" The likeliest token is {token(got)}, and should be {token(right)}."
    cure = ["With only that corrected, the logits are right. Repeated unchanged, they stay wrong."] * finding.confirmed
    cached, count = counted(mistake.cached, "token"), len(mistake.tokens)
    if mistake.slip == Slip.NOT_RESET:
        seen = f"A new prompt of {counted(count, 'token')} is fed while the state still holds {cached} of the last one."
        return Words(
            "the state is not reset between two prompts",
            (seen, effect, *cure),
            "Call request.reset_state() once before each prompt, outside the loop over its tokens.",
        )
    if mistake.slip == Slip.RESET_IN_REPLY:
        seen = f"After {cached}, the next one is fed alone to an empty state."
        advice = "Use one request for the whole reply, and call reset_state() only before its prompt."
        return Words("the state is emptied in the middle of a reply", (seen, effect, *cure), advice)
    if mistake.slip == Slip.FED_AGAIN:
        seen = f"The state holds {cached}, and input_ids has those again, before the new ones."
        advice = "Feed only the new tokens, or call request.reset_state() before you feed the whole sequence."
        return Words("the whole sequence is fed again on top of the cache", (seen, effect, *cure), advice)
    evidence = (*_inputs(mistake), effect, *cure)
    if mistake.slip == Slip.RIGHT_PADDING:
        return Words(f"{_PADDING}, and its positions count that padding", evidence, _PAD_LEFT)
    names = [name.split()[0] for name in mistake.inputs]
    advice = (
        " ".join(_INPUTS[name] for name in names)
        if finding.origin
        else "Report it to optimum-intel, which makes that input."
    )
    return Words(f"{joined(names)} {'is' if len(names) == 1 else 'are'} wrong", evidence, advice)


def _inputs(mistake: Misfed) -> Iterator[str]:
    state = f"With {counted(mistake.cached, 'token')} in the state" if mistake.cached else "At the prompt"
    for name, (got, wanted) in mistake.inputs.items():
        start = max((first_difference(got, wanted) or 0) - 1, 0) if len(wanted) > _SHOWN else 0
        what = {"attention_mask": "the shape of attention_mask", "beam_idx": name}.get(name)
        what = what or name.split()[0] + f" of row {mistake.seen.row}" * (len(mistake.right[-1].ids) > 1)
        yield f"{state}, {what} is {_part(got, start)}. It should be {_part(wanted, start)}."


def _part(values: list[int], start: int) -> str:
    shown = [
        *["..."] * bool(start),
        *map(str, values[start : start + _SHOWN]),
        *["..."] * (len(values) > start + _SHOWN),
    ]
    return f"[{', '.join(shown)}]"


@describe.register
def _wrongly_read(facts: WronglyRead, finding: Finding) -> Words:
    row, column = facts.mistake.place
    evidence = (
        f"It takes {token(facts.took)}, the likeliest token in logits[{row}, {column}].",
        f"At that sequence's last token the likeliest is {token(facts.best)}, by {facts.lead:.2g} logits.",
    )
    if facts.mistake.slip == Slip.RIGHT_PADDING:
        return Words(f"{_PADDING}, so the next token is read at the padding", evidence, _PAD_LEFT)
    advice = "Read each sequence's next token from its own last row: logits[sequence, -1]."
    return Words("the next token is read from the wrong row of the logits", evidence, advice)


@describe.register
def _late_read(facts: LateRead, finding: Finding) -> Words:
    evidence = (
        f"{facts.taken} takes {facts.output} as an array that shares the request's memory.",
        f"The inference at {facts.overwritten} writes there again.",
        f"When {facts.read} reads the array, {facts.changed:.0%} of the values that were sampled have changed.",
    )
    advice = "Keep a copy: tensor.data.copy(), or infer without share_outputs=True."
    return Words("an output is read after the next inference has overwritten it", evidence, advice)


@describe.register
def _other_logits(facts: OtherLogits, finding: Finding) -> Words:
    off = (
        f"are off by up to {facts.error:.2g}; rounding could explain {facts.limit:.1g}"
        if math.isfinite(facts.error)
        else "are not finite"
    )
    seen = f"At token {facts.step}, against the same tokens fed alone, the script's logits {off}."
    if finding.cause == "unknown":
        evidence = (seen, "Its inputs are right, and fed the same here, the model does not give its logits.")
        advice = (
            "If the script edits the model in memory, save that and give it with --model. Else diagnose on its machine."
        )
        return Words("the script got other logits than this model gives", evidence, advice)
    if finding.setting == "CACHE_DIR":
        evidence = (seen, "Compiled anew and fed the same, the model is right.")
        return Words("the compiled model in CACHE_DIR is wrong", evidence, "Empty that folder, or leave CACHE_DIR out.")
    where = "also" if finding.origin == "export" else "but not"
    evidence = (seen, f"Its inputs are right. Fed the same here, the model is wrong again, {where} on the CPU in f32.")
    if facts.is_batch:
        return Words(
            "a row of a batch gets other logits than alone", evidence, f"Feed one sequence at a time. {REPORT_IT}"
        )
    advice = f"Feed the prompt at once, and then one token at a time. {REPORT_IT}"
    return Words("the logits depend on how the tokens are split into inferences", evidence, advice)


@describe.register
def _failed(facts: InferenceFailed, finding: Finding) -> Words:
    evidence = (f"It raised {facts.error}.", "No mistake was found in its mask, its positions or its state.")
    return Words("the script's call failed", evidence, "Check the shapes and types of its inputs, and its arguments.")


@describe.register
def _other_choice(facts: OtherChoice, finding: Finding) -> Words:
    evidence = (symptom_text(facts.symptom), "The logits that the model gave the script are right.")
    advice = "Look for code that changes the logits or the result, such as a subclass of the model."
    return Words("generate took a token that its settings do not allow", evidence, advice)


@describe.register
def _default_length(facts: DefaultLength, finding: Finding) -> Words:
    evidence = (f"It ends after {counted(facts.count, 'token')}, at no stop token, and nothing sets a limit.",)
    return Words("transformers' default length cuts the reply short", evidence, "Pass max_new_tokens to generate.")
