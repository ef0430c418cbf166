"""`ovdebug diagnose` and `ovdebug bisect`, which take the same subjects."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ovdebug.cli import options, pages
from ovdebug.files import read_text
from ovdebug.report.console import progress, say, show_json, show_text
from ovdebug.text import byte_size

_SUBJECTS = "A case of `capture`, an exported folder, an .xml, a .gguf or a Hugging Face id"

Prompt = Annotated[list[str] | None, typer.Option("--prompt", "-p", help="A prompt. Repeatable.")]
Prompts = Annotated[Path | None, typer.Option(metavar="FILE", help="A file with one prompt a line.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message before each prompt.")]
Messages = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A conversation in JSON: its messages, or `messages` and `tools`.")
]
Batch = Annotated[bool, typer.Option("--batch", help="Send the prompts in one call.")]
Call = Annotated[int | None, typer.Option(metavar="N", min=0, help="Of a case: only this call, from 0.")]
Moved = Annotated[
    Path | None, typer.Option("--model", metavar="DIR", help="Of a case, a bundle or a log: its model here.")
]
Steps = Annotated[
    int | None,
    typer.Option(
        "--max-new-tokens",
        "-n",
        min=1,
        help="Compare at most so many tokens. Default: all of a case's, else up to 256. Of an IR with state: "
        "so many inferences, by default 8.",
    ),
]
Device = Annotated[
    str | None,
    typer.Option("--device", "-d", metavar="DEVICE", help="CPU, GPU, NPU and so on. Default: the case's, or CPU."),
]
MaxKl = Annotated[
    float | None, typer.Option(metavar="KL", help="The mean KL that the weights' rounding may cost. Default: 0.3.")
]
Sweep = Annotated[str | None, typer.Option(metavar="LENGTHS", help="Stretch the prompt to these lengths: 64,256,1024.")]
Reproducer = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the faulty ops, their inputs, a script and a bug report.")
]
Private = Annotated[
    bool, typer.Option("--private", help="Keep prompts, values and weights out of a reproducer, a bundle or a page.")
]


def diagnose(
    model: Annotated[str, typer.Argument(metavar="SUBJECT", help=f"{_SUBJECTS}; a bundle; a server's log or JSON.")],
    prompt: Prompt = None,
    prompts: Prompts = None,
    system: System = None,
    messages: Messages = None,
    batch: Batch = False,
    reply: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Judge this reply, which was made elsewhere. One a prompt.")
    ] = None,
    reply_file: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="The same, from a file.")] = None,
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
        Path | None, typer.Option(metavar="DIR", help="Write a copy of the model with the tested edit or settings.")
    ] = None,
    portable: options.Portable = False,
    emulate: options.Emulate = None,
    partial: options.Partial = False,
    max_kl: MaxKl = None,
    release: options.Release = None,
    python: options.Python = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one ZIP file, to be diagnosed on another machine.")
    ] = None,
    private: Private = False,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Find why a script's or a model's output is wrong, and confirm it by experiment."""
    keywords = _keywords(**locals())
    keywords["reply"] = [*(reply or ()), *map(read_text, keywords.pop("reply_file") or ())]
    from ovdebug.diagnosis.diagnose import diagnose as run_diagnosis
    from ovdebug.report.diagnosis import diagnosis_text

    with progress() as doing:
        result = run_diagnosis(**keywords, progress=doing)
    show_json(result) if as_json else show_text(diagnosis_text(result))
    if bundle:
        say(f"wrote {bundle} ({byte_size(bundle.stat().st_size)}). It holds:\n  - " + "\n  - ".join(result.bundled))
    if html:
        pages.write_diagnosis(html, result, private)
    raise typer.Exit(0 if result.healthy or (partial and result.verdict == "incomplete") else 1)


def bisect(
    model: Annotated[str, typer.Argument(metavar="SUBJECT", help=f"{_SUBJECTS}.")],
    good: Annotated[str, typer.Option(metavar="VERSION", help="A release without the fault, earlier or later.")],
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
) -> None:
    """Find the two neighbouring releases between which a fault comes or goes, and diagnose the bad one."""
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
    **as_given: Any,
) -> dict[str, Any]:
    """Turn a command's arguments into those of its function."""
    # A page is written here. The function needs to know only of what it writes itself.
    as_given["private"] &= not html or bool(as_given.get("bundle") or as_given["reproducer"])
    return {
        "prompt": [*(prompt or []), *(options.read_prompts(prompts) if prompts else [])],
        "generation": options.parse_generation(generation, seed),
        "messages": options.read_messages(messages) if messages else None,
        "inputs": options.parse_pairs(inputs, "--input"),
        "sweep": options.parse_numbers(sweep, "--sweep") if sweep is not None else (),
        **as_given,
        **options.parse_properties(properties, backend),
    }
