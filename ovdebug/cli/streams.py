"""Standard streams whose reader may leave, as `head` does. The work goes on, and the exit status stays its own."""

import errno
import io
import os
import sys
from pathlib import Path
from typing import Any


class _Outlet(io.FileIO):
    """Writes to a descriptor until that fails, and from then on to nowhere."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Otherwise Python's last flush would fail as well, and replace the exit status with 120.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            # Windows reports a closed pipe as an invalid argument. A full disk is an error: someone wants that output.
            if not (isinstance(error, ConnectionError) or error.errno == errno.EINVAL):
                raise
            return super().write(data)


def outlive_readers() -> None:
    """Replace stdout and stderr, where they are no terminal, with streams that take a closed pipe for no error."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # The process was started without it.
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
        elif stream is getattr(sys, f"__{name}__") and not stream.isatty():
            setattr(sys, name, _over_an_outlet(stream))


def _over_an_outlet(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    stream.flush()
    outlet = _Outlet(stream.fileno(), "w", closefd=False)
    outlet.name = stream.name
    result = io.TextIOWrapper(
        outlet if stream.write_through else io.BufferedWriter(outlet),
        stream.encoding,
        stream.errors,
        line_buffering=bool(stream.line_buffering),
        write_through=stream.write_through,
    )
    result.mode = "w"  # type: ignore[misc]  # As on Python's own streams: a captured script may ask.
    return result
