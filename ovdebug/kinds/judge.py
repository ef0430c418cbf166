"""How any kind's calls are made, and held against its baseline: the same model with every optional feature off."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Protocol

from ovdebug.cases.folder import Entry
from ovdebug.checks.causes import Cause, Origin
from ovdebug.checks.coverage import Coverage
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.experiments.documents import digest
from ovdebug.kinds.symptoms import Broken, Symptom
from ovdebug.models.exports import Export

BACKEND = "ATTENTION_BACKEND"
EARLIER_CALLS, EARLIER_CALL = "earlier calls", "an earlier call"
SDPA = {BACKEND: "SDPA", "scheduler_config": None}


class Answered(Protocol):
    """One request with its result. `call` counts the calls that give one, `place` all, and `row` those of a batch."""

    @property
    def call(self) -> int: ...

    @property
    def place(self) -> int: ...

    @property
    def row(self) -> int: ...

    @property
    def rows(self) -> int: ...

    @property
    def in_chat(self) -> bool:
        """Whether earlier results are part of its input."""

    @property
    def is_sampled(self) -> bool: ...

    @property
    def is_empty(self) -> bool:
        """Whether it returned nothing, although the script did not stop it."""


@dataclass(frozen=True)
class Attempt:
    """A workload that is split at the call in question. `row` is the sequence in question."""

    setup: Setup
    before: tuple[Call, ...]
    call: Call
    after: tuple[Call, ...]
    row: int

    @classmethod
    def of(cls, setup: Setup, workload: Workload, place: int, row: int) -> "Attempt":
        calls = workload.calls
        # A request that was added runs beside those that come later.
        after = calls[place + 1 :] if calls[place].method == "add_request" else ()
        return cls(setup, calls[:place], calls[place], after, row)

    @classmethod
    def of_a_build(cls, setup: Setup) -> "Attempt":
        """Return one of which only the setup is in question."""
        return cls(setup, (), Call("generate"), (), 0)

    @property
    def workload(self) -> Workload:
        return Workload((*self.before, self.call, *self.after))

    @property
    def digest(self) -> str:
        return digest(self)

    @property
    def earlier(self) -> list[int]:
        """The places of the earlier calls that gave a result."""
        return Workload(self.before).asking

    def keeping(self, place: int) -> "Attempt":
        """Return it without its other requests, except the one at this place."""
        others = {*self.earlier} - {place}
        kept = [x for at, x in enumerate(self.before) if at not in others and x.method not in ("stop", "cancel")]
        return replace(self, before=tuple(kept), after=())

    def with_properties(self, **properties: Any) -> "Attempt":
        return replace(self, setup=self.setup.changed(**properties))

    def with_calls(self, change: Callable[[Call], Call]) -> "Attempt":
        before, after = (tuple(map(change, calls)) for calls in (self.before, self.after))
        return replace(self, before=before, call=change(self.call), after=after)


@dataclass(frozen=True)
class Feature:
    """One way in which a call differs from the baseline's. `setting` is its name in GenAI, and `phrase` in a sentence.

    Of those that a fault needs, the lowest `cost` is the workaround to try first.
    """

    setting: str | None
    phrase: str
    undo: Callable[[Attempt], Attempt]
    fix: dict[str, Any] | None
    _: KW_ONLY
    cost: int
    cause: Cause = "pipeline"
    origin: Origin | None = "genai"
    # Whether it bounds how much a request may hold.
    is_room: bool = False
    # Whether undoing it may bring a fault of its own, so that it is tried alone and only as a cure.
    is_trade: bool = False
    # Whether it is of the request itself, so that undoing it is no workaround.
    is_condition: bool = False

    @classmethod
    def of_properties(cls, phrase: str, changes: dict[str, Any], **more: Any) -> "Feature":
        """Return one that is undone by passing these properties. None leaves one out."""
        fix = {"properties": changes}
        return cls(next(iter(changes)), phrase, lambda one: one.with_properties(**changes), fix, **more)


class CallJudge(Protocol):
    """Each kind takes back the requests that its own `make` gave."""

    @property
    def export(self) -> Export: ...

    def make(self, doing: str, setup: Setup, workload: Workload, attempt: int = 0) -> Sequence[Answered]:
        """Make the calls in a new pipeline. Another `attempt` runs again."""

    def unanswered(self, setup: Setup, workload: Workload, call: int) -> tuple[Attempt, Answered]:
        """Return the request in which the process dies."""

    def comparable(self, setup: Setup, workload: Workload, asked: Any) -> tuple[Setup, Workload, list[Coverage]]:
        """Return the setup without what is lossy by design, the calls without sampling, and what that covers."""

    def symptom(self, request: Any) -> Symptom | None: ...

    def outside_the_chat(self, asked: Any) -> tuple[Attempt, Answered] | None:
        """Return a further run to judge, where a chat hides a part of the result."""

    def features(self, attempt: Attempt, request: Any, crashed: bool) -> Iterator[Feature]:
        """Yield them in the order in which they are taken away: what holds others up comes after those."""

    def in_f32(self, attempt: Attempt) -> "tuple[CallJudge, Attempt] | None":
        """Return the same with nothing rounded or quantised, if the device can do that."""

    def on_its_device(self, setup: Setup) -> "CallJudge":
        """Return the judge of a setup that may have been moved to another device."""

    def against_script(self, entry: Entry, asked: Any, types: Sequence[str]) -> Symptom | None:
        """Compare a replay with what the script got, on a machine that computes in these types."""

    def delivered(self, entry: Entry, asked: Any) -> Iterator[Broken | Coverage]:
        """Hold what else the script got, such as its streamer's text, against its own result."""

    def time(self, setup: Setup, workload: Workload, attempt: int) -> list[float]:
        """Return the seconds that a few runs of the calls take."""


def of_cache_dir(setup: Setup) -> Iterator[Feature]:
    if cache := setup.properties.get("CACHE_DIR"):
        phrase = f"the compiled model in CACHE_DIR ({cache})"
        yield Feature.of_properties(phrase, {"CACHE_DIR": None}, cost=0, cause="runtime-setting", origin="plugin")


def paged_attention() -> Feature:
    return Feature.of_properties("paged attention", SDPA, cost=4, cause="state", origin="plugin")


def earlier_calls(undo: Callable[[Attempt], Attempt]) -> Feature:
    return Feature(EARLIER_CALLS, EARLIER_CALL, undo, {"fresh_pipeline": True}, cost=5, cause="state")
