"""`capture`."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ovdebug.cases import children
from ovdebug.cases.folder import CaseWriter
from ovdebug.cases.recording import Recording
from ovdebug.files import StrPath
from ovdebug.imports import AfterImport
from ovdebug.traces.event import Hook

if TYPE_CHECKING:
    from ovdebug.cases.compiled import CompiledModels


class Capture:
    """A process's listeners, each of which starts when the program imports its library.

    They write to `recording`, and remember what was built before that one began.
    """

    # The one that stays in a notebook, between the cells that are captured.
    resident: ClassVar["Capture | None"] = None

    def __init__(self, taps: Sequence[str] = (), hooks: Sequence[Hook] = ()) -> None:
        self.recording, self.taps, self.hooks = Recording(), taps, hooks
        self._stack = ExitStack()
        self._write_held_back: Callable[[], None] = lambda: None
        actions = {
            "openvino": lambda _: self._stack.enter_context(self._models.attached()),
            "openvino_genai": lambda _: self._listen_to_genai(),
            "optimum.intel.openvino": lambda _: self._listen_to_optimum(),
        }
        for name, action in actions.items():
            self._stack.callback(AfterImport(name, action).cancel)
        _live.add(self)

    @contextmanager
    def into(self, writer: CaseWriter) -> Iterator[Recording]:
        """Record the block, and the processes that it starts."""
        earlier, recording = self.recording, Recording(lambda: writer)
        recording.open()
        self.recording = recording
        try:
            with children.followed(writer.folder):
                yield recording
        finally:
            self.finish()  # In a forked process, that is another recording.
            self.recording = earlier

    def finish(self) -> None:
        self._write_held_back()
        if "_models" in vars(self):
            self._models.inferences.views.finish()
        self.recording.close()

    def close(self) -> None:
        _live.discard(self)
        self._stack.close()

    @cached_property
    def _models(self) -> "CompiledModels":
        from ovdebug.cases.compiled import CompiledModels

        return CompiledModels(lambda: self.recording, self.taps, self.hooks)

    def _listen_to_genai(self) -> None:
        from ovdebug.cases.listening import Listener
        from ovdebug.cases.looking import Looking

        listener = Listener(lambda: self.recording, Looking(self.taps, self.hooks) if self.hooks else None)
        self._write_held_back = listener.save_handles
        self._stack.enter_context(listener.attached())

    def _listen_to_optimum(self) -> None:
        from ovdebug.cases.generating import GenerateListener

        self._stack.enter_context(GenerateListener(lambda: self.recording, self._models.inferences).attached())


_live: "weakref.WeakSet[Capture]" = weakref.WeakSet()


def _record_apart() -> None:
    """A forked process has its parent's listeners, and gets a folder of its own."""
    for one in _live:
        one.recording = children.own_recording() if one.recording.is_on else one.recording


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_apart)


@contextmanager
def capture(folder: StrPath) -> Iterator[None]:
    """Write what the block asks of GenAI, optimum-intel or any compiled model, and what it gets, to a new folder.

    `diagnose(folder)` then finds the first call that is wrong. The case holds the prompts and replies, and no weights.
    """
    writer = CaseWriter(Path(folder))
    listeners = Capture.resident or Capture()
    with listeners.into(writer):
        try:
            yield
        finally:
            if listeners is not Capture.resident:
                listeners.close()
