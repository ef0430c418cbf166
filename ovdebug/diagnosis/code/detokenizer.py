"""Do the same ids become the same text?"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import ne

from ovdebug.checks.coverage import Coverage, NoOracle
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import test
from ovdebug.text import first_difference


@dataclass(frozen=True)
class OtherText:
    """Both texts of so many `tokens`, around their first difference."""

    tokens: int
    ours: str
    theirs: str


def ask(check: TextCheck) -> Iterator[Finding]:
    example = check.example.forced or check.example
    tokens, expected = example.tokens, example.text
    if "detokenizer" in check.unused:
        return
    if expected is None:
        check.coverage.append(Coverage.of("detokenizer", NoOracle.NO_TEXT))
        return
    actual = check.baseline.tokenizer.decode(tokens)
    # Decoders differ in how many replacement characters they give for bytes that are not UTF-8.
    ours, theirs = (text.replace("\ufffd", "") if "\ufffd" in expected else text for text in (actual, expected))
    if (at := first_difference(ours, theirs)) is None:
        return
    # Without the detokenizer, the replies are their ids. Without the model, they are the reference's ids, decoded.
    ids, texts = ("comparing ids instead of text", (check.tokens, tokens)), (check.answer.text, expected)
    decoded = "decoding the reference's ids instead", (ours, theirs)
    proof = test(lambda pair: ne(*pair), texts, ids, decoded)
    around = slice(max(at - 15, 0), at + 25)
    facts = OtherText(len(tokens), ours[around], theirs[around])
    yield Finding("detokenizer", facts, proof=proof, origin="export", rank=Rank.DETOKENIZER)
