"""The parent's end of one worker process."""

import json
import math
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdebug.errors import BuildFailed, OvdebugError
from ovdebug.experiments.documents import read_document, write_document
from ovdebug.experiments.worker import ours
from ovdebug.releases.processes import IN_UTF8, ending

# On Windows, Ctrl-C does not end a wait. It takes effect between two of them.
_WAIT_SECONDS = 0.2
# A call hangs once it is silent for so many seconds, and so many times longer than any build or step so far.
_HANG_SECONDS, _HANG_FACTOR = 20, 20
HANG = "a hang"


class WorkerDied(OvdebugError):
    """The worker ended in the middle of a job. `call` and `step` are None if it had not got past the build."""

    def __init__(self, doing: str, how: str, call: int | None, step: int | None, last_words: list[str]) -> None:
        self.doing, self.how, self.call, self.step, self.last_words = doing, how, call, step, last_words
        super().__init__(f"The worker died of {self.how}. It was at this: {doing}. `ovdebug diagnose` finds out more.")


class OutOfTime(BaseException):
    """A lab's deadline has passed. Like Ctrl-C, it is no outcome of the experiment that it ends."""


@dataclass
class Patience:
    """How long to wait for a worker: until a monotonic `deadline` and, if it `ends_hangs`, for a call's next step."""

    deadline: float = math.inf
    ends_hangs: bool = False
    longest_silence: float = 0.0
    # The seconds of all waiting that have gone into builds.
    building: float = 0.0

    @property
    def for_a_step(self) -> float:
        return max(_HANG_SECONDS, _HANG_FACTOR * self.longest_silence) if self.ends_hangs else math.inf


class Channel:
    """Starts a worker, which loads OpenVINO while the caller goes on."""

    def __init__(self, command: Sequence[str], scratch: Path, log: Path, confined: bool) -> None:
        self._job, self._log = scratch / "job.json", log
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                [*command, str(scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                encoding="utf-8",
                cwd=scratch if confined else None,
                env=os.environ | IN_UTF8 | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)),
            )
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(
        self, doing: str, order: list[Any], advance: Callable[[float, str], object], patience: Patience
    ) -> tuple[Any, list[str]]:
        """Return a job's result and its warnings. If the worker dies or a build fails, that is the result."""
        process = self._process
        assert process.stdin is not None
        write_document(self._job, order)
        with suppress(OSError):  # A worker that is dead already is found out below.
            print(json.dumps(str(self._job)), file=process.stdin, flush=True)
        reached = {"call": None, "step": None}
        while line := self._next_line(patience, math.inf if reached["call"] is None else patience.for_a_step):
            message = json.loads(line)
            if "done" in message:
                patience.building += message["building"]
                result = read_document(path := self._job.with_name("result.json"), ours)
                path.with_suffix(".safetensors").unlink(missing_ok=True)
                return result, message["warned"]
            if "unbuilt" in message:
                return BuildFailed(*message["unbuilt"]), []
            if "refused" in message:
                raise OvdebugError(message["refused"])
            if "failed" in message:
                raise RuntimeError(message["failed"]) from RuntimeError(f"In the worker: {message['where']}")
            if "share" in message:
                advance(message["share"], message["part"])
            else:
                reached = message
        if line is None:
            self.close()
        how = f"{HANG}, ended after {patience.for_a_step:.0f} s" if line is None else ending(process.wait())
        said = self._log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        return WorkerDied(doing, how, reached["call"], reached["step"], said[-2:]), []

    def close(self) -> None:
        assert self._process.stdin is not None
        for step in (self._process.kill, self._process.stdin.close, self._process.wait):
            with suppress(OSError):
                step()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with suppress(OSError, ValueError), self._process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put("")

    def _next_line(self, patience: Patience, seconds: float) -> str | None:
        """Return an empty line once the worker has ended, and None if it says nothing for so many seconds."""
        start = time.monotonic()
        while (now := time.monotonic()) < patience.deadline:
            if now - start > seconds:
                return None
            with suppress(queue.Empty):
                line = self._lines.get(timeout=_WAIT_SECONDS)
                patience.longest_silence = max(patience.longest_silence, time.monotonic() - start)
                return line
        raise OutOfTime
