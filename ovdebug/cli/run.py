"""`ovdebug run`."""

import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ovdebug.cli import options
from ovdebug.cli.elsewhere import rerun
from ovdebug.cli.help import HelpAll
from ovdebug.errors import OvdebugError
from ovdebug.releases.processes import ending
from ovdebug.report.console import progress, say, show_json, show_text

if TYPE_CHECKING:
    import numpy as np

    from ovdebug.models.exports import Export
    from ovdebug.traces.event import Hook
    from ovdebug.traces.trace import Trace

_INTERRUPTED = (128 + signal.SIGINT, -signal.SIGINT, -signal.SIGTERM)


def run(
    model: options.Model,
    prompt: options.Prompt = None,
    images: options.Images = None,
    audio: options.Audio = None,
    documents: options.Documents = None,
    generation: options.Generation = None,
    seed: options.Seed = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option("--max-new-tokens", "-n", min=1, metavar="N", help="At most N tokens. Default: 32."),
    ] = None,
    chat_template: options.ChatTemplate = True,
    device: options.Device = "CPU",
    weights: options.Weights = None,
    trust_remote_code: options.Trust = False,
    properties: options.Property = None,
    pipeline: Annotated[bool, typer.Option("--pipeline", help="Run GenAI's LLMPipeline, not the stepper.")] = False,
    backend: options.Backend = None,
    prefix_caching: Annotated[
        bool, typer.Option("--prefix-caching", help="Keep the pipeline's prefix cache on.")
    ] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Also run the pipeline without taps, and compare.")] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Run the original model in f32, as a reference.")
    ] = False,
    inputs: options.Inputs = None,
    fit: Annotated[
        str | None, typer.Option(metavar="left|right", help="Pad on this side, or truncate, each --input.")
    ] = None,
    pad: Annotated[int, typer.Option(metavar="ID", help="The value that --fit pads with.")] = 0,
    tap: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Layers to show. Repeatable.")] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Print values of inputs, layers and logits.")] = False,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many of the likeliest tokens to show.")] = 3,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Save each tensor as DIR/step0000/NAME.npy.")] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Record a trace of every layer, or of --tap.")
    ] = None,
    steps: Annotated[str | None, typer.Option(metavar="RANGE", help="Record only these steps: 3, 2-5, 2-.")] = None,
    statistics_only: Annotated[bool, typer.Option("--statistics-only", help="Record no values.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what --save or --record wrote before.")
    ] = False,
    check: Annotated[
        str | None, typer.Option(metavar="REF", help="Compare with a trace, files or another model.")
    ] = None,
    assign: Annotated[
        bool, typer.Option("--assign", help="Replace the --tap layers, or else the outputs, with --check's values.")
    ] = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    name_map: options.NameMap = None,
    partial: options.Partial = False,
    stop_on_nan: Annotated[bool, typer.Option("--stop-on-nan", help="Stop at the first NaN or Inf.")] = False,
    portable: options.Portable = False,
    emulate: options.Emulate = None,
    release: options.Release = None,
    python: options.Python = None,
    as_json: options.Json = False,
    help_all: HelpAll = False,
) -> None:
    """Run a model, and show, record or check its layers."""
    if release is not None or python is not None:
        _run_elsewhere(model, weights, release, python, not inputs, transformers)
    from ovdebug.cli import staged
    from ovdebug.graph.held import HeldEvents, HeldLayers
    from ovdebug.graph.ir import Graph, read_graphs
    from ovdebug.kinds.kind import FlagInputs
    from ovdebug.report.printers import MismatchPrinter, SetupPrinter, StepPrinter
    from ovdebug.runners.generation import Generation, generate
    from ovdebug.runners.inputs import read_inputs
    from ovdebug.runners.prompts import STEPS, check_prompt, encode_prompt
    from ovdebug.runners.sizes import estimate_trace
    from ovdebug.traces import hooks as stock
    from ovdebug.traces.checking import CheckHook
    from ovdebug.traces.coverage import PARTIAL
    from ovdebug.traces.patterns import EVERY_LAYER
    from ovdebug.traces.recorder import record as recording

    pipeline = pipeline or bool(backend) or prefix_caching or verify
    arguments, limit = options.parse_generation(generation, seed), max_new_tokens or STEPS
    prompts = [] if prompt is None else [prompt]
    given = FlagInputs(prompts, images or (), audio, documents or (), arguments, max_new_tokens, chat_template)
    has_more = bool(images or audio or documents or arguments)
    for wrong, message in (
        (
            bool(prompts or has_more) == bool(inputs),
            "Give either a prompt with -p, or inputs with --input NAME=FILE. Whisper takes --audio.",
        ),
        (transformers and has_more, "--transformers runs a text model. `diagnose` runs the original of any other."),
        (
            {"adapters", "draft_model"} & {*options.parse_pairs(properties, "--property")},
            "`run` takes no adapters and no draft model. Use `diagnose`, or `capture` with --tap.",
        ),
        ((assign or partial) and not check, "--assign and --partial need a reference. Add --check REF."),
        ((steps or statistics_only) and not record, "--steps and --statistics-only apply to --record DIR. Add it."),
        (fit not in (None, "left", "right") or (fit and not inputs), "--fit takes left or right, with --input."),
        (inputs and (pipeline or transformers), "--input runs an IR alone, without a pipeline or transformers."),
        (
            transformers and (pipeline or weights or properties or emulate or portable or device != "CPU"),
            "--transformers runs the original model on the CPU in f32, and takes none of OpenVINO's options.",
        ),
    ):
        if wrong:
            raise OvdebugError(message)
    if prompt is not None:
        check_prompt(prompt)
    settings = options.parse_properties(properties, backend) | {"portable": portable, "emulate": emulate}
    if pipeline:
        settings |= {"prefix_caching": prefix_caching, "verify": verify}
    taps = tap or (list(EVERY_LAYER) if record or stop_on_nan else [])
    document: dict[str, Any] = {}
    hooks: list[Hook] = []
    checker = only_held = None
    with ExitStack() as stack:
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))
        if preview or (tap and not (record or check or save)):
            hooks.append(stock.PrintHook(None if preview else tap, values=preview))
        subject = model if transformers else _export(model, weights)
        call = None if isinstance(subject, str) or inputs else staged.call_of(subject, given, has_more, settings)
        graph = Graph.read(subject.xml) if not (isinstance(subject, str) or call) and (inputs or record) else None
        feed = read_inputs(graph, options.parse_pairs(inputs, "--input"), fit, pad) if graph and inputs else {}  # type: ignore[arg-type]
        if check:
            if call:
                reference, taps = call.reference(stack, check, taps, settings)
            elif graph and inputs:
                reference = _reference(stack, check, taps, "infer", inputs=feed, outputs=list(graph.outputs))
            else:
                asked = {"inputs": prompt, "max_new_tokens": limit, "apply_chat_template": chat_template}
                reference = _reference(stack, check, taps or EVERY_LAYER, "generate", **asked)
            assigned = assign and (tap or (True if inputs else call.outputs if call else "logits"))
            names, report = options.parse_name_map(name_map), MismatchPrinter()
            checker = CheckHook(
                reference, assign=assigned, rtol=rtol, atol=atol, names=names, report=report, partial=partial
            )
            hooks += [SetupPrinter(reference), checker]
            if not tap:
                held, checker.taps_need_partners = HeldLayers(reference, names), False
                if isinstance(subject, str):
                    only_held = None if taps else held
                    taps = list(dict.fromkeys([*taps, *held.original_taps]))
                else:
                    taps = [*taps, *held.taps({None: graph} if graph else read_graphs(subject), beyond=taps)]
        if save:
            hooks.append(stock.SaveHook(save, overwrite=overwrite))
        if record:
            kept = options.parse_steps(steps)
            recorder = recording(record, steps=kept, statistics_only=statistics_only, overwrite=overwrite)
            hooks.append(stack.enter_context(recorder))
        if stop_on_nan:
            hooks.append(stock.StopOnNan())
        hooks = [HeldEvents(only_held, hooks)] if only_held else hooks
        try:
            if call:
                fine = call.show(device, taps, hooks, settings, document, top, as_json)
            elif prompt is None:
                fine = _run_once(subject, feed, device, taps, hooks, settings, document)
            else:
                printer = StepPrinter(document, top, as_json)
                job = Generation(prompt, limit, chat_template, taps, hooks, printer, progress)
                if record and graph and not statistics_only and not isinstance(subject, str):
                    length = len(encode_prompt(subject.tokenizer, prompt, chat_template))
                    say(estimate_trace(graph, taps, length, limit, kept).checked(record))
                fine = printer.conclude(*generate(job, subject, device, settings, pipeline), limit)
        except stock.NonFiniteError as error:
            fine, document["stopped"] = False, str(error)
            show_text(f"!! {error}")
        if checker is not None:
            show_text(f"{checker.verdict}: {checker}" + f"\n  {PARTIAL}" * (checker.verdict == "INCOMPLETE"))
            document["check"] = checker
    for folder in filter(None, (save, record)):
        say(f"wrote {folder}")
    if as_json:
        show_json(document)
    raise typer.Exit(0 if fine and (checker is None or checker) else 1)


