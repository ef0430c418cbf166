"""A GPU's driver version, which OpenVINO does not tell and OpenCL does."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial

_LIBRARY = "OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1"
_ALL_TYPES, _DEVICE_NAME, _DRIVER_VERSION = 0xFFFFFFFF, 0x102B, 0x102D
_MOST = 64


def driver_of(full_name: str) -> str | None:
    """Return the driver of the device that has this FULL_DEVICE_NAME, which is OpenCL's name and its kind."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None

    def text(device: ctypes.c_void_p, key: int) -> str:
        buffer = ctypes.create_string_buffer(1024)
        library.clGetDeviceInfo(device, key, ctypes.c_size_t(len(buffer)), buffer, None)
        return buffer.value.decode(errors="replace").strip()

    versions = {
        text(device, _DRIVER_VERSION)
        for platform in _handles(library.clGetPlatformIDs)
        for device in _handles(partial(library.clGetDeviceIDs, platform, ctypes.c_uint64(_ALL_TYPES)))
        if text(device, _DEVICE_NAME) == full_name.rpartition(" (")[0].strip()
    }
    return " or ".join(sorted(versions)) or None


def _handles(ask: Callable[..., int]) -> list[ctypes.c_void_p]:
    handles, count = (ctypes.c_void_p * _MOST)(), ctypes.c_uint()
    return [] if ask(_MOST, handles, ctypes.byref(count)) else [*map(ctypes.c_void_p, handles[: count.value])]
