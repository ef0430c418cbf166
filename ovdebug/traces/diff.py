"""Aligning two traces by step and name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.comparison import Comparison
from ovdebug.checks.files import open_pair
from ovdebug.checks.rows import row_errors
from ovdebug.display import Displayed
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath, file_stem
from ovdebug.formats.nodes import node_key
from ovdebug.formats.registry import shaped_like
from ovdebug.formats.stored import Stored, UndecodableError
from ovdebug.tensors.statistics import Statistics, measure
from ovdebug.text import counted, listing, visible
from ovdebug.tokens.logits import best_token, kl_divergence
from ovdebug.traces.judging import is_logits, judge, judge_statistics, last_token_alike, only_fed, plain_name
from ovdebug.traces.patterns import Patterns, as_patterns, matches
from ovdebug.traces.trace import Entry, Trace, as_trace


@dataclass(frozen=True, slots=True)
class Pair:
    """One tensor at one step. Logits add KL and top-1 agreement; the KV cache adds its error by head and position."""

    step: int
    name: str
    kind: str
    comparison: Comparison
    kl: float | None = None
    same_top1: bool | None = None
    head_errors: np.ndarray | None = None
    position: int = 0
    # What the expected side calls it.
    partner: str = ""

    @property
    def error(self) -> float:
        """The relative L2 error; infinite where the shapes differ, or one side alone is not finite."""
        result = self.comparison
        if not result and not (math.isfinite(result.max_abs) and result.problem is None):
            return math.inf
        return 0.0 if math.isnan(result.rel_l2) else result.rel_l2


@dataclass(frozen=True, slots=True, repr=False)
class Diff(Displayed):
    """How two traces differ. True when every pair matches and both runs took the same tokens."""

    actual: Trace
    expected: Trace
    pairs: tuple[Pair, ...]
    # The first step that was not compared because the runs were fed different tokens.
    parted_at: int | None
    only_actual: tuple[str, ...]
    only_expected: tuple[str, ...]
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.pairs) and not self.mismatches and self.parted_at is None

    @property
    def mismatches(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.comparison]

    @property
    def names(self) -> list[str]:
        """The paired names, in the order of the run."""
        return list(dict.fromkeys(pair.name for pair in self.pairs))

    @property
    def steps(self) -> list[int]:
        return sorted({pair.step for pair in self.pairs})

    @property
    def mean_kl(self) -> float | None:
        values = [pair.kl for pair in self.pairs if pair.kl is not None]
        return float(np.mean(values)) if values else None

    @property
    def top1_agreement(self) -> float | None:
        values = [pair.same_top1 for pair in self.pairs if pair.same_top1 is not None]
        return float(np.mean(values)) if values else None

    def errors(self, name: str) -> dict[int, float]:
        """Return one tensor's relative L2 error by step."""
        return {pair.step: pair.error for pair in self.pairs if pair.name == name}

    def kv_errors(self) -> dict[str, tuple[list[int], np.ndarray]]:
        """Return, for each cached key and value tensor, its positions and the error by [head, position]."""
        found: dict[str, list[tuple[int, np.ndarray]]] = {}
        for pair in self.pairs:
            if pair.head_errors is not None:
                found.setdefault(pair.name, []).append((pair.position, pair.head_errors))
        return {
            name: (
                [start + i for start, errors in parts for i in range(errors.shape[1])],
                np.concatenate([errors for _, errors in parts], axis=1),
            )
            for name, parts in found.items()
        }

    @property
    def remarks(self) -> list[str]:
        """What was not compared, and why."""
        lines = list(self.notes)
        if self.parted_at == 0:
            lines.insert(0, "The prompts' ids differ, so those runs cannot be compared. Feed both the same ids.")
        elif self.parted_at is not None:
            lines.insert(0, f"The runs took different tokens at step {self.parted_at - 1}; comparing stops there.")
        for side, names in (("actual", self.only_actual), ("expected", self.only_expected)):
            if names:
                lines.append(f"Unpaired, only in {side}: {listing(names)}")
        return lines

    @property
    def summary(self) -> str:
        counts = f"{counted(len(self.names), 'name')} over {counted(len(self.steps), 'step')}"
        if self:
            return f"match: {counted(len(self.pairs), 'tensor')} ({counts})"
        if not self.mismatches:
            agreed = f", after {counted(len(self.pairs), 'tensor')} matched ({counts})" if self.pairs else ""
            return f"MISMATCH: the runs were fed different tokens{agreed}"
        return f"MISMATCH: {len(self.mismatches)} of {counted(len(self.pairs), 'tensor')} differ ({counts})"

    def __str__(self) -> str:
        lines = [self.summary]
        if first := next(iter(self.mismatches), None):
            lines.append(f"first: step {first.step} {visible(first.name)}: {first.comparison.summary}")
        if self.mean_kl is not None:
            lines.append(f"logits: mean KL {self.mean_kl:.3g}, top-1 agreement {self.top1_agreement:.0%}")
        return "\n  ".join(lines + self.remarks)

    __repr__ = __str__


