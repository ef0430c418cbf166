"""Turning a model's values into events, and noticing the taps that show nothing."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from ovdebug.errors import OvdebugWarning
from ovdebug.graph.layers import Point
from ovdebug.text import listing
from ovdebug.traces.event import Event, Hook, Kind, Rows, Run, emit

_ONE_SEQUENCE = Rows()


class Emitter:
    """Emits the events of one model. Its owner keeps `run` and `step` current."""

    def __init__(self, hooks: Sequence[Hook], run: Run, model: str | None = None) -> None:
        self.hooks, self.run, self.model = hooks, run, model
        self.step = 0
        self.refusal: str | None = None
        self.assigned = False
        self.nan_in_padding = 0
        self._fired: set[str] = set()
        self._empty: set[str] = set()
        self._warned: set[str] = set()

    def send(
        self, kind: Kind, name: str, array: np.ndarray, rows: Rows = _ONE_SEQUENCE, *, ends_step: bool = False
    ) -> np.ndarray | None:
        """Emit one event, which takes the array over. Return the values that a hook assigned, if any."""
        if not self.hooks:
            return None
        event = Event(kind, name, self.step, array, self.run, rows, self.model, ends_step, None, self.refusal)
        event.nan_in_padding = self.nan_in_padding
        if not emit(self.hooks, event):
            return None
        self.assigned = True
        return event.array

    def send_point(self, point: Point, array: np.ndarray, rows: Rows = _ONE_SEQUENCE) -> np.ndarray | None:
        """Emit a value under each of its names. Each name sees what was assigned under the one before."""
        if not array.size:
            self._empty.update(layer.name for layer in point.layers)
            return None
        changed = None
        for layer in point.layers:
            self._fired.add(layer.name)
            if (values := self.send(layer.kind, layer.name, array, rows)) is not None:
                array = changed = values
        return changed

    def report_silent(self, points: Iterable[Point]) -> None:
        """Warn of the taps that have given no values, so that their silence is not taken for health."""
        silent = [layer.name for point in points for layer in point.layers if layer.name not in self._fired]
        if empty := [name for name in silent if name in self._empty]:
            self.warn(f"These taps gave only empty tensors: {listing(empty)}.")
        if unfired := [name for name in silent if name not in self._empty]:
            self.warn(f"These taps never fired, so nothing is known of them: {listing(unfired)}.")

    def warn(self, note: str, category: type[Warning] = OvdebugWarning) -> None:
        """Record a note with the run, and warn of it the first time."""
        if note not in self.run.notes:
            self.run.notes.append(note)
        if note not in self._warned:
            self._warned.add(note)
            warnings.warn(note, category, stacklevel=4)
