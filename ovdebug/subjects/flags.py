"""A subject from a model and the prompts, pictures, sound or tensors to give it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import IR, Native, Setup, Workload
from ovdebug.experiments.describing import Describer, adapter_file
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.kind import FlagInputs
from ovdebug.kinds.registry import KINDS
from ovdebug.models.exports import Export, find_export
from ovdebug.models.gguf import is_gguf
from ovdebug.models.pipelines import (
    EMBEDDING,
    OMNI,
    RERANK,
    TALKER_IR,
    TEXT,
    VISION_LANGUAGE,
    pipeline_of,
    refuse_settings,
)
from ovdebug.models.references import location
from ovdebug.releases.release import Release
from ovdebug.runners.devices import check_device
from ovdebug.runners.prompts import check_generation, check_prompt
from ovdebug.runners.request import check_emulation
from ovdebug.subjects.arguments import Arguments
from ovdebug.subjects.subject import Subject
from ovdebug.tokens.chat import Chat
from ovdebug.traces.trace import Trace

# A reply that does not end is stopped here.
LONGEST_REPLY = 256


def setup_of_flags(lab: Lab, asked: Arguments, release: Release | None) -> tuple[Setup, str | None]:
    """Return the pipeline that a user means, and the original model where its name tells that."""
    device = check_device(asked.device or "CPU", asked.properties)
    properties = describe_properties(Describer(lab.kept), asked.properties, device)
    model, kind, original = asked.model, IR if asked.inputs else TEXT, None
    emulate = check_emulation(asked.emulate, device, release)
    if not isinstance(model, Export) and is_gguf(Path(model)) and Path(model).is_file() and asked.weights is None:
        path = Path(model)  # The worker converts it.
    else:
        export = find_export(model, asked.weights, lab.progress)
        kind = IR if asked.inputs else pipeline_of(export, bool(asked.documents), len(asked.images))
        path, original = export.xml if kind in (IR, TEXT) else export.folder, export.hub_id
    if kind not in (EMBEDDING, RERANK):
        refuse_settings(asked.name, properties)
    return Setup(kind, str(path.absolute()), device, properties, emulate, release), original


def subject_of_flags(lab: Lab, asked: Arguments, release: Release | None, trace: Trace | None) -> Subject:
    """A `trace` that is the reference brings its prompt, and the length of its reply."""
    setup, original = setup_of_flags(lab, asked, release)
    if setup.kind == VISION_LANGUAGE and Path(setup.model, TALKER_IR).is_file():
        setup = replace(setup, kind=OMNI)
    describe, kind = Describer(lab.kept), setup.kind
    if kind != TEXT and (asked.sweep or (asked.portable and kind != IR)):
        raise OvdebugError(f"--sweep and --portable are for text. {asked.name} is for {kind}.")
    known = trace.run.prompt if trace and isinstance(trace.run.prompt, str) else None
    prompts = as_prompts(asked.prompt, asked.system, asked.messages) or as_prompts(known, asked.system, None)
    if asked.sweep and len(prompts) > 1:
        raise OvdebugError("A sweep stretches one prompt. Leave the others out.")
    settings = dict(asked.generation or {})
    given = FlagInputs(
        prompts,
        asked.images,
        asked.audio,
        asked.documents,
        describe(check_generation(settings)) if kind == TEXT else settings,
        asked.max_new_tokens,
        asked.chat_template,
        asked.batch,
        [asked.inputs] if isinstance(asked.inputs, Mapping) else asked.inputs or (),
        trace.steps[-1] + 1 if trace else LONGEST_REPLY,
    )
    workload = Workload(tuple(KINDS[kind].ask(given, setup)))
    # A call that is made twice in a row has one number.
    keys = [digest(workload.calls[place]) for place in workload.asking]
    numbers = tuple(accumulate((a != b for a, b in pairwise(keys)), initial=0))
    setup = KINDS[kind].prepared(setup, workload.calls)
    return Subject(asked.name, setup, workload, numbers, original=original, sweep=tuple(sorted({*asked.sweep})))


def describe_properties(describe: Describer, properties: Mapping[str, Any], device: str) -> dict[str, Any]:
    """An adapter or a draft model may be given by its path, which a worker can load again."""
    plain = describe(dict(properties))
    for key in ("adapters", "draft_model"):
        if isinstance(path := plain.get(key), str) and key == "adapters":
            plain[key] = adapter_file(path)
        elif isinstance(path, str):
            plain[key] = Native(
                key, {"model": str(Path(location(find_export(path))).parent), "device": device, "properties": {}}
            )
    return plain | ({"CACHE_DIR": str(Path(plain["CACHE_DIR"]).absolute())} if plain.get("CACHE_DIR") else {})


def as_prompts(prompt: Any, system: str | None, messages: Any) -> list[str | Chat]:
    """Return the prompts that the arguments stand for. A text is the user's next turn after `messages`."""
    if isinstance(prompt, str | Chat) or hasattr(prompt, "get_messages"):
        given = [prompt]
    else:
        given = list(prompt if isinstance(prompt, Iterable) else [] if prompt is None else [prompt])
        given = [given] if given and all(isinstance(one, Mapping) for one in given) else given
    prompts = [one if isinstance(one, str | Chat) else Chat.of(one) for one in given]
    for one in prompts:
        check_prompt(one if isinstance(one, str) else f"{one.messages}")
    if system is None and messages is None:
        return prompts
    start = Chat([]) if messages is None else Chat.of(messages)
    if system is not None and any(message["role"] == "system" for message in start.messages):
        raise OvdebugError("The messages have a system message already. Leave it or --system out.")
    start = replace(
        start, messages=[*([] if system is None else [{"role": "system", "content": system}]), *start.messages]
    )
    turns = [one.messages if isinstance(one, Chat) else [{"role": "user", "content": one}] for one in prompts]
    return [
        replace(start, messages=[*start.messages, *turn]) for turn in turns or ([[]] if messages is not None else [])
    ]
