"""Writing a bundle on the machine where the fault shows.

The command lists this as it writes. A bundle never holds weights.

- System, versions, and the names and drivers of devices. By default: Yes. With `--private`: Yes.
- Names and SHA-256 of the model's files, and of no other file in its folder. By default: Yes. With `--private`: Yes.
- Findings. By default: Whole, so they may quote prompts and replies. With `--private`: Cause, layer, ops, kernel or
  setting, and the figures of the proof.
- The case: paths, settings, calls, prompts, pictures and sound. By default: Yes, except for a plain IR. With
  `--private`: No.
- A trace of the wrong call, or else of the longest. By default: Up to 100 MB. With `--private`: No.

The trace is of the stepper or the plain IR on that machine's device, with nothing quantised at run time. To fit, it
drops later steps first, then the parts of each block, then the end of the prompt. A plain IR keeps every n-th layer. Of
a pipeline of several models, the trace and the hashes are of one IR: the blamed one, or else the one that strays most.

With `--call N`, the case has only that call and its pipeline's settings. The earlier turns of its chat go too, and all
earlier calls of that pipeline if the fault needs one. For `add_request`, all calls of that pipeline go.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.cases import folder as cases
from ovdebug.diagnosis.bundles.archive import CASE, TRACE, TRACE_BYTES, Bundle, hashes, write_bundle
from ovdebug.diagnosis.diagnoser import Diagnoser
from ovdebug.diagnosis.findings import Rank
from ovdebug.diagnosis.outputs.bug_report import environment_of
from ovdebug.diagnosis.outputs.private import redacted
from ovdebug.diagnosis.result import Diagnosis, Reply
from ovdebug.diagnosis.search import Searched
from ovdebug.diagnosis.steps.steps import Sample
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import IR, STEPPER, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.layers import find_layers
from ovdebug.kinds.judge import EARLIER_CALL
from ovdebug.kinds.text.requests import Request
from ovdebug.models.exports import find_export
from ovdebug.models.gguf import is_gguf
from ovdebug.models.pipelines import STAGED
from ovdebug.runners.devices import PIPELINE_PROPERTIES, unquantised
from ovdebug.runners.sizes import estimate_trace
from ovdebug.subjects.subject import Subject
from ovdebug.text import byte_size, counted
from ovdebug.tokens.chat import Chat, prompt_text
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

_RECORDING = "Recording the trace for the bundle"
# The prompt's pass, and one that reads the cache.
_LEAST_STEPS = 2


def send(diagnoser: Diagnoser, result: Diagnosis, path: Path, private: bool) -> tuple[str, ...]:
    """Write a bundle, and return a line for each thing in it."""
    lab, (sample, reply) = diagnoser.lab, _shown(diagnoser, result)
    setup, request, folders = sample.subject.setup, sample.request, dict[str, Path]()
    model = Path(setup.model if is_gguf(Path(setup.model)) else sample.model)
    part = model.relative_to(setup.model).as_posix() if setup.kind in STAGED else None
    lab.progress("Hashing the model's files")
    files = hashes(model)
    environment = lab.compute("Describing the machine", environment_of, Setup(IR, "", release=setup.release))
    graph = [name for name in (model.name, model.with_suffix(".bin").name) if name in files]
    bundle = Bundle(
        setup.model if part else str(model), result.device, graph, files, environment, result.versions, part=part
    )
    contents = [
        f"the machine: system, versions, and the names and drivers of {', '.join(environment['devices'])}",
        f"the names and SHA-256 of {counted(len(files), 'file')} of the model, and none of its weights",
    ]
    if private:
        write_bundle(path, replace(bundle, model=model.name, findings=redacted(result).findings, private=True), {})
        return (
            *contents,
            f"{counted(len(result.findings), 'finding')}, without evidence; no prompt, reply, value or path",
        )
    contents.append(f"the diagnosis, which may quote prompts and replies: {counted(len(result.findings), 'finding')}")
    unchecked = [*result.unchecked]
    if setup.kind != IR:
        folders[CASE] = lab.scratch / "sent-case"
        contents.append(
            f"the case: paths, settings, and {_write_case(folders[CASE], sample.subject, result, environment)}"
        )
    try:
        trace, extent, is_whole = _record(lab, sample, reply)
    except OvdebugError as error:
        unchecked.append(f"The bundle has no trace. {error}")
        contents.append(f"no trace. {error}")
    else:
        folders[TRACE] = trace.folder
        if request and len(result.trials) > 1:
            prompt = prompt_text(request.prompt)[-40:]
            unchecked.append(f"The trace is of one of {len(result.trials)} prompts, {prompt!r}.")
        samples = sum(one.subject.setup.model == setup.model for _, one in diagnoser.samples)
        has_more = not is_whole or samples > 1 or bool(part) or _has_other_replies(diagnoser, reply)
        bundle = replace(bundle, has_more=has_more and result.self_reference)
        contents.append(f"a trace with the inputs and the values of {extent} ({byte_size(_size(trace))})")
    if request and reply and _any_tokenizer_takes(request):
        templated = request.settings["apply_chat_template"]
        bundle = replace(bundle, prompt=request.prompt, templated=templated, prompt_ids=list(reply.prompt_ids))
    write_bundle(path, replace(bundle, findings=result.findings, unchecked=tuple(unchecked), gaps=result.gaps), folders)
    return tuple(contents)


def _shown(diagnoser: Diagnoser, result: Diagnosis) -> tuple[Sample, Reply | None]:
    """Return what a result is of. Where no call is wrong, the longest prompt has most to show."""
    if not diagnoser.samples:
        subject = next((one for one in diagnoser.subjects if result.call in one.numbers), diagnoser.subjects[0])
        is_file = Path(subject.setup.model).is_file()
        return Sample(
            subject, subject.setup.model if is_file else str(find_export(Path(subject.setup.model)).irs[0])
        ), None
    same = [pair for pair in diagnoser.samples if (pair[0].call, pair[0].prompt) == (result.call, result.prompt)]
    is_wrong = any(one.rank < Rank.COMPRESSION for one in result.findings)
    own, sample = max(
        (is_wrong and same) or diagnoser.samples, key=lambda x: len(x[0].actual.prompt_ids) if x[0].actual else 0
    )
    return sample, own.actual


def _has_other_replies(diagnoser: Diagnoser, shown: Reply | None) -> bool:
    """Calls with one prompt are one sample, but may have got other or longer replies than the one that is shown."""
    answers = [one.answer for steps in diagnoser.opened for one in steps.calls.asked if isinstance(one, Request)]
    tokens = list(shown.tokens) if shown else []
    return any(one.tokens != tokens[: len(one.tokens)] for one in answers if one and one.tokens)


def _any_tokenizer_takes(request: Request) -> bool:
    prompt = request.prompt
    if isinstance(prompt, Chat):
        return prompt == Chat(prompt.messages) and all({*one} == {"role", "content"} for one in prompt.messages)
    return isinstance(prompt, str) and bool(prompt.strip())


def _write_case(folder: Path, subject: Subject, result: Diagnosis, environment: dict[str, Any]) -> str:
    """Write the calls that were asked about, and say which those are. The script's arguments stay out."""
    writer, said = cases.CaseWriter(folder), "every call with its prompts"
    if subject.observed is None or subject.observed.case is None:
        entries = cases.entries_of(subject.setup, subject.workload)
    elif subject.only is None:
        entries = (case := cases.read_case(subject.observed.case)).entries
        writer.note(**({"failure": case.failure} if case.failure else {}))
    else:
        entries = _for_one_call(cases.read_case(subject.observed.case).entries, subject.only, result)
        others = sum(one.method.startswith(cases.NUMBERED) for one in entries) - 1
        said = f"call {subject.only} with its prompts" + f", and {counted(others, 'other call')} that it needs" * bool(
            others
        )
    for entry in entries:
        writer.write(entry)
    writer.note(machine=environment, entries=writer.count)
    return said


