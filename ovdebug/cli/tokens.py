"""`ovdebug tokens`."""

from typing import Annotated

import typer

from ovdebug.cli import options
from ovdebug.errors import OvdebugError
from ovdebug.report.console import progress, show_json, show_text


def tokens(
    model: options.Model,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="The text to encode.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The same as TEXT.")] = None,
    ids: Annotated[str | None, typer.Option(help="Ids to decode: 504,6376,314.")] = None,
    chat_template: options.ChatTemplate = True,
    weights: options.Weights = None,
    trust_remote_code: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Turn text into the ids that GenAI feeds, or ids into text."""
    from ovdebug.models.exports import locate_export
    from ovdebug.runners.prompts import check_prompt, encode_prompt, render_prompt
    from ovdebug.text import counted
    from ovdebug.tokens.vocabulary import Vocabulary

    if sum(given is not None for given in (text, prompt, ids)) != 1:
        raise OvdebugError("Give either a text to encode or --ids to decode.")
    text = prompt if text is None else text
    if text is not None:
        check_prompt(text)
    with progress() as doing:
        tokenizer = locate_export(model, weights, doing).tokenizer
    vocabulary = Vocabulary.of(tokenizer)
    sequence = (
        options.parse_numbers(ids or "", "--ids") if text is None else encode_prompt(tokenizer, text, chat_template)
    )
    rendered = None if text is None else render_prompt(tokenizer, text, chat_template)
    decoded = tokenizer.decode([token for token in sequence if token in vocabulary])
    if as_json:
        pieces = [vocabulary.show(token) for token in sequence]
        show_json({"ids": sequence, "tokens": pieces, "templated": rendered, "text": decoded})
        return
    if rendered is not None:
        show_text(f"with the chat template:\n{rendered}")
    elif text is not None and chat_template:
        show_text("This model has no chat template.")
    show_text(f"{counted(len(sequence), 'token')}: {','.join(map(vocabulary.label, sequence))}")
    if text is None:
        show_text(f"text: {decoded}")
