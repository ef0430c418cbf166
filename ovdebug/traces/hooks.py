"""Hooks that print, save a folder of references, and stop on NaN or Inf."""

import re
from pathlib import Path
from typing import TextIO

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.formats.folders import step_file
from ovdebug.formats.registry import WRITERS, save
from ovdebug.tensors.preview import text_preview
from ovdebug.tensors.statistics import measure
from ovdebug.text import nearest, print_text, visible
from ovdebug.traces.event import Event
from ovdebug.traces.patterns import Patterns, as_patterns, matches


class Selection:
    """The events that a hook was asked for, by name. Without patterns, all of them."""

    def __init__(self, only: Patterns | None) -> None:
        self._patterns = None if only is None else as_patterns(only)
        self._seen: dict[str, bool] = {}

    def wants(self, event: Event) -> bool:
        if self._patterns is None:
            return True
        if event.key not in self._seen:
            self._seen[event.key] = matches(event.name, self._patterns) or matches(event.key, self._patterns)
        return self._seen[event.key]

    def require_match(self) -> None:
        if self._patterns and not any(self._seen.values()):
            wanted = ", ".join(map(repr, self._patterns))
            raise OvdebugError(f"No tensor matched {wanted}. Closest: {nearest(self._patterns[0], self._seen)}.")


class PrintHook:
    """Print a preview of each tensor, or with `values=False` only its summary line."""

    def __init__(self, only: Patterns | None = None, *, values: bool = True, file: TextIO | None = None) -> None:
        self._selection = Selection(only)
        self._values, self._file = values, file

    def __call__(self, event: Event) -> None:
        if self._selection.wants(event):
            shown = text_preview(event.view, f"step {event.step} {event.kind} {event.key}")
            print_text(shown if self._values else shown.summary, self._file)

    def finish(self) -> None:
        self._selection.require_match()


class SaveHook:
    """Save each tensor as `folder/step0000/NAME.npy`, which `CheckHook` and GenAI's C++ helpers read."""

    def __init__(
        self, folder: StrPath, only: Patterns | None = None, *, suffix: str = ".npy", overwrite: bool = False
    ) -> None:
        self.folder = Path(folder)
        self.saved = 0
        self._selection = Selection(only)
        self._suffix = suffix
        if suffix not in WRITERS:
            raise OvdebugError(f"Cannot save {suffix!r} files. Use one of {', '.join(WRITERS)}.")
        # Steps left from a longer run would pass for this run's.
        earlier = [*self.folder.glob("step[0-9]*/*"), *self.folder.glob("run[0-9]*/step[0-9]*/*")]
        self._stale = [path for path in earlier if path.suffix in WRITERS]
        if self._stale and not overwrite:
            raise OvdebugError(f"{folder} already holds saved steps. Choose another folder, or ask to overwrite it.")
        for path in self._stale:
            is_in_a_step = re.fullmatch(r"(run\d+/)?step\d{4,}", path.parent.relative_to(self.folder).as_posix())
            if not is_in_a_step or path.suffix != suffix:
                raise OvdebugError(f"{path} is not a saved step, so it is not overwritten. Choose another folder.")

    def __call__(self, event: Event) -> None:
        if self._selection.wants(event):
            while self._stale:
                self._stale.pop().unlink(missing_ok=True)
            save(step_file(self.folder, event.run.number, event.step, event.key, self._suffix), event.view)
            self.saved += 1

    def finish(self) -> None:
        self._selection.require_match()


class NonFiniteError(FloatingPointError):
    """`StopOnNan` met a NaN or an Inf. `event` holds the tensor."""

    def __init__(self, message: str, event: Event) -> None:
        super().__init__(message)
        self.event = event


class StopOnNan:
    """Raise `NonFiniteError` at the first NaN or Inf. The -Inf that an attention mask holds by design is let pass."""

    def __init__(self, only: Patterns | None = None) -> None:
        self._selection = Selection(only)

    def __call__(self, event: Event) -> None:
        if event.view.element.kind != "float" or not self._selection.wants(event):
            return
        bad = ~np.isfinite(event.array)
        if "mask" in event.name.lower() and event.array.ndim:
            masked = event.array == -np.inf
            bad &= ~masked | masked.all(axis=-1, keepdims=True)
        if bad.any():
            where = [int(i) for i in np.unravel_index(bad.argmax(), bad.shape)]
            counts = " and ".join(measure(event.view).alarms)
            message = f"step {event.step} {event.kind} {visible(event.key)} has {counts}, the first at {where}"
            raise NonFiniteError(message, event)
        if event.nan_in_padding:
            tensor = f"step {event.step} {event.kind} {visible(event.key)}"
            raise NonFiniteError(f"{tensor} has {event.nan_in_padding} NaN in the padding of its batch", event)

    def finish(self) -> None:
        self._selection.require_match()
