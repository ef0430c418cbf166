"""One process's part of a case, while it is written."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from ovdebug.cases.endings import stop_watching
from ovdebug.cases.folder import BUILD, NUMBERED, CaseWriter, Entry, Seal
from ovdebug.errors import OvdebugError, native_reason
from ovdebug.runners.environment import describe_environment
from ovdebug.runners.unheard import unheard
from ovdebug.tokens.clock import now


class Recording:
    """The folder is opened with the first entry. Without a way to open one, nothing is written."""

    def __init__(self, open_writer: Callable[[], CaseWriter] | None = None) -> None:
        self._open_writer, self._lock = open_writer, threading.RLock()
        self._opened: tuple[CaseWriter, Seal] | None = None
        self._built = 0
        # What has been written whole, and why that is not all.
        self.pipelines = self.calls = 0
        self.failure: str | None = None

    @property
    def is_on(self) -> bool:
        return self._open_writer is not None

    def open(self) -> CaseWriter:
        with self._lock:
            if self._opened is None:
                assert self._open_writer is not None
                self._opened = (writer := self._open_writer()), Seal(writer.folder)
            return self._opened[0]

    def close(self) -> None:
        self._open_writer = None
        if self._opened:
            (writer, seal), is_noted = self._opened, False
            with suppress(OvdebugError):  # A full disk is not the script's failure.
                writer.note(entries=writer.count, failure=self.failure)
                is_noted = True
            seal.close(is_noted)
            writer.close()
            stop_watching(writer.folder)

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """What ovdebug does itself is not heard, and its failure does not become the script's."""
        try:
            with unheard():
                yield
        except Exception as error:
            if self.failure is None and self.is_on:
                cause = error if isinstance(error, OvdebugError) else f"{type(error).__name__}: {native_reason(error)}."
                self.failure = str(cause)
                with suppress(OvdebugError):
                    writer = self.open()
                    assert self._opened is not None
                    self._opened[1].tear()
                    writer.note(failure=self.failure)
                with suppress(OSError):
                    print(f"ovdebug: the case is incomplete. {cause}", file=sys.stderr)

    def new_pipeline(self) -> int:
        with self._lock:
            if self.is_on and not self._built:
                self.open().note(machine=asdict(describe_environment(with_genai=False)))
            self._built += 1
            return self._built - 1

    def write(self, entry: Entry, number: int | None = None) -> int | None:
        """Add nothing after a loss: the calls behind a gap would be replayed with another history."""
        if not self.is_on or (number is None and self.failure):
            return None
        return self.open().write(entry, number)

    def write_whole(self, entry: Entry, number: int | None = None) -> int | None:
        """Write an entry for the last time, and count it."""
        if (number := self.write(entry, number)) is not None:
            with self._lock:
                self.pipelines += entry.method == BUILD
                self.calls += entry.method.startswith(NUMBERED)
        return number

    def append(self, number: int | None, item: dict[str, Any]) -> None:
        if self.is_on and number is not None and not self.failure:
            self.open().append(number, item)

    def around(
        self, entry: Entry, work: Callable[[], Any], complete: Callable[[Entry, Any], Entry] = lambda entry, _: entry
    ) -> tuple[int | None, Any]:
        """Do the script's work between two writes of its entry. `complete` adds the result, or None, to the second."""
        number, result = None, None
        with self.own_work():
            number = self.write(entry)
        entry = replace(entry, clock=entry.clock and now(), finished=True)  # The write took time.
        try:
            result = work()
        except BaseException as error:
            entry = failed(entry, error)
            raise
        finally:
            with self.own_work():
                self.write_whole(complete(entry, result), number)
        return number, result


def failed(entry: Entry, error: BaseException) -> Entry:
    finished, refused = isinstance(error, Exception), isinstance(error, TypeError)
    return replace(entry, error=error_text(error), finished=finished, refused=refused)


def error_text(error: BaseException) -> str:
    # A refusal ends with the arguments' values, secrets among them.
    return f"{type(error).__name__}: {native_reason(error).partition('Invoked with')[0].strip()[:300]}"
