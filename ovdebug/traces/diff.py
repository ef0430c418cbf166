"""Aligning two traces by step and name."""

import filecmp
import gc
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ovdebug.checks.files import open_pair
from ovdebug.checks.judge import Judge, is_logits, is_whole_state, last_token_alike, plain_name
from ovdebug.checks.rows import row_errors
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath, file_stem
from ovdebug.formats.nodes import node_key
from ovdebug.formats.registry import shaped_like
from ovdebug.formats.stored import Stored, UndecodableError, UntypedError
from ovdebug.tensors.statistics import Statistics, measure
from ovdebug.tensors.view import View
from ovdebug.text import listing
from ovdebug.traces.coverage import Pairing, has_infinite_row, needs_partner, only_fed, unmatched, was_requested
from ovdebug.traces.patterns import Patterns, as_patterns, matches
from ovdebug.traces.results import Diff, Pair
from ovdebug.traces.runs import judge_of, result_differences, setup_differences
from ovdebug.traces.trace import Trace, TraceEntry, as_trace


@dataclass(frozen=True)
class _Asked:
    patterns: tuple[str, ...] | None
    names: Mapping[str, str]
    rtol: float | None
    atol: float | None

    def wants(self, name: str) -> bool:
        return self.patterns is None or matches(name, self.patterns)


