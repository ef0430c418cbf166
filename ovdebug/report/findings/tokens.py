"""Faults between text and ids: the template, the tokenizer and the detokenizer."""

from dataclasses import replace

from ovdebug.diagnosis.code.detokenizer import OtherText
from ovdebug.diagnosis.code.inputs import IdsPattern, InGenai, LostTurn, OtherIds, StrayToken, TruncatedPrompt
from ovdebug.diagnosis.code.template_file import TemplateInUse
from ovdebug.diagnosis.code.tokenizer_release import NewerTokenizer
from ovdebug.diagnosis.findings import Finding
from ovdebug.report.findings.words import REPORT_IT, Words, amend, describe, token

_CONVERT = "Convert the tokenizer again from the original model (`convert_tokenizer ORIGINAL --with-detokenizer`)."
_SET = "Give GenAI the original model's chat template, with set_chat_template."
# The advice by where the template comes from.
_TEMPLATES = {
    "script": "Correct the template that the script sets.",
    "gguf": f"{_SET} GenAI reads its own from the GGUF file.",
    "tokenizer": f"{_SET} Editing the export's chat_template.jinja changes nothing: GenAI reads the template inside "
    "openvino_tokenizer.xml. Or correct the export for good, with openvino-tokenizers' command `convert_tokenizer "
    "ORIGINAL_MODEL --with-detokenizer -o EXPORT_FOLDER`.",
    "file": f"{_SET} Or save it as chat_template.jinja in the model's folder.",
    "outside": "Save the original model's chat template as chat_template.jinja in the model's folder.",
}
_ONE_BOS = "Let either the tokenizer or the template add it, as the original model does."
# The summary and the advice.
_PATTERNS = {
    IdsPattern.TEMPLATE_TWICE: (
        "the chat template is applied twice",
        "The prompt has the template already: set apply_chat_template=False.",
    ),
    IdsPattern.NO_TEMPLATE: ("the chat template is not applied", ""),
    IdsPattern.EXTRA_TEMPLATE: (
        "the chat template is applied, but not for the reference",
        "Set apply_chat_template=False.",
    ),
    IdsPattern.OTHER_TEMPLATE: ("the prompt gets another chat template than the reference's", ""),
    IdsPattern.BOS_DOUBLED: ("the start token (BOS) is doubled", _ONE_BOS),
    IdsPattern.BOS_ADDED: ("the start token (BOS) is added, and the reference has none", _ONE_BOS),
    IdsPattern.BOS_MISSING: ("the start token (BOS) is missing", f"Check the template. {_CONVERT}"),
    IdsPattern.OTHER_SPLIT: ("the same text is split into other tokens", _CONVERT),
    IdsPattern.SPACE_ADDED: ("the tokenizer adds white space", _CONVERT),
    IdsPattern.SPACE_DROPPED: ("the tokenizer drops white space", _CONVERT),
    IdsPattern.SPACE_AROUND: (
        "white space differs around the prompt, by the tokenizer or the template",
        _CONVERT,
    ),
    IdsPattern.TRUNCATED: ("the prompt is truncated", f"{_CONVERT} Set no maximum length."),
    IdsPattern.OTHER_SYSTEM: ("the model is given another system turn", ""),
    IdsPattern.ADDED_SYSTEM: ("the model is given an added system turn", ""),
    IdsPattern.NO_SYSTEM: ("the model is given no system turn", ""),
    IdsPattern.NO_ANSWER_START: (
        "the prompt lacks the template's start of an answer",
        "If you call apply_chat_template yourself, pass add_generation_prompt=True.",
    ),
    IdsPattern.OTHER: ("the prompt's ids differ", f"Check that the tokenizer is the original model's. {_CONVERT}"),
}


@describe.register
def _other_ids(facts: OtherIds, finding: Finding) -> Words:
    if isinstance(facts.pattern, LostTurn):
        cause = _lost_turn(facts.pattern, finding)
    else:
        summary, advice = _PATTERNS[facts.pattern]
        is_own = finding.origin == "application" and facts.pattern == IdsPattern.BOS_DOUBLED
        cause = Words(
            summary, (), "The template adds it: encode its text with add_special_tokens=False." if is_own else advice
        )
    if facts.pattern == IdsPattern.TEMPLATE_TWICE and (facts.in_chat or facts.start):
        advice = f"Set apply_chat_template=False, and take {facts.start} off its start, since the tokenizer adds that."
        advice = "A chat always applies the template, so give it the plain text." if facts.in_chat else advice
        cause = replace(cause, advice=f"The prompt has the template already. {advice}")
    ours, theirs = (_ids(labels) for labels in facts.labels)
    evidence = (
        f"The model is fed {facts.lengths[0]} ids and the reference {facts.lengths[1]}. "
        f"They differ from position {facts.at}.",
        f"From there, the model gets: {ours}",
        f"From there, the reference gets: {theirs}",
        f"Fed the reference's ids, the model gives {facts.gap}."
        if facts.gap or not finding.proof
        else f"After {finding.proof.undoing}, the ids are the same.",
    )
    return Words(cause.summary, (*evidence, *cause.evidence), cause.advice)


