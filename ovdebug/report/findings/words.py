"""How a finding's facts become sentences. The files beside this one register a function for each class of facts."""

from dataclasses import dataclass, replace
from functools import singledispatch

from ovdebug.diagnosis.findings import Finding, Quoted

REPORT_IT = "Report it, with the output of `ovdebug env`."


@dataclass(frozen=True, slots=True)
class Words:
    """`summary` is a clause that starts in lower case. The others are sentences."""

    summary: str
    evidence: tuple[str, ...]
    advice: str

    def adding(self, *evidence: str) -> "Words":
        return replace(self, evidence=(*self.evidence, *evidence))


def token(label: str | None) -> str:
    """Word a token's `id[text]` for a sentence."""
    if label is None:
        return "not known"
    number, _, text = label.partition("[")
    return f"'{text[:-1]}' (id {number})"


@singledispatch
def describe(facts: object, finding: Finding) -> Words:
    """Word a finding's `facts`."""
    raise NotImplementedError(f"{type(facts).__name__} has no words")


@singledispatch
def amend(facts: object, words: Words, finding: Finding) -> Words:
    """Work one item of a finding's `also` into its words."""
    raise NotImplementedError(f"{type(facts).__name__} has no words")


@describe.register
def _quoted(facts: Quoted, finding: Finding) -> Words:
    return Words(facts.summary, facts.evidence, facts.advice)


def words_for(finding: Finding) -> Words:
    words = describe(finding.facts, finding)
    for facts in finding.also:
        words = amend(facts, words, finding)
    return words
