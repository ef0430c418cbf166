"""Writing a bundle on the machine where the fault shows."""

import math
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.cases import folder as cases
from ovdebug.diagnosis.bundles.archive import CASE, TRACE, TRACE_BYTES, Bundle, hashes, write_bundle
from ovdebug.diagnosis.findings import Diagnosis, Finding, Reply
from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, STEPPER, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.layers import find_layers
from ovdebug.kinds.text.requests import Request
from ovdebug.models.gguf import is_gguf
from ovdebug.runners.devices import PIPELINE_PROPERTIES, unquantised
from ovdebug.runners.environment import describe_environment
from ovdebug.runners.sizes import estimate_trace
from ovdebug.text import byte_size, counted
from ovdebug.tokens.chat import Chat, prompt_text
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

_RECORDING = "Recording the trace for the bundle"
# The prompt's pass, and one that reads the cache.
_LEAST_STEPS = 2


@dataclass(frozen=True)
class Sent:
    """What a diagnosis shows. `setup` is the user's, and `model` the IR that it comes to."""

    setup: Setup
    model: str
    # The folder of a case, or else the calls that were made.
    calls: Path | Workload | None = None
    # One of the requests, and what the model answered.
    request: Request | None = None
    reply: Reply | None = None
    inputs: dict[str, np.ndarray] | None = None


def send(lab: Lab, sent: Sent, result: Diagnosis, path: Path, private: bool) -> tuple[str, ...]:
    """Write a bundle, and return a line for each thing in it."""
    model = Path(sent.setup.model if is_gguf(Path(sent.setup.model)) else sent.model)
    folders, unchecked = dict[str, Path](), list(result.unchecked)
    lab.progress("Hashing the model's files")
    files = hashes(model)
    environment = lab.compute("Describing the machine", environment_of, Setup(IR, "", release=sent.setup.release))
    graph = [name for name in (model.name, model.with_suffix(".bin").name) if name in files]
    bundle = Bundle(str(model), result.device, graph, files, environment, result.versions, result.findings)
    contents = [
        f"the machine: system, versions, and the names and drivers of {', '.join(environment['devices'])}",
        f"the names and SHA-256 of {counted(len(files), 'file')} of the model, and none of its weights",
    ]
    if private:
        findings = tuple(map(_without_words, result.findings))
        write_bundle(path, replace(bundle, model=model.name, findings=findings, private=True), {})
        return (*contents, f"{counted(len(findings), 'finding')}, without evidence; no prompt, reply, value or path")
    contents.append(f"the diagnosis, which may quote prompts and replies: {counted(len(result.findings), 'finding')}")
    if sent.calls is not None:
        folders[CASE] = _write_case(lab.scratch / "sent-case", sent, environment)
        contents.append("the case: paths, settings, and every call with its prompts")
    try:
        trace, extent = _record(lab, sent)
    except OvdebugError as error:
        unchecked.append(f"The bundle has no trace. {error}")
        contents.append(f"no trace. {error}")
    else:
        folders[TRACE] = trace.folder
        if sent.request and len(result.trials) > 1:
            unchecked.append(
                f"The trace is of one of {len(result.trials)} prompts, {prompt_text(sent.request.prompt)[-40:]!r}. "
                "The others were judged only there. To judge them here, unzip the bundle and diagnose its case."
            )
        contents.append(f"a trace with the inputs and the values of {extent} ({byte_size(_size(trace))})")
    if (request := sent.request) and sent.reply and _any_tokenizer_takes(request):
        bundle = replace(bundle, prompt=request.prompt, templated=request.settings["apply_chat_template"])  # type: ignore[arg-type]
        bundle = replace(bundle, prompt_ids=list(sent.reply.prompt_ids))
    write_bundle(path, replace(bundle, unchecked=tuple(unchecked)), folders)
    return tuple(contents)


def environment_of(bench: Bench, setup: Setup) -> dict[str, Any]:
    return asdict(describe_environment())


def _any_tokenizer_takes(request: Request) -> bool:
    prompt = request.prompt
    if isinstance(prompt, Chat):
        return prompt == Chat(prompt.messages) and all({*one} == {"role", "content"} for one in prompt.messages)
    return isinstance(prompt, str) and bool(prompt.strip())


