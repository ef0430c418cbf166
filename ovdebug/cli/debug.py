"""`ovdebug debug`."""

from ovdebug.cli import options
from ovdebug.errors import OvdebugError
from ovdebug.report.console import progress


def debug(
    model: options.Model,
    prompt: options.Prompt = None,
    images: options.Images = None,
    audio: options.Audio = None,
    generation: options.Generation = None,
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

    if prompt is None and audio is None:
        raise OvdebugError("Give a prompt with -p, or a sound with --audio.")
    if prompt is not None:
        check_prompt(prompt)
    media = {"images": images, "audio": audio, "generation": options.parse_generation(generation, None)}
    opening = {"prompt": prompt, "chat_template": chat_template, **media}
    settings = options.parse_properties(properties) | {"portable": portable, "emulate": emulate}
    with progress() as doing:
        export = find_export(model, weights, doing)
        if len(export.irs) > 1:
            against = Reference(reference or export, rtol, atol, opening)
        else:
            against = Reference(reference or export.hub_id or export, rtol, atol)
        doing(f"Compiling for {device}")
        timeline = Timeline(export, device, settings, opening)
    converse(Commands(timeline, against, max_new_tokens))
