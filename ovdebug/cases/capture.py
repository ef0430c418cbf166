"""`capture`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ovdebug.cases.folder import CaseWriter
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.traces.event import Hook


class Capture:
    """A case that is being written. `listen` needs GenAI, which is not imported before."""

    def __init__(self, writer: CaseWriter, taps: Sequence[str] = (), hooks: Sequence[Hook] = ()) -> None:
        self.writer, self._taps, self._hooks = writer, taps, hooks
        self._stack = ExitStack()
        self.pipelines = self.calls = 0

    def listen(self) -> None:
        from ovdebug.cases.listening import Listener
        from ovdebug.cases.looking import Looking

        listener = Listener(self.writer, Looking(self._taps, self._hooks) if self._hooks else None)
        self._stack.enter_context(listener.attached())

        def count() -> None:
            self.pipelines, self.calls = listener.built, listener.calls

        self._stack.callback(count)

    def close(self) -> None:
        with suppress(OvdebugError):  # A full disk has been reported, and is not the script's failure.
            self._stack.close()
            self.writer.note(entries=self.writer.count)


@contextmanager
def capture(folder: StrPath) -> Iterator[None]:
    """Write every GenAI pipeline that the block builds, and every call with its result, to a new folder.

    `diagnose(folder)` then finds the first call that is wrong. The case holds the prompts and replies, and no weights.
    """
    case = Capture(CaseWriter(Path(folder)))
    try:
        case.listen()
        yield
    finally:
        case.close()
