"""`capture`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ovdebug.cases.folder import CaseWriter, Seal
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.traces.event import Hook


class Capture:
    """A case that is being written. `listen` needs GenAI, which is not imported before."""

    def __init__(self, writer: CaseWriter, taps: Sequence[str] = (), hooks: Sequence[Hook] = ()) -> None:
        self.writer, self._taps, self._hooks = writer, taps, hooks
        self._stack = ExitStack()
        self._seal = Seal(writer.folder)
        # What is on disk, and why that is not all.
        self.pipelines = self.calls = 0
        self.failure: str | None = None

    def listen(self) -> None:
        from ovdebug.cases.listening import Listener
        from ovdebug.cases.looking import Looking

        listener = Listener(self.writer, self._seal, Looking(self._taps, self._hooks) if self._hooks else None)

        def count() -> None:
            self.pipelines, self.calls, self.failure = listener.pipelines, listener.calls, listener.failure

        self._stack.callback(count)
        self._stack.enter_context(listener.attached())

    def close(self) -> None:
        self._stack.close()
        is_noted = False
        with suppress(OvdebugError):  # A full disk is not the script's failure.
            self.writer.note(entries=self.writer.count, failure=self.failure)
            is_noted = True
        self._seal.close(is_noted)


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
