"""Do the same ids become the same text?"""

from collections.abc import Iterator

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import TextCheck
from ovdebug.diagnosis.proof import Proof
from ovdebug.text import first_difference


def ask(check: TextCheck) -> Iterator[Finding]:
    tokens, expected = check.example.tokens, check.example.text
    if expected is None:
        check.unchecked.append("The detokenizer was not checked: the reference has no text for its tokens.")
        return
    actual = check.baseline.tokenizer.decode(tokens)
    # Decoders differ in how many replacement characters they give for bytes that are not UTF-8.
    ours, theirs = (text.replace("\ufffd", "") if "\ufffd" in expected else text for text in (actual, expected))
    if (at := first_difference(ours, theirs)) is None:
        return
    # Without the detokenizer, the replies are their ids. Without the model, they are the reference's ids, decoded.
    signs = check.answer.text != expected, check.tokens != tokens, ours != theirs
    proof = Proof.of_signs("comparing ids instead of text", "decoding the reference's ids instead", *signs)
    around = slice(max(at - 15, 0), at + 25)
    yield Finding(
        "detokenizer",
        "the same ids are decoded to other text",
        (
            f"The reference's {len(tokens)} tokens were given to both decoders.",
            f"model: {ours[around]!r}",
            f"reference: {theirs[around]!r}",
        ),
        "Convert the detokenizer again from the source (`convert_tokenizer SOURCE --with-detokenizer`), "
        "with the source's skip_special_tokens and clean_up_tokenization_spaces.",
        proof=proof,
        origin="export",
        rank=Rank.DETOKENIZER,
    )