def _for_one_call(entries: list[cases.Entry], call: int, result: Diagnosis) -> list[cases.Entry]:
    """Keep other calls only where they are part of its chat, run beside it, or were found to cause its fault."""
    place = [at for at, one in enumerate(entries) if one.method.startswith(cases.NUMBERED)][call]
    wanted = entries[place]
    if wanted.method == "add_request":
        return [one for one in entries if one.pipeline == wanted.pipeline]
    before = [one for one in entries[:place] if one.pipeline == wanted.pipeline]
    if any(isinstance(one.facts, Searched) and EARLIER_CALL in one.facts.needed for one in result.findings):
        return [*before, wanted]
    chats = [at for at, one in enumerate(before) if one.method in ("start_chat", "finish_chat")]
    start = chats[-1] if chats and before[chats[-1]].method == "start_chat" else len(before)
    settings = [one for one in before[:start] if one.method.startswith((cases.BUILD, "set_", "reshape", "compile"))]
    return [*settings, *before[start:], wanted]


def _record(lab: Lab, sample: Sample, reply: Reply | None) -> tuple[Trace, str, bool]:
    """Record the layers as the probe sees them: on the user's device, with nothing quantised at run time.

    Also say what the trace holds, and whether that is all of the sample.
    """
    user = sample.subject.setup
    own = [key for key in user.properties if key.islower() or key in (*PIPELINE_PROPERTIES, "CACHE_DIR")]
    exact = unquantised(user.device, user.properties, user.release)
    setup = replace(user, model=sample.model).changed(**dict.fromkeys(own), **exact)
    if sample.inputs is not None:
        trace, extent = _record_inputs(lab, replace(setup, kind=IR), sample.inputs)
        return trace, extent, not Graph.read(Path(sample.model)).is_stateful
    if reply is None or not reply.tokens:
        raise OvdebugError("There was no result to follow.")
    graph, ids, tokens = Graph.read(Path(sample.model)), list(reply.prompt_ids), list(reply.tokens)
    taps, length, steps = fit_trace(graph, len(ids), len(tokens), TRACE_BYTES)
    # The start of a prompt is a prompt too, whose next tokens are the rest.
    workload, follow = Workload.of("generate", inputs=ids[:length]), [*ids[length:], *tokens][:steps]
    trace = lab.run(_RECORDING, replace(setup, kind=STEPPER), workload, taps=taps, follow=follow)
    where = "every layer" if taps == list(EVERY_LAYER) else "each block"
    extent = f"{where}, for {length} of the prompt's {counted(len(ids), 'token')} and {counted(steps, 'step')}"
    return trace, extent, (length, steps) == (len(ids), len(tokens))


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