def diff(
    actual: Trace | StrPath,
    expected: Trace | StrPath,
    *,
    only: Patterns | None = None,
    names: Mapping[str, str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    partial: bool = False,
    dtype: Any = None,
) -> Diff:
    """Compare two traces or folders, in every run unless a `Trace` was opened at one.

    `names` maps names, or their leading parts, from `actual` to `expected`. `partial` lets it pass although not all
    was compared. `dtype` is the type of the raw files in a folder.
    """
    a, e = as_trace(actual, dtype), as_trace(expected, dtype)
    asked = _Asked(None if only is None else as_patterns(only), names or {}, rtol, atol)
    count = 1 if a.chosen or e.chosen else min(a.runs, e.runs)
    with _without_automatic_collection():
        later = [_diff_run(a.at(number), e.at(number), asked) for number in range(1, count)]
        runs = [_diff_run(a, e, asked), *later]
    gaps = [f"In run {number}: " * (count > 1) + gap for number, run in enumerate(runs) for gap in run.gaps]
    for side, ours, theirs in (("actual", a, e), ("expected", e, a)):
        if ours.runs > count and not (a.chosen or e.chosen):
            gaps.append(f"Runs only in {side}: {listing(range(count, ours.runs))}")
        unread = {name: None for run in runs for name in getattr(run, side).skipped if asked.wants(name)}
        if skipped := [name for name in unread if not _same_file(ours, theirs, name)]:
            gaps.append(f"Files of {side} that were skipped: {listing(skipped)}. Raw values need --dtype.")
    if not any(run.parted_at is not None for run in runs):
        gaps += unmatched(asked.patterns, (pair.name for run in runs for pair in run.pairs))
    shown = next((run for run in runs if run.differs), runs[0])
    return replace(shown, gaps=tuple(gaps), partial=partial, others=tuple(run for run in runs if run is not shown))


@contextmanager
def _without_automatic_collection() -> Iterator[None]:
    """Python's collector would walk the results of all earlier steps again and again. Each step collects its own."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _diff_run(a: Trace, e: Trace, asked: _Asked) -> Diff:
    parted, versions = _parted_sequences(a, e), (a.versions, e.versions)
    judge = judge_of(a.run, e.run, versions, a.whole_run and e.whole_run, asked.rtol, asked.atol)
    coverage = Pairing(a.run, e, lambda name: asked.wants(name) or asked.wants(rename(name, _reversed(asked.names))))
    pairs: list[Pair] = []
    lone: dict[str, None] = {}

    def compared(step: int, ours: TraceEntry, theirs: TraceEntry, judge: Judge) -> Pair | None:
        try:
            return _compare(a, e, step, ours, theirs, judge, coverage.note)
        except (UndecodableError, UntypedError) as error:
            coverage.refused.setdefault(ours.name, str(error))
            return None

    expected_steps = {*e.steps}
    for step in a.steps:
        coverage.reach(step)
        partners, unpaired = _partners(a, e, step, asked.names) if step in expected_steps else ([], [])
        for entry in filter(lambda one: asked.wants(one.name), unpaired):
            lone[entry.name] = None
            requested = asked.patterns is not None or (entry.kind != "input" and was_requested(entry.name, a.run))
            if requested or needs_partner(entry.name, entry.kind, a):
                coverage.lone[entry.name] = None
        for ours, theirs in partners:
            coverage.pair(step, theirs.name)
            ids = compared(step, ours, theirs, Judge(False, 0, 0)) if plain_name(ours.name) == "input_ids" else None
            if ids and not ids.comparison:
                parted[_sequence(ours.name)] = min(step, parted.get(_sequence(ours.name), step))
        for ours, theirs in partners:
            if asked.wants(ours.name) and step < parted.get(_sequence(ours.name), step + 1):
                pair = compared(step, ours, theirs, judge)
                pairs += [pair] if pair and pair.comparison.size else []
        gc.collect(generation=0)
    if not pairs and not parted and coverage.refused:
        raise OvdebugError(next(iter(coverage.refused.values())))
    trivial = only_fed(pair.name for pair in pairs) and all(pair.comparison for pair in pairs)
    if trivial and not parted and (not pairs or not only_fed([*lone, *coverage.only_expected])):
        raise OvdebugError(
            f"Nothing pairs up{' but the ids fed' if pairs else ''}. "
            f"{a.folder} has {listing(a.names(a.steps[0]), 3)} at steps {listing(a.steps, 3)}; "
            f"{e.folder} has {listing(e.names(e.steps[0]), 3)} at steps {listing(e.steps, 3)}. "
            "Record the same layers and steps, or give a name map."
        )
    gaps = ["The recording of actual did not finish."] * (not a.complete) + list(coverage.gaps(bool(parted)))
    if asked.patterns is not None and (missed := coverage.only_expected) and not (parted or gaps):
        gaps.append(f"No partner, only in expected: {listing(missed)}")
    return Diff(
        a,
        e,
        tuple(pairs),
        min(parted.values(), default=None),
        tuple(lone),
        tuple(coverage.only_expected),
        tuple(_notes(a, e, differs=not all(pair.comparison for pair in pairs))),
        setup_differences(a.run, e.run, versions),
        tuple(result_differences(a.run, e.run, judge)),
        tuple(gaps),
        None if a.statistics_only or e.statistics_only else judge.limits,
    )


def _reversed(names: Mapping[str, str]) -> dict[str, str]:
    return {theirs: ours for ours, theirs in names.items()}


def _same_file(ours: Trace, theirs: Trace, name: str) -> bool:
    return (theirs.folder / name).is_file() and filecmp.cmp(ours.folder / name, theirs.folder / name, shallow=False)


def rename(name: str, names: Mapping[str, str]) -> str:
    """Apply a name map: the longest key that is the name or its leading dotted parts."""
    for old in sorted(names, key=len, reverse=True):
        if name == old or (name.startswith(old) and (old[-1:] in "./" or name[len(old)] in "./:#")):
            return names[old] + name[len(old) :]
    return name


def open_partners(actual: Trace, ours: TraceEntry, theirs: TraceEntry) -> tuple[Stored, Stored]:
    """Open the two tensors of a pair, in the shapes in which they are compared."""
    first, second = open_pair(ours.open, theirs.open)
    view = first.view if actual.recorded or not second.has_shape else shaped_like(first, second.view).view
    views = last_token_alike(view, second.view) if is_logits(ours.name) else (view, second.view)
    return _with_view(first, views[0]), _with_view(second, views[1])


def _with_view(stored: Stored, view: View) -> Stored:
    return stored if view is stored.view else replace(stored, view=view)


def _partners(
    a: Trace, e: Trace, step: int, names: Mapping[str, str]
) -> tuple[list[tuple[TraceEntry, TraceEntry]], list[TraceEntry]]:
    """Return the pairs of a step, and the actual side's tensors that have none."""
    theirs = e.entries(step)
    stems = {} if a.recorded else {key(name): entry for name, entry in theirs.items() for key in (node_key, file_stem)}
    partners, lone = [], []
    for name, entry in a.entries(step).items():
        other = e.find(step, rename(name, names)) or stems.get(name)
        if other is None:
            lone.append(entry)
        else:
            partners.append((entry, other))
    if e.ordered and not a.ordered:
        places = {name: place for place, name in enumerate(theirs)}
        partners.sort(key=lambda pair: places[pair[1].name])
    return partners, lone


def _compare(
    a: Trace, e: Trace, step: int, ours: TraceEntry, theirs: TraceEntry, judge: Judge, note: Callable[..., None]
) -> Pair:
    if a.statistics_only or e.statistics_only:
        result = judge.statistics(ours.name, own := _statistics(ours), _statistics(theirs))
        note(ours.name, result, (ours.shape or theirs.shape or (1,))[-1], 0 < own.inf == own.size)
        return Pair(step, ours.name, ours.kind, result, partner=theirs.name)
    first, stored = open_partners(a, ours, theirs)
    actual, result = first.view, judge(ours.name, first, stored)
    note(ours.name, result, (actual.shape or (1,))[-1], has_infinite_row(actual))
    pair = Pair(step, ours.name, ours.kind, result, partner=theirs.name)
    is_cache = ours.kind == "state" and not is_whole_state(ours.name)
    if is_cache and len(actual.shape) == 4 and actual.element.kind == "float" and not result.problem:
        errors = row_errors(actual.array(), stored.view.array())[0]
        return replace(pair, head_errors=errors, position=ours.position or 0)
    return pair


def _statistics(entry: TraceEntry) -> Statistics:
    if entry.statistics:
        return entry.statistics
    return Statistics(0, 0, 0, None, None, None, None) if entry.type == "string" else measure(entry.open(None).view)


def _parted_sequences(a: Trace, e: Trace) -> dict[int | None, int]:
    parted: dict[int | None, int] = {}
    for index, (ours, theirs) in enumerate(zip(a.run.sequences, e.run.sequences, strict=False)):
        steps = (step for step, (x, y) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)) if x != y)
        if ours.prompt_ids != theirs.prompt_ids:
            parted[index] = 0
        elif (step := next(steps, None)) is not None:
            parted[index] = step + 1
    return parted


def _sequence(name: str) -> int | None:
    match = re.search(r"#(\d+|\?)(\.\d+)?$", name)
    return 0 if match is None else None if match[1] == "?" else int(match[1])


def _notes(a: Trace, e: Trace, differs: bool) -> list[str]:
    notes = []
    for side, ours in (("Actual", a), ("Expected", e)):
        if differs and not ours.recorded:
            notes += ours.run.notes
        if ours.runs > 1 and (a.chosen or e.chosen):
            notes.append(f"{side} holds {ours.runs} runs; this is run {ours.run.number}.")
    if differs and (a.whole_run or e.whole_run) and not (a.ordered or e.ordered):
        notes.append("Neither side records the order of its tensors, so the first mismatch is the first by name.")
    if a.statistics_only or e.statistics_only:
        notes.append("Only statistics were compared: values could differ and these agree.")
    return notes
