"""The findings on another machine's run."""

from ovdebug.diagnosis.bundles.mirroring import (
    NotFiniteThere,
    OffEverywhere,
    OtherWeightType,
    UnexplainedThere,
    WrongThere,
)
from ovdebug.diagnosis.bundles.receiving import FoundThere, OtherIdsThere
from ovdebug.diagnosis.findings import Finding
from ovdebug.report.findings.words import Words, amend, describe

# By whether that machine has the same files.
_ADVICE = {
    True: "The files are the same, so look at that machine's device, driver and release. Report it to OpenVINO.",
    False: "Its files differ from these, which may be why. Put the same on both machines, and see if the fault stays.",
    None: "Compare the model's files on both machines. If they are the same, report it to OpenVINO.",
}


@describe.register
def _not_finite(facts: NotFiniteThere, finding: Finding) -> Words:
    evidence = (f"{facts.name} is its first value with NaN or Inf. From the same inputs, it is finite here.",)
    return Words(f"{finding.layer} gave NaN or Inf on that machine", evidence, _ADVICE[facts.same])


@describe.register
def _everywhere(facts: OffEverywhere, finding: Finding) -> Words:
    advice = _ADVICE[True] if facts.same else "It may be another checkpoint or export. Give its copy with --model."
    evidence = (f"{facts.off} of {facts.weighted} modules with weights are off.",)
    return Words("nearly every layer differs on that machine", evidence, advice)


@describe.register
def _other_type(facts: OtherWeightType, finding: Finding) -> Words:
    evidence = (f"Its weights are {facts.weights}, and their values are not known here.",)
    return Words(
        "that model is compressed otherwise than the one here", evidence, "Give a copy of that export with --model."
    )


@describe.register
def _wrong(facts: WrongThere, finding: Finding) -> Words:
    evidence = (
        f"From the same inputs, {facts.name} is {facts.error:.2g} (relative L2) off what it is here.",
        *([f"Its output there is the one here times {facts.factor:.4g}."] if facts.factor else []),
        f"That machine's run against a healthy one here: {facts.gap}.",
        f"With its error in this module added here: {facts.after}. With those of all healthy layers instead: "
        f"{facts.control}.",
    )
    return Words(f"{facts.place} computed wrong values on that machine", evidence, _ADVICE[facts.same])


@describe.register
def _unexplained(facts: UnexplainedThere, finding: Finding) -> Words:
    if facts.tail:
        where = f"From its values at every layer of the trace: {facts.tail}. So look after the last of them."
    else:
        where = "No single layer stands out." if facts.has_layers else "The trace has no layers."
    evidence = f"Against a healthy run here: {facts.gap}.", where
    return Words("that machine's outputs differ, and no experiment says why", evidence, _ADVICE[facts.same])


@describe.register
def _other_ids(facts: OtherIdsThere, finding: Finding) -> Words:
    evidence = (f"From position {facts.position} it was fed {facts.theirs}, and the reference {facts.ours}.",)
    advice = "Compare the tokenizer's files and the chat template on both machines."
    return Words("that machine made other ids of the prompt", evidence, advice)


@amend.register
def _found_there(facts: FoundThere, words: Words, finding: Finding) -> Words:
    return words.adding("That machine found this itself.")
