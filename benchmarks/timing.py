"""Measuring work beside its baseline: in one run, in turns."""

import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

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
    """Run Python and return what it cost. The memory figures need Linux."""
    start, peak, private = time.perf_counter(), 0, 0
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            fields = dict(line.split(":", 1) for line in Path(f"/proc/{child.pid}/status").read_text().splitlines())
            private = max(private, int(fields.get("RssAnon", "0").split()[0]))
            peak = max(peak, int(fields.get("VmHWM", "0").split()[0]))
            time.sleep(0.02)
        seconds, output = time.perf_counter() - start, child.stdout.read()
    if os.waitstatus_to_exitcode(ended[1]) not in (0, 1):
        raise RuntimeError(f"{command} failed")
    return Cost(seconds, peak / 1024, private / 1024, output)


def report(work, ours, baseline, theirs, target, limit=None):
    """Print one row of the table in docs/performance.md."""
    ratio = ours / theirs
    verdict = "" if limit is None else "met" if ratio <= limit else "MISSED"
    print(f"| {work} | {ours:.4g} | {baseline} | {theirs:.4g} | {ratio:.3g} | {target} | {verdict} |", flush=True)
