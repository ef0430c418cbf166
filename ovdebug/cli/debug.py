"""`ovdebug debug`."""

from typing import Annotated

import typer

from ovdebug.cli import options
from ovdebug.report.console import progress


def debug(
    model: options.Model,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text to answer.")],
    reference: options.Reference = None,
    max_new_tokens: options.MaxNewTokens = 32,
    chat_template: options.ChatTemplate = True,
    device: options.Device = "CPU",
    weights: options.Weights = None,
    properties: options.Property = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    portable: options.Portable = False,
    emulate: options.Emulate = None,
) -> None:
    """Step through a generation at a prompt, or by commands from a pipe."""
    from ovdebug.debugger.commands import Commands
    from ovdebug.debugger.references import Reference
    from ovdebug.debugger.terminal import converse
    from ovdebug.debugger.timeline import Timeline
    from ovdebug.models.exports import find_export
    from ovdebug.runners.prompts import check_prompt

    check_prompt(prompt)
    settings = options.parse_properties(properties) | {"portable": portable, "emulate": emulate}
    with progress() as doing:
        export = find_export(model, weights, doing)
        against = Reference(reference or export.hub_id or export, rtol, atol)
        doing(f"Compiling for {device}")
        timeline = Timeline(export, device, settings, prompt, chat_template)
    converse(Commands(timeline, against, max_new_tokens))