def _ids(labels: list[str]) -> str:
    if not labels:
        return "nothing more"
    numbers, texts = zip(*(label[:-1].split("[", 1) for label in labels), strict=True)
    return f"'{''.join(texts)}' (ids {' '.join(numbers)})"


@amend.register
def _in_genai(facts: InGenai, words: Words, finding: Finding) -> Words:
    evidence = "The GGUF file is right, and the tokenizer that GenAI builds from it is not."
    if facts.is_engine:
        evidence = "Jinja and GenAI's own template engine make different texts of the same template."
    advice = "Encode the prompt with the original model's tokenizer, and give generate those ids."
    if facts.text:
        advice = "Write the whole prompt yourself, and pass apply_chat_template=False."
        advice += f" This gives the right ids: {facts.text!r:.200}."
    return Words(words.summary, (*words.evidence, evidence), f"{advice} {REPORT_IT}")


@describe.register
def _lost_turn(facts: LostTurn, finding: Finding) -> Words:
    what = {"assistant": "earlier answers", "system": "the system message"}.get(facts.role, f"{facts.role} messages")
    evidence = (
        f"Message {facts.place} ({facts.role}) is missing from the prompt, whatever it says. "
        f"The prompt has {facts.kept} of the other {facts.others}."
    )
    return Words(f"the chat template loses {what}", (evidence,), "")


@amend.register
def _template_in_use(facts: TemplateInUse, words: Words, finding: Finding) -> Words:
    if facts.place == "outside" and finding.origin == "application":
        own = "Make the prompt's ids with the tokenizer's apply_chat_template."
        return replace(words, advice=words.advice or own)
    return replace(words, advice=f"{_TEMPLATES[facts.place]} {'' if facts.right else words.advice}".strip())


@describe.register
def _stray(facts: StrayToken, finding: Finding) -> Words:
    if facts.row is None:
        return Words(
            _PATTERNS[IdsPattern.BOS_DOUBLED][0],
            (f"Both sides are fed {token(facts.label)} twice at the start.",),
            "Leave it out of the prompt or the template, or encode without special tokens.",
        )
    return Words(
        "a batch's padding is fed as tokens",
        (f"Row {facts.row} of the batch holds {token(facts.label)} at one end, and no mask hides it.",),
        "Pass the tokenizer's attention_mask, which is 0 at the padding."
        if facts.is_own_mask
        else "Give generate the TokenizedInputs that the tokenizer returns, with their attention_mask.",
    )


@describe.register
def _truncated(facts: TruncatedPrompt, finding: Finding) -> Words:
    summary, advice = _PATTERNS[IdsPattern.TRUNCATED]
    evidence = f"The {facts.ids} ids fed to both sides cover {facts.fed} of the prompt's {facts.meant} characters."
    return Words(summary, (evidence,), advice)


@describe.register
def _other_text(facts: OtherText, finding: Finding) -> Words:
    return Words(
        "the same ids are decoded to other text",
        (
            f"The reference's {facts.tokens} tokens were given to both decoders.",
            f"Yours gives: {facts.ours!r}",
            f"The reference's gives: {facts.theirs!r}",
        ),
        "Convert the detokenizer again from the original model (`convert_tokenizer ORIGINAL --with-detokenizer`), "
        "with its skip_special_tokens and clean_up_tokenization_spaces.",
    )


@describe.register
def _too_new(facts: NewerTokenizer, finding: Finding) -> Words:
    made, release = facts.made, facts.release
    tried = f"It could not be converted again. {facts.error}"
    if finding.proof:
        tried = f"Converted again by {release}, it {'still crashes' if finding.proof.after else 'works'}."
    return Words(
        f"the tokenizer is too new for OpenVINO {release}",
        (f"openvino-tokenizers {made} made it. Under {release}, the process died of {facts.how} in it.", tried),
        f"Upgrade to {made}, or run `convert_tokenizer ORIGINAL --with-detokenizer -o FOLDER` under {release}.",
    )
