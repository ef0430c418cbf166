"""The subjects for replies that were made elsewhere."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ovdebug.cases.folder import Entry
from ovdebug.checks.coverage import CALL, Coverage, Missed
from ovdebug.checks.precision import PRECISION
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.experiments.describing import Describer
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.text.baseline import Baseline, open_baseline
from ovdebug.kinds.text.kind import DETOKENIZER
from ovdebug.kinds.text.requests import requests
from ovdebug.models.exports import is_export
from ovdebug.models.pipelines import TEXT
from ovdebug.releases.release import Release
from ovdebug.runners.devices import FULL_PRECISION, check_device
from ovdebug.runners.prompts import check_generation, encode_prompt
from ovdebug.subjects.arguments import Arguments
from ovdebug.subjects.flags import LONGEST_REPLY, as_prompts, describe_properties, subject_of_flags
from ovdebug.subjects.replies import Pasted
from ovdebug.subjects.server import find_graph, read_graph
from ovdebug.subjects.subject import Observed, Subject, asked_elsewhere
from ovdebug.subjects.transcripts import read_transcript
from ovdebug.text import counted, listing
from ovdebug.tokens.chat import Chat

# What an editor or a terminal adds. A longer run of white space is the model's.
_STRAY_END = re.compile(r"(?<=\S)(?:\r?\s){1,4}\Z")

Numbered = Sequence[tuple[int, Pasted]]


def subject_of_replies(lab: Lab, asked: Arguments, release: Release | None) -> Subject:
    """Each --reply belongs to the prompt in the same place. Several are taken to have been made in that order."""
    prompts, settings = as_prompts(asked.prompt, asked.system, asked.messages), dict(asked.generation or {})
    if len(prompts) != len(asked.reply):
        raise OvdebugError(
            f"There {'is' if len(prompts) == 1 else 'are'} {counted(len(prompts), 'prompt')} and {len(asked.reply)} "
            "of --reply. Give each reply the prompt that it was made for, with -p or --messages."
        )
    limit = {key: settings.pop(key) for key in ("max_new_tokens",) if isinstance(settings.get(key), int)}
    settings = Describer(lab.kept)(check_generation(settings)) | limit | {"apply_chat_template": asked.chat_template}
    replies = [
        Pasted(prompt, _STRAY_END.sub("", reply), settings) for prompt, reply in zip(prompts, asked.reply, strict=True)
    ]
    subject = _with_replies(_of_the_model(lab, asked, release), [*enumerate(replies)])
    assert subject.observed is not None
    types = (str(subject.setup.properties[PRECISION]),) if PRECISION in asked.properties else ()
    return replace(subject, observed=replace(subject.observed, types=types))


def subjects_of_transcript(lab: Lab, asked: Arguments, release: Release | None) -> tuple[list[Subject], list[Coverage]]:
    """With the server's graph.pbtxt, its requests are also made again here, as the server makes them."""
    assert asked.moved_model is not None
    read, model = read_transcript(Path(str(asked.model))), Path(asked.moved_model)
    if asked.call is not None and asked.call >= len(read):
        raise OvdebugError(f"{asked.model} has {counted(len(read), 'request')}, counted from 0. Give another --call.")
    read = read if asked.call is not None else _for_the_model(read, model, str(asked.model))
    wanted = [(number, one) for number, one in enumerate(read) if asked.call in (None, number)]
    lost = [(number, one) for number, one in wanted if isinstance(one, str)]
    coverage = [Coverage.of(CALL, Missed.UNJUDGED, why=why).at(number) for number, why in lost]
    if len(lost) == len(wanted):
        raise OvdebugError(f"{asked.model} has no reply that can be judged. Of request {lost[0][0]}: {lost[0][1]}.")
    server, lacking = read_graph(graph) if (graph := find_graph(model)) else (None, [])
    folder: Path | str = str(asked.moved_model)
    if server and graph:
        # The path may be one inside the server's container.
        folder = next((one for one in (Path(server.model), graph.parent) if is_export(one)), server.model)
    subject = _of_the_model(lab, replace(asked, model=folder, moved_model=None, call=None), release)
    baseline = open_baseline(lab, subject.setup, subject.name, asked.portable)
    replies = [(number, _rendered(baseline, x)) for number, one in wanted if not isinstance(one, str) for x in one]
    subjects = [_with_replies(subject, replies)]
    if server:
        subjects.append(_as_the_server(lab, asked, subject, server, baseline, replies))
        coverage += [Coverage.of(CALL, Missed.PARTLY_REPLAYED, names=lacking)] * bool(lacking)
        if subjects[-1].setup.device != server.device and not asked.device:
            why = f"the server's device, {server.device}, is not here, so its requests ran on the CPU"
            coverage.append(Coverage.of(CALL, Missed.NOT_REPLAYED, what="The server's own run", why=why))
    return subjects, coverage


