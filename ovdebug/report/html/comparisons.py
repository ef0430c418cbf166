"""Two files, or two traces, as the content of a page."""

import math
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ovdebug.checks.comparison import Comparison
from ovdebug.diagnosis.result import StepDetail
from ovdebug.errors import OvdebugError
from ovdebug.files import file_stem
from ovdebug.models import hub
from ovdebug.report.html.content import SIDES, LayerRow, Page, Statement, Text
from ovdebug.report.html.picture import picture
from ovdebug.report.html.profile import Profile, differences, figures, profile
from ovdebug.tensors.statistics import Statistics, measure
from ovdebug.tensors.thumbnail import thumbnail
from ovdebug.tensors.view import View, describe
from ovdebug.tokens.logits import candidates
from ovdebug.tokens.vocabulary import Vocabulary
from ovdebug.traces.diff import open_partners
from ovdebug.traces.recorder import versions
from ovdebug.traces.results import Diff, Pair
from ovdebug.traces.trace import Trace, TraceEntry

_ALTERNATIVES = 5
# The most rows and columns of a map of differences.
_MAP = 64, 64


def files_page(result: Comparison, paths: tuple[Path, Path], views: tuple[View, View]) -> Page:
    head, *evidence = (line.strip() for line in str(result).splitlines())
    described, shape = profile(*views), views[0].shape
    layer = LayerRow(paths[0].name, np.array([]), None, None, None, False, "The whole tensor.", described)
    grid = thumbnail(shape, partial(differences, *views), _MAP) if described and not result.problem else None
    return Page(
        subject=str(paths[0]),
        fine=bool(result),
        statements=[Statement(head, evidence=evidence)],
        sides=SIDES,
        setup={"Files": dict(zip(SIDES, map(str, paths), strict=True)), "Versions": versions()},
        notes=_other_names([head, *evidence]),
        layers=[layer] if described else [],
        picture=None if grid is None else picture(grid, shape),
    )


def diff_page(result: Diff) -> Page:
    head, *evidence = (line.strip() for line in str(result).splitlines())
    traces = result.actual, result.expected
    vocabulary = next(filter(None, map(_vocabulary, traces)), None)
    layers, choices = _read(result, vocabulary)
    notes = [f"{side}: {note}" for side, trace in zip(SIDES, traces, strict=True) for note in trace.run.notes]
    if vocabulary is None and any(trace.tokens for trace in traces):
        notes.append("Tokens are shown by id: the model that the traces name, with its tokenizer, is not here.")
    pairs = zip(*(trace.tokens for trace in traces), strict=False)
    return Page(
        subject=str(result.actual.folder),
        fine=bool(result),
        statements=[Statement(head, evidence=evidence)],
        sides=SIDES,
        setup={side.capitalize(): _setup(trace) for side, trace in zip(SIDES, traces, strict=True)},
        notes=[*_other_names([head, *evidence]), *notes],
        prompt=prompt if isinstance(prompt := result.actual.run.prompt, str) else None,
        texts=[_text(side, trace, vocabulary) for side, trace in zip(SIDES, traces, strict=True) if trace.tokens],
        divergence=next((step for step, (ours, theirs) in enumerate(pairs) if ours != theirs), None),
        choices=choices,
        layers=layers,
        steps=result.steps,
        focus=next((layer.name for layer in layers if layer.flagged), None),
    )


def _other_names(lines: list[str]) -> list[str]:
    """The verdict is quoted as `compare` prints it, which names the sides after its arguments."""
    pairs = [pair for pair in (("act", "ref"), ("actual", "expected")) if _mentions(lines, pair)]
    return [f'Above, "{ours}" is the model and "{theirs}" the reference.' for ours, theirs in pairs]


def _mentions(lines: list[str], words: tuple[str, str]) -> bool:
    return any(word in words for line in lines for word in re.findall(r"[\w.]*\w", line))


