"""`ovdebug debug`."""

from ovdebug.cli import options
from ovdebug.cli.help import HelpAll
from ovdebug.errors import OvdebugError
from ovdebug.files import file_stem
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
    trust_remote_code: options.Trust = False,
    properties: options.Property = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    portable: options.Portable = False,
    emulate: options.Emulate = None,
    help_all: HelpAll = False,
) -> None:
    """Step through a generation interactively."""
    from ovdebug.debugger.commands import Commands
    from ovdebug.debugger.references import StepReference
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
    flags = {"--image": images, "--audio": audio, "--generation": generation}
    given = [flag for flag, value in flags.items() if value]
    if given and _is_hub_text_model(model):
        _refuse_media(model, given)
    with progress() as doing:
        export = find_export(model, weights, doing)
        if len(export.irs) == 1:
            _refuse_media(model, given)
        if len(export.irs) > 1:
            against = StepReference(reference or export, rtol, atol, opening)
        else:
            against = StepReference(reference or export.hub_id or export, rtol, atol)
        doing(f"Compiling for {device}")
        timeline = Timeline(export, device, settings, opening)
    converse(Commands(timeline, against, max_new_tokens))


def _is_hub_text_model(model: str) -> bool:
    """Whether a Hugging Face id is known to read text alone, without the minutes that its export takes."""
    from ovdebug.models import hub
    from ovdebug.models.exports import model_irs, read_json

    if not hub.is_hub_id(model):
        return False
    if exported := next(hub.cache_folder().glob(f"{file_stem(model)}-*"), None):
        return len(model_irs(exported)) == 1
    path = hub.original_file(model, "config.json")
    config = read_json(path) if path else {}
    # Some vision-language models call themselves causal, and tell their other half by a key.
    has_other_half = any(word in key for key in config for word in ("vision", "visual", "img", "audio"))
    classes = config.get("architectures") or ()
    return not has_other_half and any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in classes)


def _refuse_media(model: str, flags: list[str]) -> None:
    if "--generation" in flags:
        raise OvdebugError(
            f"{model} is a model for text alone, which the debugger runs greedily. Leave --generation out, or use "
            "`ovdebug diagnose` to try those settings."
        )
    if flags:
        raise OvdebugError(f"{model} is a model for text alone. Leave {flags[0]} out, and give a prompt with -p.")
