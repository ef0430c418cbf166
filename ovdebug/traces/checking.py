"""The hook that checks a live run against a reference, and assigns the reference on request."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ovdebug.checks.comparison import Comparison
from ovdebug.checks.judge import Judge, is_logits, last_token_alike
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.formats.stored import UndecodableError
from ovdebug.tensors.view import describe
from ovdebug.text import counted, listing, print_text, visible
from ovdebug.traces.coverage import Pairing, has_infinite_row, only_fed, shared_nans, unmatched, was_requested
from ovdebug.traces.diff import rename
from ovdebug.traces.event import Event, Run
from ovdebug.traces.hooks import Selection
from ovdebug.traces.patterns import Patterns, as_patterns, matches
from ovdebug.traces.recorder import versions
from ovdebug.traces.results import Jump, Pair, find_jump
from ovdebug.traces.runs import judge_of, result_differences, setup_differences
from ovdebug.traces.trace import Trace, TraceEntry, as_trace


@dataclass(frozen=True, slots=True)
class Checked:
    """One tensor's comparison, made before any assignment."""

    step: int
    name: str
    comparison: Comparison
    assigned: bool

    def __str__(self) -> str:
        note = " (assigned the reference)" if self.assigned else ""
        head, *rest = str(self.comparison).split("\n")
        return "\n".join([f"step {self.step} {visible(self.name)}: {head}{note}", *rest])


@dataclass(eq=False)
class _Progress:
    """One live run against its run of the reference. `parted` has the step for each sequence that was fed otherwise."""

    run: Run
    judge: Judge
    coverage: Pairing
    parted: dict[str, int] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)


