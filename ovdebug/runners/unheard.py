"""What ovdebug or a hook does for itself, inside a program that is being watched or captured, is not part of that."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


def is_busy() -> bool:
    return getattr(_thread, "busy", False)


@contextmanager
def unheard() -> Iterator[None]:
    earlier, _thread.busy = is_busy(), True
    try:
        yield
    finally:
        _thread.busy = earlier
