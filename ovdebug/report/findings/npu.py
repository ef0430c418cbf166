"""What only an NPU's findings say."""

from dataclasses import replace

from ovdebug.diagnosis.compiling import FirstOp, OpenShapes, QuotedOp
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.llm_mode import Blind, InTheRewriting, NoModule, RightWithoutCache
from ovdebug.diagnosis.search import OnTheCpu
from ovdebug.report.findings.words import REPORT_IT, Words, amend
from ovdebug.text import counted

_NO_MODULE = {
    Blind.NOT_ON_THE_CPU: "With NPUW_DEVICES=CPU in f32 it is right, and only the CPU can show this mode's layers.",
    Blind.OTHERWISE_ON_THE_CPU: "Only the CPU can show this mode's layers, and there it is wrong in another way.",
    Blind.NO_TAPS: "This mode's layers could not be read.",
    Blind.TAPS_CURE: "With debug outputs between the modules, this mode is right.",
    Blind.NONE_OFF: "No module's output is further off than rounding explains.",
}


@amend.register
def _on_the_cpu(facts: OnTheCpu, words: Words, finding: Finding) -> Words:
    return words.adding(f"On the CPU, the same calls {'go well' if facts.is_right else 'go wrong too'}.")


@amend.register
def _no_module(facts: NoModule, words: Words, finding: Finding) -> Words:
    return words.adding(f"No layer can be named. {_NO_MODULE[facts.why]} {facts.error}".strip())


@amend.register
def _in_the_rewriting(facts: InTheRewriting, words: Words, finding: Finding) -> Words:
    return words.adding("It shows with NPUW_DEVICES=CPU in f32, so it needs neither the NPU nor its compiler.")


@amend.register
def _right_without_cache(facts: RightWithoutCache, words: Words, finding: Finding) -> Words:
    return words.adding(f"On the same device, a copy with fixed shapes and no cache has {facts.gap}.")


@amend.register
def _open_shapes(facts: OpenShapes, words: Words, finding: Finding) -> Words:
    words = words.adding("With the shapes of your inputs as its fixed shapes, it compiles.")
    advice = f"Call model.reshape({facts.shapes!r}) before compile_model."
    return Words(f"{words.summary}, since its shapes are not fixed", words.evidence, advice)


@amend.register
def _quoted_op(facts: QuotedOp, words: Words, finding: Finding) -> Words:
    [op] = finding.op or ()
    return replace(words, summary=f"{words.summary}: OpenVINO's message names the {op.type} {op.name}")


@amend.register
def _first_op(facts: FirstOp, words: Words, finding: Finding) -> Words:
    [op] = finding.op or ()
    words = words.adding(
        f"With fixed shapes, the {counted(facts.before, 'op')} before {op.name} can be compiled.",
        f"With it, the compiler says: {facts.said}.",
    )
    advice = f"Compute {op.name} outside the model, or run the model on the CPU or the GPU. {REPORT_IT}"
    return replace(words, summary=f"{words.summary}: it fails at the {op.type} {op.name}", advice=advice)