class CheckHook:
    """Compare each tensor with the one of the same step and name in a trace or a folder of reference files.

    `assign` is True, or patterns of the tensors that get the reference's values after the comparison. `report` gets
    each mismatch. The hook is true when something was compared, everything matched, and `gaps` is empty or `partial`
    accepts them.
    """

    def __init__(
        self,
        reference: Trace | StrPath,
        only: Patterns | None = None,
        *,
        assign: bool | Patterns = False,
        rtol: float | None = None,
        atol: float | None = None,
        names: Mapping[str, str] | None = None,
        report: Callable[[Checked], object] | None = print_text,
        partial: bool = False,
    ) -> None:
        self.reference = self._given = as_trace(reference)
        if self.reference.statistics_only:
            raise OvdebugError(
                f"{self.reference.folder} holds statistics and no values. Record this run too, and compare the traces."
            )
        self.results: list[Checked] = []
        # Tensors that the reference lacks, and the step from which the runs were fed different tokens.
        self.unchecked: dict[str, int] = {}
        self.parted_at: int | None = None
        # What the first run and its reference record otherwise.
        self.differences: dict[str, tuple[str, str]] = {}
        # False where the run's taps were chosen from the reference, which may have a layer at some steps only.
        self.taps_need_partners = True
        self._only = None if only is None else as_patterns(only)
        self._selection = Selection(self._only)
        self._assigned = Selection(None if assign is True else assign or ())
        self._rtol, self._atol, self._names, self._report, self._partial = rtol, atol, names or {}, report, partial
        # A file of one tensor stands for the tensor of its name or, failing that, for the model's last output.
        held = self.reference.names() if self.reference.folder.is_file() else []
        self._lone = held[0] if len(held) == 1 else None
        # By the identity of each live run. None stands for one that the reference has no run for.
        self._runs: dict[int, tuple[Run, _Progress | None]] = {}

    @property
    def mismatches(self) -> list[Checked]:
        return [result for result in self.results if not result.comparison]

    @property
    def other_results(self) -> list[str]:
        """Where a run took another token, or returned another text, than the reference's."""
        return list(self._of_each(lambda one: result_differences(one.run, one.coverage.expected.run, one.judge)))

    @property
    def gaps(self) -> list[str]:
        """What was not compared."""
        found = list(self._of_each(lambda one: one.coverage.gaps(bool(one.parted))))
        paired = {one.coverage.expected.run.number for one in self._progress}
        if extra := len(self._runs) - len(self._progress):
            found.append(f"The reference has no partner for the last {counted(extra, 'run')}.")
        if missed := [] if self._given.chosen else sorted({*range(self._given.runs)} - paired):
            found.append(f"Runs of the reference that were not reached: {listing(missed)}")
        if skipped := {name: None for one in self._progress for name in one.coverage.expected.skipped}:
            found.append(f"Files that were skipped: {listing(list(skipped))}")
        return [*found, *unmatched(self._only, (result.name for result in self.results))]

    @property
    def jump(self) -> Jump | None:
        """Where the error grows most, among the mismatches."""
        return next(filter(None, (find_jump(one.pairs) for one in self._progress)), None)

    @property
    def limits(self) -> str | None:
        return next((one.judge.limits for one in self._progress), None)

    @property
    def verdict(self) -> str:
        if self.mismatches or self.parted_at is not None or self.other_results:
            return "MISMATCH"
        return "match" if self.results and (self._partial or not self.gaps) else "INCOMPLETE"

    def __bool__(self) -> bool:
        return self.verdict == "match"

    def __str__(self) -> str:
        assigned, steps = sum(result.assigned for result in self.results), {result.step for result in self.results}
        extent = counted(len(steps), "step") + f" of {len(self._progress)} runs" * (len(self._progress) > 1)
        parts = [f"{len(self.mismatches)} of {counted(len(self.results), 'tensor')} differ from the reference"]
        parts[0] += f", over {extent}"
        parts += filter(
            None, [f"{assigned} assigned" * bool(assigned), shared_nans(x.comparison for x in self.results)]
        )
        if self.parted_at is not None:
            parts.append(f"nothing compared from step {self.parted_at} on, where the runs were fed different tokens")
        if self.unchecked:
            count = counted(sum(self.unchecked.values()), "tensor")
            parts.append(f"no reference for {count} ({listing(list(self.unchecked), 3)})")
        if self.mismatches and not self.reference.recorded:
            parts += self.reference.run.notes
        lines = ["; ".join(parts), *map(str, filter(None, [self.jump])), *self.other_results]
        lines += [f"limits: {self.limits}"] if self.limits and not self.mismatches else []
        return "\n  ".join([*lines, *(f"!! {gap}" for gap in self.gaps)])

    def __call__(self, event: Event) -> None:
        if id(event.run) not in self._runs:
            self._runs[id(event.run)] = event.run, self._start(event.run)
        progress = self._runs[id(event.run)][1]
        if progress is None or event.rows.suffix in progress.parted:
            return
        coverage, self.reference = progress.coverage, progress.coverage.expected
        coverage.reach(event.step)
        entry = self.reference.find(event.step, rename(event.key, self._names))
        if entry is None and self._lone and event.ends_step:
            entry = self.reference.find(event.step, self._lone)
        if entry is not None:
            coverage.pair(event.step, entry.name)
        if event.name != "input_ids" and self._fed_otherwise(event):
            self._part(event, progress)
        elif self._selection.wants(event) and event.array.size:
            if entry is not None:
                self._check(event, entry, progress)
            else:
                self.unchecked[event.key] = self.unchecked.get(event.key, 0) + 1
                if self._needs_partner(event):
                    coverage.lone[event.key] = None
        if event.name == "input_ids" and entry is not None:
            expected = entry.open(event.view).view
            if expected.shape != event.array.shape or (expected.array() != event.array).any():
                self._part(event, progress)

    def finish(self) -> None:
        """Refuse to have passed on nothing."""
        self._selection.require_match()
        trivial = only_fed(result.name for result in self.results) and not self.mismatches
        if trivial and (refused := [why for one in self._progress for why in one.coverage.refused.values()]):
            raise OvdebugError(refused[0])
        if trivial and self.parted_at is None and (not self.results or not only_fed(self.unchecked)):
            held = listing(self.reference.names(self.reference.steps[0]))
            raise OvdebugError(
                f"Nothing was compared{' but the ids fed' if self.results else ''}: "
                f"{self.reference.folder} holds {held} at step {self.reference.steps[0]}, "
                f"but the run gave {listing(list(self.unchecked)) or 'no tensors'}. Check the names and the steps."
            )
        if self.parted_at is None:
            self._assigned.require_match()

    @property
    def _progress(self) -> list[_Progress]:
        return [progress for _, progress in self._runs.values() if progress]

    def _of_each(self, ask: Callable[[_Progress], Iterator[str]]) -> Iterator[str]:
        for number, progress in enumerate(self._progress):
            yield from (f"In run {number}: " * (len(self._runs) > 1) + line for line in ask(progress))

    def _start(self, run: Run) -> _Progress | None:
        """A reference of one run serves every run. A recording counts its runs as they came."""
        reference = self._given
        if reference.runs > 1 and not reference.chosen:
            if (number := len(self._runs) if reference.recorded else max(run.number, 0)) >= reference.runs:
                return None
            reference = reference.at(number)
        known = versions(), reference.versions
        if not self._runs:
            self.differences = setup_differences(run, reference.run, known)
        judge = judge_of(run, reference.run, known, reference.whole_run, self._rtol, self._atol)
        coverage = Pairing(run, reference, lambda name: self._only is None or matches(name, self._only))
        return _Progress(run, judge, coverage)

    def _needs_partner(self, event: Event) -> bool:
        """A step that the reference lacks is a gap of its own."""
        requested = self._only is not None or (self.taps_need_partners and was_requested(event.key, event.run))
        asked_for = event.kind == "output" or (event.kind != "input" and requested)
        return asked_for and event.step in self.reference.steps

    def _fed_otherwise(self, event: Event) -> bool:
        sequences = self.reference.run.sequences
        if event.token_ids is None or event.sequence is None or event.sequence >= len(sequences):
            return False
        if event.rows.beam is not None or event.step > len(sequences[event.sequence].tokens):
            return False
        known = sequences[event.sequence]
        expected = known.tokens[event.step - 1 : event.step] if event.step else known.prompt_ids
        return bool(expected) and list(event.token_ids) != expected[-len(event.token_ids) :]

    def _part(self, event: Event, progress: _Progress) -> None:
        progress.parted[event.rows.suffix] = event.step
        self.parted_at = min(event.step, event.step if self.parted_at is None else self.parted_at)

    def _check(self, event: Event, entry: TraceEntry, progress: _Progress) -> None:
        try:
            actual, stored = event.view, entry.open(event.view)
        except UndecodableError as error:
            progress.coverage.refused.setdefault(event.key, str(error))
            return
        if is_logits(event.name):
            actual, expected = last_token_alike(actual, stored.view)
            stored = replace(stored, view=expected)
        if actual.size != stored.view.size and not stored.has_shape:
            raise OvdebugError(
                f"{entry.name} of step {event.step} in {self.reference.folder} holds {stored.view.size} values, but "
                f"the tensor {describe(actual.element, actual.shape)} has {actual.size}. Save the reference again."
            )
        self._lone = None
        result = progress.judge(event.name, actual, stored)
        progress.coverage.note(event.key, result, (actual.shape or (1,))[-1], has_infinite_row(actual))
        progress.pairs.append(Pair(event.step, event.key, event.kind, result))
        assign = self._assigned.wants(event) and actual.shape == stored.view.shape
        self.results.append(Checked(event.step, event.key, result, assign))
        if not result and self._report:
            self._report(self.results[-1])
        if assign and actual.shape == event.array.shape:
            event.assign(stored.view)
        elif assign:
            values = event.array.copy()
            values[:, -1:] = stored.view.array()
            event.assign(values)
