"""Ctrl-C and SIGTERM end a command through an exception, so that it cleans up. Only the main thread gets them."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

# Time for the main thread to leave the code that dropped a signal.
_RETRY_SECONDS = 0.1


class Terminated(SystemExit):
    """The process got SIGTERM."""


@contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Make SIGTERM an exception, unless the program has its own plan for it."""

    def terminate(number: int, _: Any) -> NoReturn:
        raise Terminated(128 + number)

    with ExitStack() as stack:
        if _is_main() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


@contextmanager
def repeating_dropped_signals() -> Iterator[None]:
    """Python drops an exception that arises in a finalizer or a collector's callback. Send its signal again."""
    earlier, timers = sys.unraisablehook, list[threading.Timer]()

    def notice(dropped: Any) -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt | Terminated):
            number = signal.SIGTERM if isinstance(dropped.exc_value, Terminated) else signal.SIGINT
            (timer := threading.Timer(_RETRY_SECONDS, _send, [number])).start()
            timers.append(timer)
        else:
            earlier(dropped)

    with ExitStack() as stack:
        if _is_main():
            stack.callback(setattr, sys, "unraisablehook", earlier)
            sys.unraisablehook = notice
        try:
            yield
        finally:
            for timer in timers:  # The block must not end as if nothing had come.
                timer.join()


def uninterrupted(work: Callable[[], object]) -> None:
    """Do a short clean-up to its end. A signal that comes meanwhile takes effect afterwards."""
    came: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            if _is_main() and callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda which, _: came.append(which))
        work()
    if came:
        signal.raise_signal(came[0])


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _send(number: int) -> None:
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:  # Only a signal to the thread itself wakes it from a wait.
        signal.pthread_kill(threading.main_thread().ident or 0, number)
