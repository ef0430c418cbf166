"""What this process holds, and whether it removes files that it has mapped. Linux only."""

import ctypes
import gc
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")


class Held(NamedTuple):
    descriptors: int
    weight_mappings: int
    # What malloc has handed out. Unlike the resident size, it does not count what was freed but not given back.
    heap_mib: float
    resident_mib: float


class _MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def mapped_files():
    return [one.path for one in psutil.Process().memory_maps(grouped=False)]


def held():
    gc.collect()
    library = ctypes.CDLL(None)
    library.mallinfo2.restype = _MallocInfo
    info, mappings = library.mallinfo2(), sum(".bin" in path for path in mapped_files())
    process = psutil.Process()
    return Held(process.num_fds(), mappings, (info.used + info.mapped) / 2**20, process.memory_info().rss / 2**20)


def held_around(work, times):
    """Return what is held before and after `times` repeats of a work. Two more go first, and fill the caches."""
    for _ in range(2):
        work()
    before = held()
    for _ in range(times):
        work()
    return before, held()


@contextmanager
def removals():
    """Yield a dictionary that gets the path of each file that is removed, with whether it was mapped just then."""
    seen, unlink = {}, os.unlink

    def watched(path, *, dir_fd=None):
        whole = Path("." if dir_fd is None else f"/proc/self/fd/{dir_fd}", path)
        whole = whole.parent.resolve() / whole.name
        is_mapped = str(whole) in mapped_files()
        unlink(path, dir_fd=dir_fd)
        seen[whole] = is_mapped

    with mock.patch("os.unlink", watched):
        yield seen
