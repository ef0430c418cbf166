"""What a worker keeps between jobs: its exports, and one build."""

import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ovdebug.experiments.documents import digest
from ovdebug.models.exports import Export, find_export
from ovdebug.runners.pipelines.dropout import with_fixed_dropout
from ovdebug.traces.event import Event, Hook

Built = TypeVar("Built")


class Bench:
    """Every job gets it first. `reached` is told the call and the step that a job is at, in case it dies there.

    `advance` is told the share of the job that is done, or of a part of it that it names.
    """

    def __init__(
        self,
        scratch: Path,
        reached: Callable[[int, int], object],
        advance: Callable[..., object],
        kept: Sequence[Any] = (),
    ) -> None:
        self.scratch, self.reached, self.advance, self.kept = scratch, reached, advance, kept
        # Where the events of the held build go during a job.
        self.hooks: list[Hook] = []
        # The seconds that builds have taken.
        self.building = 0.0
        self._exports: dict[str, Export] = {}
        # Each with the digest of its key, by whether it stands beside the other.
        self._held: dict[bool, tuple[str, Any]] = {}

    def export(self, model: str) -> Export:
        if model not in self._exports:
            self._exports[model] = with_fixed_dropout(find_export(Path(model)), self.scratch)
        return self._exports[model]

    def hold(self, key: object, build: Callable[[], Built], beside: bool = False) -> Built:
        """Return the build of this key, freeing any other first. One that is made `beside` another leaves that."""
        if self._held.get(beside, [None])[0] != (name := digest(key)):
            self._held.pop(beside, None) if beside else self.release()
            start = time.monotonic()
            self._held[beside] = name, build()
            self.building += time.monotonic() - start
        return self._held[beside][1]

    def release(self) -> None:
        self._held.clear()
        gc.collect()

    def relay(self, event: Event) -> None:
        for hook in self.hooks:
            hook(event)


def free(bench: Bench) -> None:
    """The job that frees the held build."""
    bench.release()