def _for_the_model(read: list[list[Pasted] | str], model: Path, file: str) -> list[list[Pasted] | str]:
    """A server may serve several models. The folder's name then says which this is."""
    names = {one[0].model for one in read if not isinstance(one, str)} - {""}
    if len(names) < 2:
        return read
    ours = {name for name in names if name.rpartition("/")[2] in model.absolute().parts[-2:]}
    if len(ours) != 1:
        raise OvdebugError(
            f"{file} has requests for {listing(sorted(names))}, and the name of {model} does not say which it is. "
            "Choose a request with --call."
        )
    return [x if isinstance(x, str) or x[0].model in (*ours, "") else f"it is for the model {x[0].model}" for x in read]


def _of_the_model(lab: Lab, asked: Arguments, release: Release | None) -> Subject:
    """This machine's rounding is not the reply's, so the model runs in f32 unless the user says where."""
    subject = subject_of_flags(
        lab, replace(asked, prompt="?", system=None, messages=None, generation=None, reply=()), release, None
    )
    if subject.setup.kind != TEXT:
        raise OvdebugError(f"{subject.name} is for {subject.setup.kind}. A reply is read for a text model only.")
    is_told = asked.device or asked.properties or asked.emulate
    return subject if is_told else replace(subject, setup=subject.setup.changed(**FULL_PRECISION, **{BACKEND: "SDPA"}))


def _with_replies(subject: Subject, replies: Numbered) -> Subject:
    observed = Observed(None, (), None, True, (), (), (), (), unused=frozenset([DETOKENIZER]))
    calls = []
    for number, reply in replies:
        inputs = np.array([reply.prompt], np.int64) if isinstance(reply.prompt, list) else reply.prompt
        call = Call("generate", {"inputs": inputs, "max_new_tokens": LONGEST_REPLY, **reply.settings})
        calls.append((number, Entry(0, call.method, call.arguments, finished=True), call, reply))
    return asked_elsewhere(replace(subject, observed=observed), calls)


def _rendered(baseline: Baseline, reply: Pasted) -> Pasted:
    """The server renders the template itself, in Jinja, and chat_template.jinja wins there."""
    if isinstance(chat := reply.prompt, Chat) and chat.ids is None and baseline.files:
        return replace(reply, prompt=replace(chat, ids=baseline.files.ids(chat, True)))
    return reply


def _as_the_server(
    lab: Lab, asked: Arguments, subject: Subject, server: Setup, baseline: Baseline, replies: Numbered
) -> Subject:
    properties = server.properties | describe_properties(Describer(lab.kept), asked.properties, subject.setup.device)
    try:
        device = check_device(asked.device or server.device, properties)
    except OvdebugError:
        device, properties = "CPU", {key: value for key, value in properties.items() if key == "scheduler_config"}
    setup = replace(subject.setup, kind=server.kind, device=device, properties=properties)
    firsts = dict(reversed(replies))
    asking = _with_replies(subject, sorted(firsts.items()))
    calls = []
    for request, (_, reply) in zip(
        requests(asking.setup, asking.workload, baseline.own, []), sorted(firsts.items()), strict=True
    ):
        ids = np.array([encode_prompt(baseline.tokenizer, reply.prompt, False)], np.int64)
        limit = min(request.settings["max_new_tokens"], max(reply.reply_tokens or 0, len(reply.reply), 1))
        calls.append(request.as_call(ids, setup.kind, max_new_tokens=limit))
    assert asking.observed is not None
    observed = replace(asking.observed, is_exact=False, replies=(), unused=frozenset())
    return replace(asking, setup=setup, workload=Workload((*calls,)), observed=observed)
