"""The worker process. It reads the path of a job from its input, and answers in a line of JSON when that is done."""

import gc
import json
import os
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from ovdebug.errors import BuildFailed, OvdebugError, caveats, native_reason

TRANSFORMERS = ("transformers.models.auto.modeling_auto", "transformers.modeling_utils")


def load(*modules: str) -> None:
    """Import modules, and keep the garbage collector from walking their objects, now and at every later build."""
    if all(module in sys.modules for module in modules):
        return
    gc.collect()
    gc.disable()
    try:
        for module in modules:
            import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def ours(name: str) -> Any:
    """Return the class or the function of ovdebug that has this qualified name."""
    module, _, member = name.partition(":")
    if not module.startswith("ovdebug."):
        raise KeyError(name)
    return getattr(import_module(module), member)


def serve_original() -> None:
    """Serve, and first load what an original needs. That takes seconds, which pass while another worker runs."""
    serve(*TRANSFORMERS)


def serve(*modules: str) -> None:
    # Libraries print to the standard streams, so the parent's pipes move elsewhere.
    requests, replies = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
    jobs = _until_the_parent_goes(requests)
    lock = threading.Lock()

    def say(**message: Any) -> None:
        with lock:
            print(json.dumps(message), file=replies, flush=True)

    # Every job needs these, and the parent is still busy with its own.
    load("ovdebug.experiments.running")
    # Where this is installed, transformers takes a second to import it for a feature that no job uses.
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    with suppress(Exception):  # The job that needs them says what is wrong.
        load(*modules)
    from ovdebug.experiments.bench import Bench
    from ovdebug.experiments.documents import read_document, write_document

    def advance(share: float, part: str = "") -> None:
        say(share=share, part=part)

    bench = Bench(Path(sys.argv[1]), lambda call, step: say(call=call, step=step), advance)
    while True:
        path, bench.building = Path(jobs.get()), 0.0
        try:
            job, *arguments = read_document(path, ours)
            with caveats() as warned:
                write_document(path.with_name("result.json"), ours(job)(bench, *arguments))
        except BuildFailed as error:
            say(unbuilt=error.parts)
        except OvdebugError as error:
            say(refused=str(error))
        except Exception as error:
            say(failed=f"{type(error).__name__}: {native_reason(error)}", where=traceback.format_exc())
        else:
            say(done=True, warned=warned, building=bench.building)


def _until_the_parent_goes(requests: TextIO) -> "queue.SimpleQueue[str]":
    """Return the jobs as they come. The pipe closes however the parent ends, and this process ends with it."""
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read() -> None:
        for line in requests:
            jobs.put(json.loads(line))
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    return jobs
