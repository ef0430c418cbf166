"""`ovdebug diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from ovdebug.cli import options, pages
from ovdebug.report.console import progress, show_json, show_text


def diagnose(
    model: Annotated[
        str,
        typer.Argument(
            metavar="SUBJECT", help="A case of `capture`, an exported folder, an .xml, a .gguf or a Hugging Face id."
        ),
    ],
    prompt: Annotated[list[str] | None, typer.Option("--prompt", "-p", help="A prompt. Repeatable.")] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="A file with one prompt a line.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message before each prompt.")] = None,
    messages: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A conversation in JSON: its messages, or `messages` and `tools`."),
    ] = None,
    batch: Annotated[bool, typer.Option("--batch", help="Send the prompts in one call.")] = False,
    inputs: options.Inputs = None,
    call: Annotated[int | None, typer.Option(metavar="N", min=0, help="Of a case: only this call, from 0.")] = None,
    moved: Annotated[
        Path | None, typer.Option("--model", metavar="DIR", help="Of a case: where its model is now.")
    ] = None,
    reference: options.Reference = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-new-tokens", "-n", min=1, help="How many tokens to compare. Default: 32, or a shorter trace's."
        ),
    ] = None,
    chat_template: options.ChatTemplate = True,
    device: Annotated[
        str | None,
        typer.Option("--device", "-d", metavar="DEVICE", help="CPU, GPU, NPU and so on. Default: the case's, or CPU."),
    ] = None,
    weights: options.Weights = None,
    properties: options.Property = None,
    backend: options.Backend = None,
    generation: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument that you give to generate. Repeatable.")
    ] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="LENGTHS", help="Stretch the prompt to these lengths: 64,256,1024.")
    ] = None,
    reproducer: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a faulty layer, its inputs and a script for a bug report.")
    ] = None,
    portable: options.Portable = False,
    emulate: options.Emulate = None,
    partial: options.Partial = False,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Find why a script's or a model's output is wrong, and confirm it by experiment."""
    from ovdebug.diagnosis.diagnose import diagnose as run_diagnosis
    from ovdebug.report.diagnosis import diagnosis_text

    texts = [*(prompt or []), *(options.read_prompts(prompts) if prompts else [])]
    arguments = {
        key: options.parse_value(value) for key, value in options.parse_pairs(generation, "--generation").items()
    }
    with progress() as doing:
        result = run_diagnosis(
            model,
            texts,
            reference,
            device=device,
            max_new_tokens=max_new_tokens,
            chat_template=chat_template,
            generation=arguments,
            system=system,
            messages=options.read_messages(messages) if messages else None,
            batch=batch,
            inputs=options.parse_pairs(inputs, "--input"),
            call=call,
            moved_model=moved,
            sweep=options.parse_numbers(sweep, "--sweep") if sweep is not None else (),
            reproducer=reproducer,
            portable=portable,
            emulate=emulate,
            weights=weights,
            partial=partial,
            progress=doing,
            **options.parse_properties(properties, backend),
        )
    show_json(result) if as_json else show_text(diagnosis_text(result))
    if html:
        pages.write_diagnosis(html, result)
    raise typer.Exit(0 if result.healthy else 1)
