"""Runs experiments in a worker process, and remembers what came out.

A `Setup` says what is built and a `Workload` what it is asked. Both are plain data, and `Lab.run` turns them into a
`Trace`. An experiment is a changed copy, run again. The lab remembers each result, so no question depends on the order
of the others.

Runs happen in one worker process, which holds one build at a time, and of a small model its reference too. Jobs and
results cross as JSON and safetensors files in the scratch folder. A native crash is therefore a result. An original
model runs in a worker of its own, which for a large job ends afterwards and so gives torch's memory back. What a
reference gave is kept between commands. A pipeline is built anew for each run unless it is tapped and has no prefix
cache. The worker ends when its input pipe closes, so it cannot outlive its parent. The stepper, hooks and
`open_pipeline` stay in the user's process.

A `Setup` names its release, and each release has its own worker. `releases/boot.py` starts it: it puts the release's
folder first on the path, or lends ovdebug to another interpreter. `run` and `capture` have hooks, so they start their
whole command line again that way. Code that a worker runs takes GenAI from `releases/genai.py`, where a class that the
release lacks is one that nothing is an instance of.
"""

import gc
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from ovdebug.errors import BuildFailed
from ovdebug.experiments.bench import Bench, free
from ovdebug.experiments.channel import Channel, OutOfTime, Patience, WorkerDied
from ovdebug.experiments.data import IR, REFERENCE, STEPPER, Setup, Workload
from ovdebug.experiments.documents import digest, qualified
from ovdebug.experiments.identity import reading_once
from ovdebug.experiments.pace import Pace
from ovdebug.kept import Label
from ovdebug.models.hub import Progress
from ovdebug.models.references import is_original
from ovdebug.releases.processes import command
from ovdebug.releases.release import Release
from ovdebug.scratch import discard
from ovdebug.signals import raising_on_sigterm, repeating_dropped_signals, uninterrupted
from ovdebug.text import Told
from ovdebug.traces.trace import Trace

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Lab:
    """A job is a function of a `Bench` and of plain data. Asked again, it gives what it gave, or dies as it died.

    Objects in `kept` cannot leave this process, so with any of them the jobs run here. A `confined` worker has the
    scratch folder as its working folder. Each release has its own worker, and a job goes to that of its `Setup`.
    """

    def __init__(self, scratch: Path, progress: Progress, confined: bool, converts: bool) -> None:
        self.scratch, self.progress, self._confined, self._converts = scratch, progress, confined, converts
        self.kept: list[Any] = []
        self.patience = Patience()
        # What jobs in a worker have warned of.
        self.warnings: list[str] = []
        # The release that runs an IR whose setup names none, as a reference's does. None is the installed one.
        self.trusted: Release | None = None
        # Of what outlives the lab: the label of each reference's trace, and other results by their keys.
        self.labels: dict[Path, Label] = {}
        self.fetched: dict[str, Any] = {}
        # Whether the references' answers are kept for later commands.
        self.keeps_answers = True
        # Whether the job is so small that the model and its original can both stay loaded.
        self.is_roomy = False
        # How each build was given a prompt's ids, the tokens that it was made to take then, and that trace's folder.
        self.followed: dict[str, list[tuple[Workload, list[int], Path]]] = {}
        self._results: dict[str, tuple[Any, list[str]]] = {}
        self._traces: dict[Path, str] = {}
        self._workers: dict[Release | None, Channel] = {}
        # Whose worker may hold a build.
        self._last: Release | None = None
        # Whose workers have had a job.
        self._used: set[Release | None] = set()
        self._here: Bench | None = None
        # torch keeps its memory for as long as its process lives, so an original has a worker of its own.
        self._original: Channel | None = None
        # A search goes back and forth between two releases.
        self._said = deque[str](maxlen=2)
        self._told: set[str] = set()
        self._copies: list[Path] = []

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
        release, folder = self._release_of(arguments), self.folder_for((*arguments, attempt))
        self._traces[folder] = digest([release, qualified(running.run), *arguments, str(folder)])
        self.compute(doing, running.run, *arguments, str(folder))
        return Trace(folder)

    def folder_for(self, arguments: Sequence[Any]) -> Path:
        """Return where the trace of a job with these arguments goes."""
        return self.scratch / f"trace-{digest((self._release_of(arguments), arguments))[:16]}"

    def forget(self, trace: Trace) -> None:
        """Free the disk space of a trace in the scratch folder."""
        self._results.pop(self._traces.get(trace.folder, ""), None)
        if self.scratch.resolve() in trace.folder.resolve().parents:
            shutil.rmtree(trace.folder, ignore_errors=True)

    def model_copy(self, xml: Path, alone: bool) -> Path:
        """Return a copy of an IR's XML that may be edited, beside its weights and, unless `alone`, its other files."""
        return self.folder_copy(xml.parent, xml.stem if alone else None) / xml.name

    def folder_copy(self, folder: Path, stem: str | None = None) -> Path:
        """Return a copy of an export, whose files may be replaced, but not written to."""
        from ovdebug.runners.pipelines.shadow import shadow_of

        self._copies.append(shadow_of(folder, stem))
        return self._copies[-1]

    def compute(
        self,
        doing: str,
        job: Callable[Concatenate[Bench, Arguments], Result],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        order, release = [qualified(job), *arguments], self._release_of(arguments)
        if (key := digest([release, *order])) not in self._results:
            self.announce(f"{doing} (under {release.name})" if release else doing)
            if self.kept:
                self._results[key] = self._do_here(doing, job, arguments)
            elif any(map(_is_of_an_original, arguments)):
                self._results[key] = self._ask_original(doing, order)
            else:
                self._results[key] = self._ask(release, doing, order)
        result, warned = self._results[key]
        self.warnings += warned
        if isinstance(result, WorkerDied | BuildFailed):
            raise result
        return result

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Leave the block at a monotonic time, if a worker is still busy then. The workers end with it."""
        outer = self.patience.deadline
        self.patience.deadline = min(deadline, outer)
        try:
            yield
        except OutOfTime:
            self.stop()
        finally:
            self.patience.deadline = outer

    def announce(self, line: str) -> None:
        if line not in self._said:
            self.progress(line)
            self._said.append(line)

    def tell(self, line: str) -> None:
        """Say what a step has found, once."""
        if line not in self._told:
            self.progress(Told(line))
            self._told.add(line)

    def start(self, release: Release | None = None) -> Channel:
        """Start a release's worker if it has none."""
        if release not in self._workers:
            converts = release.converts if release else self._converts
            serving = command(release, "ovdebug.experiments.worker:serve", self.scratch if converts else None)
            log = self.scratch / f"worker-{digest(release)[:8]}.log"
            self._workers[release] = Channel(serving, self.scratch, log, self._confined)
        return self._workers[release]

    def stop(self) -> None:
        """End the workers, which gives all their memory back. The next job starts another.

        Freeing a build does less: a worker keeps the buffers of its longest pass.
        """
        while self._workers:
            self._workers.popitem()[1].close()
        self._end_original()

    def start_original(self) -> Channel:
        if self._original is None:
            serving = command(None, "ovdebug.experiments.worker:serve_original", None)
            self._original = Channel(serving, self.scratch, self.scratch / "worker-original.log", self._confined)
        return self._original

    def stop_original(self) -> None:
        """Give the original model's memory back, unless there is room for both sides."""
        if not self.is_roomy:
            self._end_original()

    def _end_original(self) -> None:
        if self._original is not None:
            self._original.close()
            self._original = None
        if self._here is not None:
            self._here.release()

    def close(self) -> None:
        self.stop()
        gc.collect()  # Windows lets nobody replace or remove a file that a graph still maps.
        for folder in self._copies:
            discard(folder)

    def _release_of(self, arguments: Sequence[Any]) -> Release | None:
        setup = next((one for one in arguments if isinstance(one, Setup)), None)
        if setup is None or setup.release:
            return setup.release if setup else None
        return self.trusted if setup.kind in (IR, STEPPER, REFERENCE) and not is_original(setup.model) else None

    def _do_here(self, doing: str, job: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, list[str]]:
        if self._here is None:
            self.stop()
            self._here = Bench(self.scratch, lambda *_: None, lambda *_: None, self.kept)
        self._here.advance = Pace(doing, self.progress)
        return job(self._here, *arguments), []

    def _ask(self, release: Release | None, doing: str, order: list[Any]) -> tuple[Any, list[str]]:
        if release != self._last and self._last in self._workers:
            self._ask(self._last, doing, [qualified(free)])
        self._last = release
        self._used.add(release)
        answer = self.start(release).ask(doing, order, Pace(doing, self.progress), self.patience)
        if isinstance(answer[0], WorkerDied):
            self._workers.pop(release).close()
        return answer

    def _ask_original(self, doing: str, order: list[Any]) -> tuple[Any, list[str]]:
        """Large sides never hold their memory at once. New workers get ready while the original runs."""
        for release in () if self.is_roomy else self._used & self._workers.keys():
            self._workers.pop(release).close()
            self.start(release)
            self._used.remove(release)
        patience = Patience(self.patience.deadline)
        answer = self.start_original().ask(doing, order, Pace(doing, self.progress), patience)
        self.patience.building += patience.building
        if isinstance(answer[0], WorkerDied):
            self._end_original()
        return answer


def _is_of_an_original(argument: Any) -> bool:
    return isinstance(argument, Setup) and argument.kind == REFERENCE and is_original(argument.model)


@contextmanager
def open_lab(progress: Progress | None = None, *, confined: bool = False, converts: bool = False) -> Iterator[Lab]:
    """Yield a lab. However the block ends, SIGTERM included, its workers and its scratch folder go.

    If it `converts`, a tokenizer that is too new for the installed release is converted again.
    """
    with raising_on_sigterm(), repeating_dropped_signals(), reading_once():
        stack = ExitStack()
        try:
            stack.callback(discard, scratch := tempfile.mkdtemp(prefix="ovdebug-"))
            lab = Lab(Path(scratch).absolute(), progress or (lambda _: None), confined, converts)
            stack.callback(lab.close)
            yield lab
        finally:
            uninterrupted(stack.close)