def _read(result: Diff, vocabulary: Vocabulary | None) -> tuple[list[LayerRow], dict[int, StepDetail]]:
    """Go through the tensors once more, in the order of the steps, for what a diff does not keep."""
    columns = {step: index for index, step in enumerate(result.steps)}
    by_name: dict[str, list[Pair]] = {}
    for pair in result.pairs:
        by_name.setdefault(pair.name, []).append(pair)
    worst = {name: max(pairs, key=lambda pair: (not pair.comparison, pair.error)) for name, pairs in by_name.items()}
    peaks: dict[str, float] = {}
    profiles: dict[str, Profile | None] = {}
    choices = {}
    no_values = result.actual.statistics_only or result.expected.statistics_only
    for pair in result.pairs:
        entries = result.actual.entries(pair.step)[pair.name], result.expected.entries(pair.step)[pair.partner]
        sides: list[View | Statistics | None] = (
            [*map(_figures_only, entries)] if no_values else [x.view for x in open_partners(result.actual, *entries)]
        )
        if (peak := _peak(sides[0])) is not None:
            peaks[pair.name] = max(peak, peaks.get(pair.name, 0.0))
        if pair is worst[pair.name]:
            profiles[pair.name] = _profile(entries, *sides)
        if pair.kl is not None and pair.name.rpartition("/")[2] == "logits":
            rows = (view.flat(view.size - view.shape[-1], view.size) for view in sides if isinstance(view, View))
            tops = (tuple(candidates(row.astype(np.float32), vocabulary or _IDS, _ALTERNATIVES)) for row in rows)
            choices[pair.step] = StepDetail(pair.kl, *tops)
    layers, first = [], next((pair.name for pair in result.pairs if not pair.comparison), None)
    for name, pairs in by_name.items():
        errors = np.full(len(columns), np.nan)
        errors[[columns[pair.step] for pair in pairs]] = [pair.error for pair in pairs]
        pair = worst[name]
        where = f"At its worst step, {pair.step}: {pair.comparison.summary}"
        layers.append(LayerRow(name, errors, None, None, peaks.get(name), name == first, where, profiles[name]))
    return layers, choices


def _figures_only(entry: TraceEntry) -> Statistics | None:
    return entry.statistics or (None if entry.type == "string" else measure(entry.open(None).view))


def _peak(side: View | Statistics | None) -> float | None:
    """Return the largest magnitude among floating-point values."""
    if isinstance(side, Statistics):
        ends = [abs(end) for end in (side.min, side.max) if isinstance(end, float)]
        return math.inf if side.inf else max(ends, default=None)
    if side is None or side.element.kind != "float" or not side.size:
        return None
    peak = np.fmax.reduce([np.fmax.reduce(np.abs(chunk.astype(side.element.wide))) for chunk in side.chunks()])
    return None if np.isnan(peak) else float(peak)


def _profile(entries: tuple[TraceEntry, TraceEntry], *sides: View | Statistics | None) -> Profile | None:
    match sides:
        case View() as actual, View() as expected:
            return profile(actual, expected)
        case Statistics() as ours, Statistics() as theirs:
            types = [describe(entry.type, entry.shape or ()) if entry.type else "unknown" for entry in entries]
            return Profile([figures(types[0], ours), figures(types[1], theirs)], [], [], [])
    return None


class _Ids(Vocabulary):
    def show(self, token_id: int) -> str:
        return f"#{token_id}"


_IDS = _Ids({})


def _text(label: str, trace: Trace, vocabulary: Vocabulary | None) -> Text:
    pieces = [(vocabulary or _IDS).show(token) for token in trace.tokens]
    return Text(label, pieces, len(pieces), text if isinstance(text := trace.run.text, str) else None)


def _vocabulary(trace: Trace) -> Vocabulary | None:
    """Return the vocabulary of the model that a trace names, if it is on this disk and spells the trace's text."""
    name = trace.run.model
    # A trace may come from a stranger, and on Windows a look at \\host\share is a network request.
    if not (isinstance(name, str) and trace.tokens and trace.run.text) or set(name[:2]) <= set("/\\"):
        return None
    from ovdebug.models.exports import find_export

    with suppress(OvdebugError, OSError, ValueError):
        cached = hub.cache_folder().glob(f"{file_stem(name)}-*")
        for folder in cached if hub.is_hub_id(name) else [Path(name)]:
            tokenizer = find_export(folder).tokenizer
            if tokenizer.decode(trace.tokens) == trace.run.text:
                return Vocabulary.of(tokenizer)
    return None


def _setup(trace: Trace) -> dict[str, str]:
    run = trace.run
    facts = {"producer": run.producer, "model": run.model, "device": run.device, "backend": run.backend}
    known = {key: value or "unknown" for key, value in facts.items()} | run.properties | trace.versions
    return {"folder": str(trace.folder)} | {key: str(value) for key, value in known.items()}
