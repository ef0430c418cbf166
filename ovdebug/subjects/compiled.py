"""The subjects for a model that a script has compiled itself."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.cases.folder import INFER, Entry
from ovdebug.cases.samples import paired, sample_of
from ovdebug.checks.coverage import CALL, MODEL, Compared, Coverage, Missed, NoOracle
from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, Call, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import vocabulary_size
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.text.kind import DETOKENIZER, STOPPING
from ovdebug.models.exports import MAIN_IR, Export, find_export
from ovdebug.models.pipelines import TEXT
from ovdebug.models.tokenizers import add_tokenizer
from ovdebug.runners.devices import FULL_PRECISION, plugin_properties
from ovdebug.runners.plain import checked_inputs
from ovdebug.runners.request import TappedRequest
from ovdebug.subjects import sequences
from ovdebug.subjects.replies import NO_STATE
from ovdebug.subjects.subject import Subject, asked_elsewhere

# With a reference, so many inferences of one model get every check.
_MOST_EXAMINED = 8


def subjects_of_compiled(lab: Lab, whole: Subject, has_reference: bool) -> tuple[list[Subject], list[Coverage]]:
    """`whole` has the script's setup, and an entry for each call."""
    assert whole.observed is not None
    export = find_export(Path(whole.setup.model))
    if not whole.numbers:  # The script ended while it was compiled.
        return [], [Coverage.of(CALL, Missed.NOT_REPLAYED, what=export.name, why="the script ended while compiling it")]
    if any(entry.method != INFER for entry in whole.observed.entries):
        return _of_tokens(lab, whole, export)
    return _of_tensors(lab, replace(whole, setup=replace(whole.setup, kind=IR, model=str(export.xml))), has_reference)


def _of_tokens(lab: Lab, whole: Subject, export: Export) -> tuple[list[Subject], list[Coverage]]:
    assert whole.observed is not None
    coverage, found, entries = [], [], whole.observed.entries
    size = vocabulary_size(Graph.read(export.xml))
    for number, entry, replies in zip(whole.numbers, entries, sequences.replies_of(entries), strict=True):
        ids = (
            []
            if isinstance(replies, str)
            else [x for one in replies for x in (*sequences.ids_of(one.prompt), *one.tokens)]
        )
        if size and (strange := [one for one in ids if not 0 <= one < size]):
            replies = f"it was fed the id {strange[0]}, and the model's go from 0 to {size - 1}"
        if isinstance(replies, str):
            coverage.append(Coverage.of(CALL, Missed.NOT_REPLAYED, what="It", why=replies).at(number))
        elif whole.only in (None, number):
            found += [(number, entry, sequences.call_for(one, entry), one) for one in replies]
    if not found:
        return [], coverage
    setup = replace(whole.setup, kind=TEXT, model=str(_loadable(lab, export, size))).changed(**{BACKEND: "SDPA"})
    is_loop = all(reply.settings is None for *_, reply in found)
    unused = frozenset([DETOKENIZER, *[STOPPING] * is_loop])
    return [
        asked_elsewhere(replace(whole, setup=setup, observed=replace(whole.observed, unused=unused)), found)
    ], coverage


def _loadable(lab: Lab, export: Export, size: int | None) -> Path:
    """GenAI runs the baseline, and wants the IR under its usual name, with a tokenizer beside it."""
    if export.xml.name == MAIN_IR and export.has_tokenizer:
        return export.xml
    copy = lab.folder_copy(export.folder, None if export.has_tokenizer or export.config else export.xml.stem)
    for suffix in (".xml", ".bin"):
        (copy / export.xml.with_suffix(suffix).name).replace((copy / MAIN_IR).with_suffix(suffix))
    if not export.has_tokenizer:
        lab.announce("Making a tokenizer, since the model has none beside it")
        add_tokenizer(export.folder, copy, size or 1)
    return copy / MAIN_IR