def _without_words(finding: Finding) -> Finding:
    """Any sentence of a finding may quote a token or a path."""
    summary = finding.layer or finding.setting or "its details were left out"
    proof = finding.proof and replace(finding.proof, undoing="undoing it", control="the like for something innocent")
    return replace(finding, summary=summary, evidence=(), advice="Ask for a full bundle.", proof=proof, fix=None)


def _write_case(folder: Path, sent: Sent, environment: dict[str, Any]) -> Path:
    if isinstance(sent.calls, Path):
        shutil.copytree(sent.calls / "entries", folder / "entries")
        shutil.copyfile(sent.calls / cases.MANIFEST, folder / cases.MANIFEST)
    elif sent.calls is not None:
        writer, setup = cases.CaseWriter(folder), sent.setup
        built = {"kind": setup.kind, "model": setup.model, "device": setup.device, "properties": setup.properties}
        for method, arguments in [(cases.BUILD, built), *((one.method, one.arguments) for one in sent.calls.calls)]:
            writer.write(cases.Entry(0, method, arguments, finished=True))
        writer.note(machine=environment, entries=writer.count)
    return folder


def _record(lab: Lab, sent: Sent) -> tuple[Trace, str]:
    """Record the layers as the probe sees them: on the user's device, with nothing quantised at run time."""
    user = sent.setup
    setup = replace(user, model=sent.model).changed(**dict.fromkeys((*PIPELINE_PROPERTIES, "CACHE_DIR")))
    setup = setup.changed(**unquantised(user.device, user.properties))
    if sent.inputs is not None:
        return _record_inputs(lab, replace(setup, kind=IR), sent.inputs)
    if sent.reply is None or not sent.reply.tokens:
        raise OvdebugError("There was no reply to follow.")
    graph, ids, tokens = Graph.read(Path(sent.model)), list(sent.reply.prompt_ids), list(sent.reply.tokens)
    taps, length, steps = fit_trace(graph, len(ids), len(tokens), TRACE_BYTES)
    # The start of a prompt is a prompt too, whose next tokens are the rest.
    workload, follow = Workload.of("generate", inputs=ids[:length]), [*ids[length:], *tokens][:steps]
    trace = lab.run(_RECORDING, replace(setup, kind=STEPPER), workload, taps=taps, follow=follow)
    where = "every layer" if taps == list(EVERY_LAYER) else "each block"
    return trace, f"{where}, for {length} of the prompt's {counted(len(ids), 'token')} and {counted(steps, 'step')}"


def fit_trace(graph: Graph, length: int, steps: int, limit: float) -> tuple[list[str], int, int]:
    """Return the taps, prompt tokens and steps that fit. Later steps go first, then blocks' parts, then tokens."""
    layers = [layer.name for layer in find_layers(graph) if layer.kind == "layer" and not layer.shared]
    least = min(steps, _LEAST_STEPS)
    for taps in (list(EVERY_LAYER), [name for name in layers if block(name) in ("", name)]):
        first = estimate_trace(graph, taps, length, least).most
        step = estimate_trace(graph, taps, length, least + 1).most - first
        if first <= limit:
            return taps, length, min(steps, least + int((limit - first) // step))
    token = estimate_trace(graph, taps, length + 1, least).most - first
    if (kept := length - math.ceil((first - limit) / token)) < 1:
        raise OvdebugError(f"One token would take more than {byte_size(limit)}.")
    return taps, kept, least


def _record_inputs(lab: Lab, setup: Setup, inputs: dict[str, np.ndarray]) -> tuple[Trace, str]:
    """Sizes may depend on the values, so the layers are thinned out until what was recorded fits."""
    workload = Workload.of("infer", inputs=inputs)
    trace = lab.run(_RECORDING, setup, workload, taps=EVERY_LAYER)
    kept = every = [name for name, entry in trace.entries(0).items() if entry.kind == "layer"]
    while (size := _size(trace)) > TRACE_BYTES:
        lab.forget(trace)
        if not kept:
            raise OvdebugError(f"The inputs and outputs alone take more than {byte_size(TRACE_BYTES)}.")
        stride = math.ceil(size / TRACE_BYTES)
        kept = kept[stride - 1 :: stride]
        trace = lab.run(_RECORDING, setup, workload, taps=kept)
    return trace, f"{len(kept)} of {counted(len(every), 'layer')}"


def _size(trace: Trace) -> int:
    return sum(path.stat().st_size for path in trace.folder.iterdir())
