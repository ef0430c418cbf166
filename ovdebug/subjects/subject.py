"""What is diagnosed: a setup, a workload, and what was observed of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovdebug.cases.folder import Entry
from ovdebug.cases.keywords import IgnoredKeyword
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.subjects.replies import Looped, Pasted
from ovdebug.tokens.chat import Chat


@dataclass(frozen=True)
class Observed:
    """What a script got. `entries` has one for each call that gives a result."""

    case: Path | None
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
    # The outputs that it read too late.
    overwritten: tuple[Entry, ...] = ()
    # Each call's reply, where GenAI did not make those, and the steps of GenAI's that they did without.
    replies: tuple[Pasted | Looped, ...] = ()
    unused: frozenset[str] = frozenset()

    @property
    def has_ended_well(self) -> bool:
        every = (*filter(None, [self.built]), *self.entries)
        return all(one.finished and not (one.error or one.ending) for one in every)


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
    original: str | None = None
    # The prompt lengths to stretch the one prompt to.
    sweep: tuple[int, ...] = ()

    def wants(self, call: int) -> bool:
        return self.only in (None, self.numbers[call])

    def call_in_case(self, call: int) -> int | None:
        return self.numbers[call] if self.observed and call < len(self.numbers) else None

    def with_model(self, model: Path) -> "Subject":
        """Return the same calls of another model, of which nothing was observed."""
        observed = self.observed and replace(self.observed, is_exact=False, replies=())
        return replace(self, setup=replace(self.setup, model=str(model)), observed=observed)


def asked_elsewhere(subject: Subject, calls: Sequence[tuple[int, Entry, Call, Pasted | Looped]]) -> Subject:
    """Return a subject with these replies, each with its number, its entry, and the call that asks GenAI the same."""
    assert subject.observed is not None
    numbers, entries, asked, replies = zip(*calls, strict=True)
    # With SDPA, a conversation leaves the pipeline in a chat.
    made = (x for one in asked for x in (one, Call("finish_chat"))[: 1 + isinstance(one.arguments["inputs"], Chat)])
    observed = replace(subject.observed, entries=entries, replies=replies)
    return replace(subject, workload=Workload((*made,)), numbers=numbers, observed=observed)
