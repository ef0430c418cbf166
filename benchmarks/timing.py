"""Measuring work beside its baseline: in one run, in turns."""

import statistics
import subprocess
import sys
import time
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass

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
    output: str


def process(*arguments):
    """Run Python and return what it cost, with its worker. Memory is sampled, and needs Linux."""
    start, peak, private = time.perf_counter(), 0, 0
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sizes = [one.memory_info() for one in (child, *child.children(recursive=True))]
                peak = max(peak, sum(size.rss for size in sizes))
                private = max(private, sum(size.rss - size.shared for size in sizes))
            time.sleep(0.02)
        seconds, output = time.perf_counter() - start, child.stdout.read()
    if child.returncode not in (0, 1):
        raise RuntimeError(f"{command} failed")
    return Cost(seconds, peak / MIB, private / MIB, output)


def report(work, ours, baseline, theirs, target, limit=None):
    """Print one row of the table in docs/performance.md."""
    ratio = ours / theirs
    verdict = "" if limit is None else "met" if ratio <= limit else "MISSED"
    print(f"| {work} | {ours:.4g} | {baseline} | {theirs:.4g} | {ratio:.3g} | {target} | {verdict} |", flush=True)