def _of_tensors(lab: Lab, whole: Subject, has_reference: bool) -> tuple[list[Subject], list[Coverage]]:
    """Every inference's outputs are held against the CPU's in f32. The one that is furthest off gets every check."""
    assert whole.observed is not None
    episodes, coverage = _episodes(whole)
    if not episodes:
        return [], coverage
    feeds = [[entry.arguments["inputs"] for _, entry in one] for one in episodes]
    exact = replace(whole.setup, device="CPU", properties=FULL_PRECISION, emulate=None, release=None)
    gaps = [0.0] * len(episodes)
    try:
        if len(episodes) > 1:
            expected = lab.compute("Running every inference on the CPU in f32", sample_outputs, exact, feeds)
            got = [[x for _, entry in one for x in (entry.result or {}).values()] for one in episodes]
            if not whole.observed.is_exact:
                got = lab.compute("Running every inference", sample_outputs, whole.setup.changed(CACHE_DIR=None), feeds)
            gaps = [
                Gap.of_outputs(*paired(a, e)).worst if len(a) == len(e) else np.inf
                for a, e in zip(got, expected, strict=True)
            ]
        else:
            checked_inputs(Graph.read(Path(exact.model)), feeds[0][0])
    except OvdebugError as error:
        why = f"{error} If the script edits the model, save that with ov.save_model, and give it with --model"
        lost = Coverage.of(CALL, Missed.NOT_REPLAYED, what="It", why=why)
        return [], [*coverage, *(lost.at(number) for one in episodes for number, _ in one)]
    order = sorted(range(len(episodes)), key=lambda at: -gaps[at])
    chosen, subjects = sorted(order[: _MOST_EXAMINED if has_reference else 1]), []
    for at, episode in enumerate(episodes):
        numbers, entries = zip(*episode, strict=True)
        reason = Missed.NOT_EXAMINED if has_reference else Compared.BY_ITS_OUTPUTS
        coverage += [
            Coverage.of(CALL, reason, worst=episodes[order[0]][0][0]).at(n) for n in numbers if at not in chosen
        ]
        if at in chosen:
            coverage += [
                Coverage.of(x, Compared.WHOLE, against=f"call {numbers[0]}").at(n)
                for n in numbers[1:]
                for x in (CALL, MODEL)
            ]
            call = Call("infer").changed(inputs=feeds[at][0], later=feeds[at][1:] or None)
            entry = replace(entries[-1], result=[x for one in entries for x in (one.result or {}).values()])
            observed, only = replace(whole.observed, entries=(entry,)), None if whole.only is None else numbers[0]
            subjects.append(
                replace(whole, workload=Workload((call,)), numbers=numbers[:1], observed=observed, only=only)
            )
    return subjects, coverage


def _episodes(whole: Subject) -> tuple[list[list[tuple[int, Entry]]], list[Coverage]]:
    """Return the inferences of each request, from one empty state to the next."""
    assert whole.observed is not None
    episodes, coverage, current = [], [], dict[int, list[tuple[int, Entry]]]()
    for number, entry in zip(whole.numbers, whole.observed.entries, strict=True):
        request, state = entry.arguments["request"], entry.arguments["state"]
        values = [*entry.arguments["inputs"].values(), *(one["values"] for one in (entry.result or {}).values())]
        if not all(isinstance(one, np.ndarray) for one in values):
            coverage.append(Coverage.of(CALL, NoOracle.TEXT_TENSORS).at(number))
        elif state == "empty":
            current[request] = [(number, entry)]
            episodes.append(current[request])
        elif state == "kept" and request in current:
            current[request].append((number, entry))
        else:
            current.pop(request, None)
            coverage.append(Coverage.of(CALL, Missed.NOT_REPLAYED, what="It", why=NO_STATE).at(number))
    return [one for one in episodes if whole.only in (None, *dict(one))], coverage


def sample_outputs(
    bench: Bench, setup: Setup, episodes: Sequence[Sequence[dict[str, Any]]]
) -> list[list[dict[str, Any]]]:
    """The job. It returns each output of each inference, as a case would hold it."""
    bench.release()
    request, found = TappedRequest(graph := Graph.read(Path(setup.model)), [], setup.device), []
    request.compile(plugin_properties(setup.device, setup.properties))
    for feeds in episodes:
        request.native.reset_state()
        found.append(list[dict[str, Any]]())
        for feed in feeds:
            request.run(checked_inputs(graph, feed))
            found[-1] += [sample_of(request.output(index)) for index in range(len(graph.outputs))]
        bench.advance(len(found) / len(episodes))
    return found
