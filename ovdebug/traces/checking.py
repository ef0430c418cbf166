"""The hook that checks a live run against a reference, and assigns the reference on request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ovdebug.checks.comparison import Comparison
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.tensors.view import describe
from ovdebug.text import counted, listing, visible
from ovdebug.traces.diff import rename
from ovdebug.traces.event import Event, Run
from ovdebug.traces.hooks import Selection
from ovdebug.traces.judging import is_logits, judge, last_token_alike, only_fed
from ovdebug.traces.patterns import Patterns
from ovdebug.traces.trace import Entry, Trace, as_trace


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


class CheckHook:
    """Compare each tensor with the one of the same step and name in a trace or a folder of reference files.

    `assign` is True, or patterns of the tensors that get the reference's values after the comparison. `report` gets
    each mismatch. The hook is true when something was compared and everything matched.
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
        report: Callable[[Checked], object] | None = print,
    ) -> None:
        self.reference = as_trace(reference)
        if self.reference.statistics_only:
            raise OvdebugError(
                f"{self.reference.folder} holds statistics and no values. Record this run too, and compare the traces."
            )
        self.results: list[Checked] = []
        # Tensors that the reference lacks, and the step from which the runs were fed different tokens.
        self.unchecked: dict[str, int] = {}
        self.parted_at: int | None = None
        self._selection = Selection(only)
        self._assigned = Selection(None if assign is True else assign or ())
        self._rtol, self._atol, self._names, self._report = rtol, atol, names or {}, report
        # A file of one tensor stands for the tensor of its name or, failing that, for the model's last output.
        held = self.reference.names() if self.reference.folder.is_file() else []
        self._lone = held[0] if len(held) == 1 else None
        self._run: Run | None = None
        self._parted: dict[str, int] = {}

    @property
    def mismatches(self) -> list[Checked]:
        return [result for result in self.results if not result.comparison]

    def __bool__(self) -> bool:
        return bool(self.results) and not self.mismatches and self.parted_at is None

    def __str__(self) -> str:
        assigned = sum(result.assigned for result in self.results)
        parts = [f"{len(self.mismatches)} of {counted(len(self.results), 'tensor')} differ from the reference"]
        if assigned:
            parts.append(f"{assigned} assigned")
        if self.parted_at is not None:
            parts.append(f"nothing compared from step {self.parted_at} on, where the runs were fed different tokens")
        if self.unchecked:
            count = counted(sum(self.unchecked.values()), "tensor")
            parts.append(f"no reference for {count} ({listing(list(self.unchecked), 3)})")
        if self.mismatches and not self.reference.recorded:
            parts += self.reference.run.notes
        return "; ".join(parts)

    def __call__(self, event: Event) -> None:
        if event.run is not self._run:
            self._start(event.run)
        suffix = event.rows.suffix
        if suffix in self._parted:
            return
        entry = self.reference.find(event.step, rename(event.key, self._names))
        if entry is None and self._lone and event.ends_step:
            entry = self.reference.find(event.step, self._lone)
        if event.name != "input_ids" and self._fed_otherwise(event):
            self._part(event)
        elif self._selection.wants(event) and event.array.size:
            if entry is None:
                self.unchecked[event.key] = self.unchecked.get(event.key, 0) + 1
            else:
                self._check(event, entry)
        if event.name == "input_ids" and entry is not None:
            expected = entry.open(event.view).view
            if expected.shape != event.array.shape or (expected.array() != event.array).any():
                self._part(event)

    def finish(self) -> None:
        """Refuse to have passed on nothing."""
        self._selection.require_match()
        trivial = only_fed(result.name for result in self.results) and not self.mismatches
        if trivial and self.parted_at is None and (not self.results or not only_fed(self.unchecked)):
            held = listing(self.reference.names(self.reference.steps[0]))
            raise OvdebugError(
                f"Nothing was compared{' but the ids fed' if self.results else ''}: "
                f"{self.reference.folder} holds {held} at step {self.reference.steps[0]}, "
                f"but the run gave {listing(list(self.unchecked)) or 'no tensors'}. Check the names and the steps."
            )
        if self.parted_at is None:
            self._assigned.require_match()

    def _start(self, run: Run) -> None:
        self._run, self._parted = run, {}
        if self.reference.runs > 1 and run.number < self.reference.runs:
            self.reference = Trace(self.reference.folder, run.number)

    def _fed_otherwise(self, event: Event) -> bool:
        sequences = self.reference.run.sequences
        if event.token_ids is None or event.sequence is None or event.sequence >= len(sequences):
            return False
        if event.rows.beam is not None or event.step > len(sequences[event.sequence].tokens):
            return False
        known = sequences[event.sequence]
        expected = known.tokens[event.step - 1 : event.step] if event.step else known.prompt_ids
        return bool(expected) and list(event.token_ids) != expected[-len(event.token_ids) :]

    def _part(self, event: Event) -> None:
        self._parted[event.rows.suffix] = event.step
        self.parted_at = min(event.step, event.step if self.parted_at is None else self.parted_at)

    def _check(self, event: Event, entry: Entry) -> None:
        actual, stored = event.view, entry.open(event.view)
        if is_logits(event.name):
            actual, expected = last_token_alike(actual, stored.view)
            stored = replace(stored, view=expected)
        if actual.size != stored.view.size and not stored.has_shape:
            raise OvdebugError(
                f"{entry.name} of step {event.step} in {self.reference.folder} holds {stored.view.size} values, but "
                f"the tensor {describe(actual.element, actual.shape)} has {actual.size}. Save the reference again."
            )
        self._lone = None
        result = judge(actual, stored, whole_run=self.reference.whole_run, rtol=self._rtol, atol=self._atol)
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
