"""`ovdebug diagnose` and `ovdebug bisect`, which take the same subjects."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ovdebug.cli import options, pages
from ovdebug.cli.help import HelpAll
from ovdebug.errors import Interrupted
from ovdebug.files import read_text
from ovdebug.report.console import progress, say, show_json, show_text
from ovdebug.text import byte_size

_SUBJECTS = "A case, an exported folder, an .xml, a .gguf, a Hugging Face id"

Prompt = Annotated[list[str] | None, typer.Option("--prompt", "-p", metavar="TEXT", help="A prompt. Repeatable.")]
Prompts = Annotated[Path | None, typer.Option(metavar="FILE", help="A file with one prompt on each line.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message before each prompt.")]
Messages = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A conversation in JSON: its messages, or `messages` and `tools`.")
]
Batch = Annotated[bool, typer.Option("--batch", help="Send the prompts in one call.")]
Call = Annotated[int | None, typer.Option(metavar="N", min=0, help="Check only this call of a case, counted from 0.")]
Moved = Annotated[
    Path | None, typer.Option("--model", metavar="DIR", help="Where the model of a case, bundle or log is.")
]
Steps = Annotated[
    int | None,
    typer.Option(
        "--max-new-tokens",
        "-n",
        min=1,
        metavar="N",
        help="Compare at most N tokens, or inferences of an IR. Default: all of a case, else 256.",
    ),
]
Device = Annotated[
    str | None,
    typer.Option("--device", "-d", metavar="DEVICE", help="CPU, GPU or NPU. Default: a case's, or CPU."),
]
MaxKl = Annotated[
    float | None, typer.Option(metavar="KL", help="The mean KL that the weights' rounding may cost. Default: 0.3.")
]
Sweep = Annotated[str | None, typer.Option(metavar="LENGTHS", help="Stretch the prompt to these lengths: 64,256,1024.")]
Reproducer = Annotated[Path | None, typer.Option(metavar="DIR", help="Write a bug report with the faulty ops.")]
Private = Annotated[bool, typer.Option("--private", help="Keep prompts, values and weights out of what is written.")]


def diagnose(
    model: Annotated[str, typer.Argument(metavar="SUBJECT", help=f"{_SUBJECTS}, a bundle, or a server's log or JSON.")],
    prompt: Prompt = None,
    prompts: Prompts = None,
    system: System = None,
    messages: Messages = None,
    batch: Batch = False,
    reply: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Check this reply, which was made elsewhere.")
    ] = None,
    reply_file: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Read --reply from a file.")] = None,
    images: options.Images = None,
    audio: options.Audio = None,
    documents: options.Documents = None,
    inputs: options.Inputs = None,
    call: Call = None,
    moved_model: Moved = None,
    reference: options.Reference = None,
    max_new_tokens: Steps = None,
    chat_template: options.ChatTemplate = True,
    device: Device = None,
    weights: options.Weights = None,
    trust_remote_code: options.Trust = False,
    properties: options.Property = None,
    backend: options.Backend = None,
    generation: options.Generation = None,
    seed: options.Seed = None,
    sweep: Sweep = None,
    reproducer: Reproducer = None,
    fix: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a copy of the model without the fault."),
    ] = None,
    portable: options.Portable = False,
    emulate: options.Emulate = None,
    partial: options.Partial = False,
    max_kl: MaxKl = None,
    thorough: Annotated[bool, typer.Option("--thorough", help="Always run the model and measure its layers.")] = False,
    release: options.Release = None,
    python: options.Python = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a ZIP file to diagnose on another machine.")
    ] = None,
    private: Private = False,
    html: options.Html = None,
    as_json: options.Json = False,
    help_all: HelpAll = False,
) -> None:
    """Find why the output is wrong, and test the cause."""
    keywords = _keywords(**locals())
    keywords["thorough"] |= html is not None  # A page has the map of the layers.
    keywords["reply"] = [*(reply or ()), *map(read_text, keywords.pop("reply_file") or ())]
    from ovdebug.diagnosis.diagnose import diagnose as run_diagnosis
    from ovdebug.report.diagnosis import diagnosis_text

    try:
        with progress() as doing:
            result = run_diagnosis(**keywords, progress=doing)
    except Interrupted as interruption:
        show_json(interruption.result) if as_json else show_text(diagnosis_text(interruption.result))
        raise
    show_json(result) if as_json else show_text(diagnosis_text(result))
    if bundle:
        say(f"wrote {bundle} ({byte_size(bundle.stat().st_size)}). It holds:\n  - " + "\n  - ".join(result.bundled))
    if html:
        pages.write_diagnosis(html, result, private)
    raise typer.Exit(0 if result.healthy or (partial and result.verdict == "incomplete") else 1)


def bisect(
    model: Annotated[str, typer.Argument(metavar="SUBJECT", help=f"{_SUBJECTS}.")],
    good: Annotated[str, typer.Option(metavar="VERSION", help="A release without the fault.")],
    bad: Annotated[str, typer.Option(metavar="VERSION", help="A release with the fault.")],
    prompt: Prompt = None,
    prompts: Prompts = None,
    system: System = None,
    messages: Messages = None,
    batch: Batch = False,
    images: options.Images = None,
    audio: options.Audio = None,
    documents: options.Documents = None,
    inputs: options.Inputs = None,
    call: Call = None,
    moved_model: Moved = None,
    reference: options.Reference = None,
    max_new_tokens: Steps = None,
    chat_template: options.ChatTemplate = True,
    device: Device = None,
    weights: options.Weights = None,
    trust_remote_code: options.Trust = False,
    properties: options.Property = None,
    backend: options.Backend = None,
    generation: options.Generation = None,
    seed: options.Seed = None,
    sweep: Sweep = None,
    reproducer: Reproducer = None,
    private: Private = False,
    portable: options.Portable = False,
    partial: options.Partial = False,
    max_kl: MaxKl = None,
    html: options.Html = None,
    as_json: options.Json = False,
    help_all: HelpAll = False,
) -> None:
    """Find the release in which a fault comes or goes."""
    keywords = _keywords(**locals())
    from ovdebug.diagnosis.bisection import bisect as run_bisection
    from ovdebug.report.diagnosis import bisection_text

    with progress() as doing:
        result = run_bisection(**keywords, progress=doing)
    show_json(result) if as_json else show_text(bisection_text(result))
    if html:
        pages.write_diagnosis(html, result.diagnosis, private)
    raise typer.Exit(1)


def _keywords(
    prompt: list[str] | None,
    prompts: Path | None,
    messages: Path | None,
    inputs: list[str] | None,
    generation: list[str] | None,
    seed: int | None,
    sweep: str | None,
    properties: list[str] | None,
    backend: str | None,
    html: Path | None,
    as_json: bool,
    help_all: bool,
    **as_given: Any,
) -> dict[str, Any]:
    """Turn a command's arguments into those of its function."""
    # A page is written here. The function needs to know only of what it writes itself.
    as_given["private"] &= not html or bool(as_given.get("bundle") or as_given["reproducer"])
    return {
        "prompt": [*(prompt or []), *(options.read_prompts(prompts) if prompts else [])],
        "generation": options.parse_generation(generation, seed),
        "messages": options.read_messages(messages) if messages else None,
        "inputs": options.parse_inputs(inputs),
        "sweep": options.parse_numbers(sweep, "--sweep") if sweep is not None else (),
        **as_given,
        **options.parse_properties(properties, backend),
    }
