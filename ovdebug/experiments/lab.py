"""Runs experiments in a worker process, and remembers what came out."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.documents import digest, qualified, read_document, write_document
from ovdebug.experiments.worker import ours
from ovdebug.models.hub import Progress
from ovdebug.traces.trace import Trace

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from ovdebug.experiments.worker import serve; serve(sys.argv[2])"
)


class WorkerDied(OvdebugError):
    """The worker ended in the middle of a job. `call` and `step` are None if it had not got past the build."""

    def __init__(self, doing: str, status: int, call: int | None, step: int | None, last_words: list[str]) -> None:
        self.doing, self.call, self.step, self.last_words = doing, call, step, last_words
        self.how = f"exit status {status:#x}" if status > 255 else f"exit status {status}"
        with suppress(ValueError):
            self.how = signal.Signals(-status).name
        super().__init__(f"The worker died of {self.how}. It was at this: {doing}. `ovdebug diagnose` finds out more.")


class Lab:
    """A job is a function of a `Bench` and of plain data. Asked again, it gives what it gave, or dies as it died.

    Objects in `kept` cannot leave this process, so with any of them the jobs run here. A `confined` worker has the
    scratch folder as its working folder.
    """

    def __init__(self, scratch: Path, progress: Progress, confined: bool) -> None:
        self.scratch, self.progress, self._confined = scratch, progress, confined
        self.kept: list[Any] = []
        # What jobs in the worker have warned of.
        self.warnings: list[str] = []
        self._results: dict[str, Any] = {}
        self._traces: dict[Path, str] = {}
        self._process: subprocess.Popen[str] | None = None
        self._here: Bench | None = None
        self._said = ""

    def run(
        self,
        doing: str,
        setup: Setup,
        workload: Workload,
        *,
        taps: Sequence[str] | None = None,
        follow: list[int] | None = None,
        attempt: int = 0,
    ) -> Trace:
        """Build the setup, make the calls, and return a trace with a run for each reply.

        Without `taps` a pipeline is built as the user builds it; with them, even none, its inputs and logits are
        recorded too. `follow` makes the one call take these tokens. Another `attempt` runs again.
        """
        from ovdebug.experiments import running  # It loads OpenVINO, for which starting a worker need not wait.

        arguments = setup, workload, None if taps is None else list(taps), follow
        folder = self.scratch / f"trace-{digest((arguments, attempt))[:16]}"
        self._traces[folder] = digest([qualified(running.run), *arguments, str(folder)])
        self.compute(doing, running.run, *arguments, str(folder))
        return Trace(folder)

    def forget(self, trace: Trace) -> None:
        """Free the disk space of a trace that `run` gave."""
        self._results.pop(self._traces[trace.folder], None)
        shutil.rmtree(trace.folder, ignore_errors=True)

    def compute(
        self,
        doing: str,
        job: Callable[Concatenate[Bench, Arguments], Result],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        order = [qualified(job), *arguments]
        if (key := digest(order)) not in self._results:
            if doing != self._said:
                self.progress(doing)
                self._said = doing
            self._results[key] = self._in_this_process(job, arguments) if self.kept else self._in_worker(doing, order)
        if isinstance(result := self._results[key], WorkerDied):
            raise result
        return result

    def start(self) -> "subprocess.Popen[str]":
        """Start a worker if there is none. It loads OpenVINO while the caller goes on."""
        if self._process is None:
            paths = [str(Path(path).absolute()) for path in sys.path]
            with (self.scratch / "worker.log").open("wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, json.dumps(paths), str(self.scratch)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    encoding="utf-8",
                    cwd=self.scratch if self._confined else None,
                    env=os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.scratch)),
                )
        return self._process

    def stop(self) -> None:
        """End the worker, which gives all its memory back. The next job starts another."""
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()
        if self._here is not None:
            self._here.release()

    def _in_this_process(self, job: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self._here is None:
            self.stop()
            self._here = Bench(self.scratch, lambda *_: None, self.kept)
        return job(self._here, *arguments)

    def _in_worker(self, doing: str, order: list[Any]) -> Any:
        process, path = self.start(), self.scratch / "job.json"
        assert process.stdin is not None and process.stdout is not None
        write_document(path, order)
        with suppress(OSError):  # A worker that is dead already is found out below.
            print(json.dumps(str(path)), file=process.stdin, flush=True)
        reached = {"call": None, "step": None}
        for message in map(json.loads, process.stdout):
            if "done" in message:
                self.warnings += message["warned"]
                return read_document(path.with_name("result.json"), ours)
            if "refused" in message:
                raise OvdebugError(message["refused"])
            if "failed" in message:
                error = RuntimeError(message["failed"])
                error.add_note(message["where"])
                raise error
            reached = message
        status = process.wait()
        self.stop()
        log = (self.scratch / "worker.log").read_text(encoding="utf-8", errors="replace")
        said = log.strip().splitlines()
        return WorkerDied(doing, status, reached["call"], reached["step"], said[-2:])


@contextmanager
def open_lab(progress: Progress | None = None, *, confined: bool = False) -> Iterator[Lab]:
    """Yield a lab. However the block ends, SIGTERM included, its worker and its scratch folder go."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ovdebug-", ignore_cleanup_errors=True))
        lab = Lab(Path(scratch).absolute(), progress or (lambda _: None), confined)
        stack.callback(lab.stop)
        yield lab