def _run_elsewhere(
    model: str, weights: str | None, release: str | None, python: Path | None, with_genai: bool, transformers: bool
) -> None:
    """Return only in the process that has that release."""
    from ovdebug.models.hub import is_hub_id

    if transformers:
        raise OvdebugError("--transformers runs no OpenVINO. Leave --release and --python out.")
    if is_hub_id(model):
        _export(model, weights)  # Every release gets the IR that the installed one exports.
    if (status := rerun(release, python, with_genai)) is None:
        return
    if status not in (0, 1, 2, *_INTERRUPTED):
        raise OvdebugError(f"The process died of {ending(status)}. `ovdebug diagnose` finds out more.")
    raise typer.Exit(128 - status if status < 0 else status)


def _export(model: str, weights: str | None) -> "Export":
    from ovdebug.models.exports import find_export

    with progress() as doing:
        return find_export(model, weights, doing)


def _reference(stack: ExitStack, name: str, taps: Sequence[str], method: str, **arguments: Any) -> "Trace":
    from ovdebug.experiments.data import Workload
    from ovdebug.experiments.lab import open_lab
    from ovdebug.references.opening import reference_of

    with progress() as doing:
        lab = stack.enter_context(open_lab(doing))
        trace = reference_of(name).record(lab, Workload.of(method, **arguments), taps)
    lab.stop()
    for note in dict.fromkeys(lab.warnings):
        say(f"note: of the reference: {note}")
    return trace


def _run_once(
    export: "Export | str",
    feed: "dict[str, np.ndarray]",
    device: str,
    taps: list[str],
    hooks: "list[Hook]",
    settings: dict[str, Any],
    document: dict[str, Any],
) -> bool:
    from ovdebug.runners.plain import infer
    from ovdebug.tensors.preview import text_preview

    outputs = infer(export, feed, device, taps=taps, hooks=hooks, **settings)
    document["outputs"] = shown = {name: text_preview(values, name) for name, values in outputs.items()}
    for one in shown.values():
        show_text(one)
    return not any(one.statistics and one.statistics.nan for one in shown.values())
