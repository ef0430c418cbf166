"""Faults of what is read from files: adapters, GGUF, pictures and sound."""

from ovdebug.diagnosis.calls.media import OtherRate, SwappedColours
from ovdebug.diagnosis.code.adapters import Misapplied, OtherBase, OtherScale, UnusedTensors
from ovdebug.diagnosis.code.gguf import OtherWeights, Unread
from ovdebug.diagnosis.code.merged import OffTheMerged
from ovdebug.diagnosis.findings import Finding
from ovdebug.report.findings.words import REPORT_IT, Words, describe
from ovdebug.runners.media import SAMPLE_RATE
from ovdebug.text import counted, listing

_NOT_GGUF = f"Export the original model with optimum-cli, in the place of the GGUF file. {REPORT_IT}"


@describe.register
def _unused(facts: UnusedTensors, finding: Finding) -> Words:
    summary = f"the adapter {facts.file} fits no layer of the model"
    if facts.fitting:
        summary = f"only a part of the adapter {facts.file} fits the model"
    evidence = (
        f"{counted(facts.fitting, 'module')} of it can be used. These have no matrix of their name and shape, or are "
        f"no plain LoRA: {listing(facts.unused, 3) or 'it is empty'}.",
        f"The model's modules have names such as {facts.example}.",
    )
    return Words(summary, evidence, "Use an adapter that was trained on this model, or merge it and export the result.")


@describe.register
def _other_base(facts: OtherBase, finding: Finding) -> Words:
    evidence = [f"Its adapter_config.json names {facts.base}, and the model is {facts.model}."]
    evidence.append(
        f"With that as the reference, {facts.difference}." if facts.difference else "Only the names were compared."
    )
    return Words(f"the adapter {facts.file} was made for another model", tuple(evidence), f"Use it with {facts.base}.")


@describe.register
def _other_scale(facts: OtherScale, finding: Finding) -> Words:
    wanted = listing([f"{one:g}" for one in facts.wanted])
    whose = f"the reference {facts.merged} has it merged in at" if facts.merged else "PEFT's lora_alpha / r is"
    evidence = [f"GenAI adds {facts.file} with alpha={facts.given:g}, and {whose} {wanted}."]
    evidence.append(f"Against the adapter at that scale: {facts.gap}.")
    advice = "Its modules have different scales, and GenAI takes one. Merge the adapter, and export the result."
    if facts.fixed:
        evidence.append(f"With alpha={wanted}: {facts.fixed}.")
        advice = f"Pass AdapterConfig(adapter, {wanted})."
    summary = (
        "the adapter has another alpha than the reference" if facts.merged else "GenAI ignores the adapter's lora_alpha"
    )
    return Words(summary, tuple(evidence), advice)


@describe.register
def _off_the_merged(facts: OffTheMerged, finding: Finding) -> Words:
    evidence = f"{facts.name} has the adapter merged in. Against it, with the same tokens: {facts.gap}."
    advice = "Pass the adapter's base model as --reference, so that layers can be compared."
    return Words("the logits differ from the merged model's", (evidence,), advice)


@describe.register
def _misapplied(facts: Misapplied, finding: Finding) -> Words:
    evidence = f"In f32, against the same model with the adapter's products added by ovdebug: {facts.gap}."
    advice = f"Merge the adapter, and export the result. {REPORT_IT}"
    return Words("GenAI does not add the adapter as its file has it", (evidence,), advice)


@describe.register
def _wrong_weights(facts: OtherWeights, finding: Finding) -> Words:
    (name, detail), count = facts.wrong[0], len(facts.wrong)
    evidence = (f"{count} of {facts.compared} weights are not those of {facts.against}. In {name}, {detail}.",)
    if finding.origin == "genai":
        return Words(f"GenAI reads the weights of {name} wrongly from the GGUF file", evidence, _NOT_GGUF)
    return Words(f"the weights of {name} are not the reference's", evidence, "Export the model again.")


@describe.register
def _unread(facts: Unread, finding: Finding) -> Words:
    evidence = f"{facts.effect or 'The IR that GenAI makes of the file has no such weight'}."
    return Words(f"GenAI ignores {facts.name} of the GGUF file", (evidence,), _NOT_GGUF)


@describe.register
def _swapped(facts: SwappedColours, finding: Finding) -> Words:
    evidence = (
        f"The picture that the script gives is off from {facts.file} by {facts.before:.0f} levels of 255. "
        f"With red and blue swapped back, it is off by {facts.after:.1f}."
    )
    advice = "GenAI takes RGB, and OpenCV reads BGR. Pass pixels[..., ::-1].copy()."
    return Words("the picture is given as BGR, with red and blue swapped", (evidence,), advice)


@describe.register
def _other_rate(facts: OtherRate, finding: Finding) -> Words:
    evidence = (
        f"The samples follow the loudness of {facts.file}, and there are {facts.rate:,} for each of its seconds. "
        f"Whisper takes them for {SAMPLE_RATE:,} Hz, so it hears "
        f"the sound at {SAMPLE_RATE / facts.rate:.2g} times its speed."
    )
    advice = f"Give one channel at that sample rate, as from librosa.load(path, sr={SAMPLE_RATE})."
    return Words(f"the sound has {facts.rate:,} samples a second, not {SAMPLE_RATE:,}", (evidence,), advice)
