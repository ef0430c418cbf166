"""What is diagnosed: a setup, a workload, and what was observed of them."""

from dataclasses import dataclass, replace
from pathlib import Path

from ovdebug.cases.folder import Entry
from ovdebug.cases.keywords import IgnoredKeyword
from ovdebug.experiments.data import Setup, Workload


@dataclass(frozen=True)
class Observed:
    """What a script got. `entries` has one for each call that gives a result."""

    case: Path
    entries: tuple[Entry, ...]
    built: Entry | None
    # Whether the replay is the script's run with nothing changed, and the precisions that that run had.
    is_exact: bool
    types: tuple[str, ...]
    # What the script used and the replay lacks.
    omitted: tuple[str, ...]
    ignored: tuple[IgnoredKeyword, ...]
    # The calls without a result that raised.
    raised: tuple[Entry, ...]


@dataclass(frozen=True)
class Subject:
    """`numbers` has the number by which the user knows each call that gives a result. A call may be made twice."""

    name: str
    setup: Setup
    workload: Workload
    numbers: tuple[int, ...]
    observed: Observed | None = None
    # The one call to judge.
    only: int | None = None
    # The original model, where the name tells it.
    source: str | None = None
    # The prompt lengths to stretch the one prompt to.
    sweep: tuple[int, ...] = ()

    def wants(self, call: int) -> bool:
        return self.only in (None, self.numbers[call])

    def call_in_case(self, call: int) -> int | None:
        return self.numbers[call] if self.observed and call < len(self.numbers) else None

    def with_model(self, model: Path) -> "Subject":
        """Return the same calls of another model, of which nothing was observed."""
        observed = self.observed and replace(self.observed, is_exact=False)
        return replace(self, setup=replace(self.setup, model=str(model)), observed=observed)
