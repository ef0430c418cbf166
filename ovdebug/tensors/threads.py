"""Splitting a pass over a large tensor among a few threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_PARALLEL_FROM = 1 << 22
_MAX_THREADS = 4

Result = TypeVar("Result")


def in_parts(size: int, work: Callable[[int, int], Result]) -> list[Result]:
    """Return `work(begin, end)` for ranges that cover `size` values, in order. A small tensor is one range."""
    threads = min(os.cpu_count() or 1, _MAX_THREADS) if size >= _PARALLEL_FROM else 1
    if threads == 1:
        return [work(0, size)]
    bounds = [size * part // threads for part in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, bounds[:-1], bounds[1:]))
