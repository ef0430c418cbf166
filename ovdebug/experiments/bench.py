"""What a worker keeps between jobs: its exports, and one build."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ovdebug.experiments.documents import digest
from ovdebug.models.exports import Export, find_export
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
        self._exports: dict[str, Export] = {}
        self._held: tuple[str, Any] | None = None

    def export(self, model: str) -> Export:
        if model not in self._exports:
            self._exports[model] = find_export(Path(model))
        return self._exports[model]

    def hold(self, key: object, build: Callable[[], Built]) -> Built:
        """Return the build of this key, freeing any other first."""
        name = digest(key)
        if self._held is None or self._held[0] != name:
            self.release()
            self._held = name, build()
        return self._held[1]

    def release(self) -> None:
        self._held = None
        gc.collect()

    def relay(self, event: Event) -> None:
        for hook in self.hooks:
            hook(event)


def free(bench: Bench) -> None:
    """The job that frees the held build."""
    bench.release()
