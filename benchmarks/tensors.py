"""Comparing, reading and showing tensors."""

import subprocess
import sys

import numpy as np

import ovdebug as od
from benchmarks.timing import extra_memory, in_turns, process, report


def close_pair(size):
    expected = np.random.default_rng(0).standard_normal(size, np.float32)
    return expected * np.float32(1 + 2e-6), expected


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def comparing(scratch):
    import torch
    from polygraphy.comparator import CompareFunc, IterationResult
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    a, e = close_pair(64 << 20)
    close = {"rtol": 1e-5, "atol": 1e-6}
    results = [IterationResult({"x": x}) for x in (a, e)]
    times = in_turns(
        3,
        ours=lambda: od.assert_close(a, e),
        numpy=lambda: np.testing.assert_allclose(a, e, **close),
        torch=lambda: torch.testing.assert_close(torch.from_numpy(a), torch.from_numpy(e), **close),
        Polygraphy=lambda: CompareFunc.simple(**close)(*results),
    )
    ours, fastest = times.pop("ours"), min(times, key=times.get)
    for peer, seconds in times.items():
        report("`compare`, 64 Mi f32, s", ours, peer, seconds, *(("0.1", 0.1) if peer == fastest else ("",)))
    times = in_turns(9, ours=lambda: od.compare(a, e), dot=lambda: np.dot(a, e))
    report("`compare`, 64 Mi f32, s", times["ours"], "`np.dot`", times["dot"], "2.5", 2.5)
    report("the same, extra MiB", extra_memory(lambda: od.compare(a, e)), "the limit", 32, "1", 1)
    a, e = close_pair(576)
    times = in_turns(2000, ours=lambda: od.compare(a, e), numpy=lambda: np.testing.assert_allclose(a, e, **close))
    report("`compare`, 576 values, µs", times["ours"] * 1e6, "numpy", times["numpy"] * 1e6, "1", 1)


def files(scratch):
    with (scratch / "big.bin").open("wb") as file:
        for _ in range(64):
            close_pair(4 << 20)[0].tofile(file)
    np.save(scratch / "small.npy", np.ones(5))
    idle = process("-c", "import ovdebug.cli, numpy, time; time.sleep(0.3)").private
    shows = {
        name: ("-m", "ovdebug", "show", scratch / "big.bin", "--dtype", name, "--shape", str(count))
        for name, count in (("f32", 1 << 28), ("bf16", 1 << 29), ("u4", 1 << 31))
    }
    times = in_turns(5, **{name: python(*command) for name, command in shows.items()})
    for name, limit in (("bf16", 1.5), ("u4", 2)):
        report(f"`show`, 1 GiB of {name}, s", times[name], "1 GiB of f32", times["f32"], str(limit), limit)
    for name, command in shows.items():
        report(f"`show`, 1 GiB of {name}, extra MiB", process(*command).private - idle, "the limit", 64, "1", 1)
    od.save(scratch / "values.txt", close_pair(10**7)[0])
    times = in_turns(2, ours=lambda: od.load(scratch / "values.txt"), numpy=lambda: np.loadtxt(scratch / "values.txt"))
    report("reading 10 M values of text, s", times["ours"], "`np.loadtxt`", times["numpy"], "1", 1)
    times = in_turns(
        15, ours=python("-m", "ovdebug", "show", scratch / "small.npy"), numpy=python("-c", "import numpy")
    )
    report("`ovdebug show`, small file, s", times["ours"], "`import numpy`", times["numpy"], "2.5", 2.5)