def diff(
    actual: Trace | StrPath,
    expected: Trace | StrPath,
    *,
    only: Patterns | None = None,
    names: Mapping[str, str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Diff:
    """Compare two traces or folders. `names` maps names, or their leading parts, from `actual` to `expected`."""
    a, e = as_trace(actual), as_trace(expected)
    patterns = None if only is None else as_patterns(only)
    parted = _parted_sequences(a, e)
    steps = sorted({*a.steps} & {*e.steps})
    pairs: list[Pair] = []
    lone: tuple[dict[str, None], dict[str, None]] = {}, {}
    undecodable: dict[str, str] = {}

    def compared(step: int, ours: Entry, theirs: Entry, rtol: float | None, atol: float | None) -> Pair | None:
        try:
            return _compare(a, e, step, ours, theirs, rtol, atol)
        except UndecodableError as error:
            undecodable.setdefault(ours.name, str(error))
            return None

    for step in steps:
        partners, unpaired = _partners(a, e, step, names or {})
        for side, found in zip(lone, unpaired, strict=True):
            side.update((name, None) for name in found if patterns is None or matches(name, patterns))
        for ours, theirs in partners:
            ids = compared(step, ours, theirs, 0, 0) if plain_name(ours.name) == "input_ids" else None
            if ids and not ids.comparison:
                parted[_sequence(ours.name)] = min(step, parted.get(_sequence(ours.name), step))
        for ours, theirs in partners:
            wanted = patterns is None or matches(ours.name, patterns)
            if wanted and step < parted.get(_sequence(ours.name), step + 1):
                pair = compared(step, ours, theirs, rtol, atol)
                pairs += [pair] if pair and pair.comparison.size else []
    reason = next(iter(undecodable.values()), None)
    if not pairs and not parted and reason:
        raise OvdebugError(reason)
    trivial = only_fed(pair.name for pair in pairs) and all(pair.comparison for pair in pairs)
    if trivial and not parted and (not pairs or not only_fed([*lone[0], *lone[1]])):
        raise OvdebugError(
            f"Nothing pairs up{' but the ids fed' if pairs else ''}. "
            f"{a.folder} has {listing(a.names(a.steps[0]), 3)} at steps {listing(a.steps, 3)}; "
            f"{e.folder} has {listing(e.names(e.steps[0]), 3)} at steps {listing(e.steps, 3)}. "
            "Record the same layers and steps, or give a name map."
        )
    parted_at = min(parted.values(), default=None)
    notes = [f"!! Not compared: {listing(list(undecodable), 3)}. {reason}"] if reason else []
    notes += _notes(a, e, parted_at, differs=not all(pair.comparison for pair in pairs))
    return Diff(a, e, tuple(pairs), parted_at, tuple(lone[0]), tuple(lone[1]), tuple(notes))


def rename(name: str, names: Mapping[str, str]) -> str:
    """Apply a name map: the longest key that is the name or its leading dotted parts."""
    for old in sorted(names, key=len, reverse=True):
        if name == old or (name.startswith(old) and (old[-1:] in "./" or name[len(old)] in "./:#")):
            return names[old] + name[len(old) :]
    return name


def open_partners(actual: Trace, ours: Entry, theirs: Entry) -> tuple[Stored, Stored]:
    """Open the two tensors of a pair, in the shapes in which they are compared."""
    first, second = open_pair(ours.open, theirs.open)
    view = first.view if actual.recorded or not second.has_shape else shaped_like(first, second.view).view
    views = last_token_alike(view, second.view) if is_logits(ours.name) else (view, second.view)
    return replace(first, view=views[0]), replace(second, view=views[1])


def _partners(
    a: Trace, e: Trace, step: int, names: Mapping[str, str]
) -> tuple[list[tuple[Entry, Entry]], tuple[list[str], list[str]]]:
    theirs = e.entries(step)
    stems = {} if a.recorded else {key(name): entry for name, entry in theirs.items() for key in (node_key, file_stem)}
    partners, lone = [], []
    for name, entry in a.entries(step).items():
        other = e.find(step, rename(name, names)) or stems.get(name)
        if other is None:
            lone.append(name)
        else:
            partners.append((entry, other))
    if e.ordered and not a.ordered:
        places = {name: place for place, name in enumerate(theirs)}
        partners.sort(key=lambda pair: places[pair[1].name])
    taken = {other.name for _, other in partners}
    return partners, (lone, [name for name in theirs if name not in taken])


def _compare(a: Trace, e: Trace, step: int, ours: Entry, theirs: Entry, rtol: float | None, atol: float | None) -> Pair:
    if a.statistics_only or e.statistics_only:
        result = judge_statistics(_statistics(ours), _statistics(theirs), rtol, atol)
        return Pair(step, ours.name, ours.kind, result, partner=theirs.name)
    first, stored = open_partners(a, ours, theirs)
    result = judge(first, stored, whole_run=a.whole_run and e.whole_run, rtol=rtol, atol=atol)
    actual, pair = first.view, Pair(step, ours.name, ours.kind, result, partner=theirs.name)
    if result.problem or actual.element.kind != "float" or not actual.shape:
        return pair
    if is_logits(ours.name):
        rows = [view.array().reshape(-1, view.shape[-1]).astype(np.float32) for view in (actual, stored.view)]
        kl = float(np.mean([kl_divergence(x, y) for x, y in zip(*rows, strict=True)]))
        return replace(pair, kl=kl, same_top1=best_token(rows[0][-1]) == best_token(rows[1][-1]))
    if ours.kind == "state" and len(actual.shape) == 4:
        return replace(
            pair, head_errors=row_errors(actual.array(), stored.view.array())[0], position=ours.position or 0
        )
    return pair


def _statistics(entry: Entry) -> Statistics:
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


def _notes(a: Trace, e: Trace, parted_at: int | None, differs: bool) -> list[str]:
    notes = []
    for side, ours, theirs in (("actual", a, e), ("expected", e, a)):
        if parted_at is None and (extra := sorted({*ours.steps} - {*theirs.steps})):
            notes.append(f"Steps only in {side}: {listing(extra)}")
        if not ours.complete:
            notes.append(f"The recording of {side} did not finish.")
        if differs and not ours.recorded:
            notes += ours.run.notes
        if ours.runs > 1:
            notes.append(f"{side.capitalize()} holds {ours.runs} runs; this is run {ours.run.number}.")
    if differs and (a.whole_run or e.whole_run) and not (a.ordered or e.ordered):
        notes.append("Neither side records the order of its tensors, so the first mismatch is the first by name.")
    if a.statistics_only or e.statistics_only:
        notes.append("Only statistics were compared: values could differ and these agree.")
    return notes
