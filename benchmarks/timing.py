"""Measuring work beside its baseline: in one run, in turns."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 1 << 20


def in_turns(rounds, **works):
    """Return each work's median seconds, after one round to warm up."""
    times = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def extra_memory(work):
    """Return the most MiB that Python and NumPy held for a work."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / MIB


@dataclass
class Cost:
    seconds: float
    peak: float  # resident MiB, mapped files included
    private: float  # resident MiB that no file backs
    scratch: float  # MB in the temporary folder, without links to the model's own files
    output: str
    steps: Counter  # seconds from each line of progress to the next


def written_in(folder):
    size = 0
    for path in Path(folder).rglob("*"):
        with suppress(OSError):
            size += 0 if path.suffix == ".bin" else path.lstat().st_size
    return size


def process(*arguments, **variables):
    """Run Python and return what it cost, with its workers. Memory is sampled, and needs Linux.

    Unless the environment `variables` say otherwise, it keeps no reference and uses none.
    """
    with tempfile.TemporaryDirectory() as scratch:
        return _sampled(arguments, os.environ | {"OVDEBUG_KEEP": "0", "TMPDIR": scratch} | variables)


def _sampled(arguments, variables):
    start, peak, private, written, samples = time.perf_counter(), 0, 0, 0, itertools.count()
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    with psutil.Popen(command, env=variables, **pipes) as child, ThreadPoolExecutor() as readers:
        output, steps = readers.submit(child.stdout.read), readers.submit(_timed, child.stderr)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sizes = [one.memory_info() for one in (child, *child.children(recursive=True))]
                peak = max(peak, sum(size.rss for size in sizes))
                private = max(private, sum(size.rss - size.shared for size in sizes))
            with suppress(OSError):
                written = max(written, 0 if next(samples) % 10 else written_in(variables["TMPDIR"]))
            time.sleep(0.03)
        seconds = time.perf_counter() - start
    if child.returncode not in (0, 1):
        raise RuntimeError(f"{command} failed")
    return Cost(seconds, peak / MIB, private / MIB, written / 1e6, output.result(), steps.result())


def _timed(lines):
    steps, step, since = Counter(), "Starting", time.perf_counter()
    for line in itertools.chain(lines, ["The end ..."]):
        if line.rstrip().endswith(" ...") and "%" not in line:
            steps[step] += (now := time.perf_counter()) - since
            step, since = line.rstrip().removesuffix(" ..."), now
    return steps


def report(work, ours, baseline, theirs, target, limit=None):
    """Print one row of the table in docs/performance.md."""
    ratio = ours / theirs
    verdict = "" if limit is None else "met" if ratio <= limit else "MISSED"
    print(f"| {work} | {ours:.4g} | {baseline} | {theirs:.4g} | {ratio:.3g} | {target} | {verdict} |", flush=True)
