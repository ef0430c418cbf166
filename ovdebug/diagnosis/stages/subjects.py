"""One such pipeline with its calls: from a case, or from a model and its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ovdebug.cases.folder import Entry
from ovdebug.cases.screening import Replayable
from ovdebug.experiments.data import Call, Setup
from ovdebug.kinds.staged.data import Given
from ovdebug.kinds.staged.kind import Kind, gives_result
from ovdebug.kinds.staged.registry import KINDS
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES
from ovdebug.runners.pipelines.building import TWO_BACKENDS


@dataclass(frozen=True)
class StagedSubject:
    """Of a case, the calls that give a result have `numbers` and `captured` entries."""

    setup: Setup
    calls: tuple[Call, ...]
    numbers: tuple[int, ...] | None = None
    captured: tuple[Entry, ...] = ()
    built: Entry | None = None
    # Whether the replay is the script's run with nothing changed.
    is_exact: bool = False
    # The one call to judge.
    only: int | None = None
    # What the script used and the replay lacks.
    omitted: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        return KINDS[self.setup.kind]

    def number(self, index: int) -> int | None:
        return None if self.numbers is None else self.numbers[index]


def of_given(setup: Setup, given: Given) -> StagedSubject:
    calls = KINDS[setup.kind].ask(given)
    return StagedSubject(KINDS[setup.kind].prepared(setup, calls), tuple(calls))


def named(found: Replayable) -> Replayable:
    """Return a case's pipeline with its calls as its kind makes them, and without those that it cannot make."""
    kind, own = KINDS[found.setup.kind], replace(found, calls=[], numbers=[], captured=[])
    numbered = zip(found.numbers, found.captured, strict=True)
    for call in found.calls:
        number, entry = next(numbered) if gives_result(call) else (None, None)
        try:
            own.calls.append(kind.named(call))
        except (ValueError, TypeError, AttributeError) as error:
            own.omitted.append(f"{call.method if number is None else f'call {number}'} ({error})")
            continue
        if number is not None and entry is not None:
            own.numbers.append(number)
            own.captured.append(entry)
    own.setup = kind.prepared(own.setup, own.calls)
    return own


def baseline(setup: Setup) -> Setup:
    """Return the same pipeline on the CPU at full precision, under the installed release, with no cache or batch."""
    own = KINDS[setup.kind].plain_setup(setup).properties
    kept = {k: v for k, v in own.items() if k == "adapters" or (k.islower() and k not in PIPELINE_PROPERTIES)}
    backend = {"ATTENTION_BACKEND": "SDPA"} if setup.kind in TWO_BACKENDS else {}
    return Setup(setup.kind, setup.model, "CPU", kept | FULL_PRECISION | backend)


def said(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"no {key}" if value is None else f"{key}={value!s:.60}" for key, value in changes.items())
