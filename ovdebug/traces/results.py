"""What comparing two traces gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ovdebug.checks.comparison import Comparison
from ovdebug.display import Displayed
from ovdebug.text import counted, listing, visible
from ovdebug.traces.coverage import shared_nans
from ovdebug.traces.trace import Trace


@dataclass(frozen=True, slots=True)
class Pair:
    """One tensor at one step. Logits add KL and top-1 agreement; the KV cache adds its error by head and position."""

    step: int
    name: str
    kind: str
    comparison: Comparison
    head_errors: np.ndarray | None = None
    position: int = 0
    # What the expected side calls it.
    partner: str = ""

    @property
    def kl(self) -> float | None:
        return self.comparison.kl

    @property
    def same_top1(self) -> bool | None:
        return self.comparison.same_top1

    @property
    def error(self) -> float:
        """The relative L2 error; infinite where the shapes differ, or one side alone is not finite."""
        result = self.comparison
        if not result and not (math.isfinite(result.max_abs) and result.problem is None):
            return math.inf
        return 0.0 if math.isnan(result.rel_l2) else result.rel_l2


@dataclass(frozen=True, slots=True)
class Jump:
    """Where the error per token grows most, and the largest that any tensor had `before`."""

    step: int
    name: str
    before: float
    after: float

    def __str__(self) -> str:
        return f"jump: step {self.step} {visible(self.name)}: the error goes from {self.before:.2g} to {self.after:.2g}"


@dataclass(frozen=True, slots=True, repr=False)
class Diff(Displayed):
    """How two traces differ. True when every run matches, and `gaps` is empty or `partial` accepts them.

    Of several runs, the members are those of the first that differs, and `others` has the rest.
    """

    actual: Trace
    expected: Trace
    pairs: tuple[Pair, ...]
    # The first step that was not compared because the runs were fed different tokens.
    parted_at: int | None
    only_actual: tuple[str, ...]
    only_expected: tuple[str, ...]
    notes: tuple[str, ...]
    # What the two runs record otherwise, with the actual's value and the expected's.
    differences: dict[str, tuple[str, str]] = field(default_factory=dict, hash=False)
    # Where they took another token or returned another text.
    other_results: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()
    # What the precisions of the two runs allow, in words.
    limits: str | None = None
    partial: bool = False
    others: tuple["Diff", ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "match"

    @property
    def differs(self) -> bool:
        return bool(self.mismatches or self.other_results) or self.parted_at is not None

    @property
    def verdict(self) -> str:
        if self.differs:
            return "MISMATCH"
        return "match" if self.pairs and (self.partial or not self.gaps) else "INCOMPLETE"

    @property
    def jump(self) -> Jump | None:
        return find_jump(self.pairs) if self.actual.ordered or self.expected.ordered else None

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
        """What else differs, what was not compared, and why."""
        lines = [*self.other_results, *(f"!! {gap}" for gap in self.gaps), *self.notes]
        if self.parted_at == 0:
            lines.insert(0, "The prompts' ids differ, so those runs cannot be compared. Feed both the same ids.")
        elif self.parted_at is not None and not self.other_results:
            lines.insert(0, f"The runs took different tokens at step {self.parted_at - 1}.")
        if self.parted_at:
            lines.insert(max(len(self.other_results), 1), f"Comparing stops after step {self.parted_at - 1}.")
        for side, names in (("actual", self.only_actual), ("expected", self.only_expected)):
            if names and f"No partner, only in {side}: {listing(names)}" not in self.gaps:
                lines.append(f"Unpaired, only in {side}: {listing(names)}")
        if differing := [other.actual.run.number for other in self.others if other.differs]:
            lines.append(f"These runs differ too: {listing(differing)}")
        return lines

    @property
    def summary(self) -> str:
        runs = [self] if self.differs else [self, *self.others]
        pairs = [pair for run in runs for pair in run.pairs]
        counts = f"{counted(len({pair.name for pair in pairs}), 'name')} over "
        counts += counted(sum(len(run.steps) for run in runs), "step") + f" of {len(runs)} runs" * (len(runs) > 1)
        tensors = counted(len(pairs), "tensor")
        if not self.differs:
            said = f"{tensors} ({counts})" if self else f"not all was compared; no difference in {tensors} ({counts})"
        elif self.mismatches:
            said = f"{len(self.mismatches)} of {tensors} differ ({counts})"
        else:
            said = (
                "the runs returned different results"
                if self.parted_at is None
                else "the runs were fed different tokens"
            )
            said += f", after {tensors} agreed ({counts})" * bool(pairs)
        where = f"in run {self.actual.run.number}, " * (self.differs and bool(self.others))
        return ", ".join(filter(None, [f"{self.verdict}: {where}{said}", shared_nans(x.comparison for x in pairs)]))

    def __str__(self) -> str:
        lines = [self.summary, *differences_text(self.differences)]
        if first := next(iter(self.mismatches), None):
            lines.append(f"first: step {first.step} {visible(first.name)}: {first.comparison.summary}")
        elif self.limits and self.pairs:
            lines.append(f"limits: {self.limits}")
        if jump := self.jump:
            lines.append(str(jump))
        if self.mean_kl is not None:
            lines.append(f"logits: mean KL {self.mean_kl:.3g}, top-1 agreement {self.top1_agreement:.0%}")
        return "\n  ".join(lines + self.remarks)

    __repr__ = __str__


def differences_text(differences: dict[str, tuple[str, str]]) -> list[str]:
    return [visible(f"setup: {key} is {ours}, against {theirs}") for key, (ours, theirs) in differences.items()]


def find_jump(pairs: Sequence[Pair]) -> Jump | None:
    """Of the steps that have a mismatch, return the mismatch whose error grows most against all that came before.

    Growth among errors that stay under a tenth of the largest does not count, and nor does less than a doubling.
    """
    steps = {pair.step for pair in pairs if not pair.comparison}
    chosen = [pair for pair in pairs if pair.step in steps and pair.kind != "input" and not pair.comparison.problem]
    errors = [pair.error if pair.comparison.token_error is None else pair.comparison.token_error for pair in chosen]
    floor = max(filter(math.isfinite, errors), default=0.0) / 10
    best, found, before = 2.0, None, 0.0
    for pair, error in zip(chosen, errors, strict=True) if len({pair.name for pair in chosen}) > 1 else ():
        if error == math.inf:
            return found or Jump(pair.step, pair.name, before, error)
        if floor and not pair.comparison and (growth := (error + floor) / (before + floor)) > best:
            best, found = growth, Jump(pair.step, pair.name, before, error)
        before = max(before, error)
    return found
