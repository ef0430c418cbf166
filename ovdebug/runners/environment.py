"""The devices, drivers and versions that a bug report needs."""

import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata

from ovdebug.errors import native_reason
from ovdebug.runners.opencl import driver_of

_OPENVINO = ("openvino", "openvino-genai", "openvino-tokenizers")
_OTHERS = ("numpy", "ml_dtypes", "torch", "transformers", "optimum-intel", "nncf")
_DEVICE_FACTS = (
    "FULL_DEVICE_NAME",
    "DEVICE_ARCHITECTURE",
    "OPTIMIZATION_CAPABILITIES",
    "INFERENCE_PRECISION_HINT",
    "KV_CACHE_PRECISION",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE",
    "GPU_UARCH_VERSION",
    "GPU_DEVICE_TOTAL_MEM_SIZE",
    "NPU_DRIVER_VERSION",
    "NPU_COMPILER_VERSION",
)
_NO_DRIVER = "unknown: OpenCL does not tell. Add the output of `clinfo` or the Device Manager."


@dataclass(frozen=True, slots=True)
class Environment:
    system: str
    versions: dict[str, str]
    devices: dict[str, dict[str, str]]
    warnings: list[str]


def describe_environment(with_genai: bool = True) -> Environment:
    """Look at this machine. It works where OpenVINO's packages do not load, since that is when it is needed."""
    versions = {"python": platform.python_version()}
    for package in ("ovdebug", *_OPENVINO, *_OTHERS):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    # A release for a plain IR has no GenAI, whatever the packages of the interpreter say.
    barred = [package for package in _OPENVINO if sys.modules.get(package.replace("-", "_"), True) is None]
    versions = {package: version for package, version in versions.items() if package not in barred}
    problems, devices = [] if barred else mismatches(versions), {}
    try:
        devices = _devices()
        import_module("openvino_genai" if with_genai and not barred else "openvino")
    except ImportError as error:
        problems.append(f"OpenVINO does not load: {native_reason(error)}.")
    return Environment(platform.platform(), versions, devices, problems)


def mismatches(versions: dict[str, str]) -> list[str]:
    """Return a warning when OpenVINO's three packages are not of one release."""
    if len({tuple(versions.get(package, "").split(".")[:3]) for package in _OPENVINO}) == 1:
        return []
    found = ", ".join(f"{package} {versions.get(package, 'is missing')}" for package in _OPENVINO)
    return [f"These must be of one release: {found}. Install all three again with `pip install -U`."]


def _devices() -> dict[str, dict[str, str]]:
    from ovdebug.graph.ir import core
    from ovdebug.runners.devices import property_text

    devices: dict[str, dict[str, str]] = {}
    for device in core().available_devices:
        facts = devices[device] = {}
        for key in _DEVICE_FACTS:
            with suppress(RuntimeError, TypeError):  # Each plugin knows only some of them.
                value = core().get_property(device, key)
                facts[key] = " ".join(value) if isinstance(value, list) else property_text(value)
        facts["plugin"] = next(iter(core().get_versions(device).values())).build_number
        if device != "CPU" and not any("DRIVER" in key for key in facts):
            facts["driver"] = driver_of(facts.get("FULL_DEVICE_NAME", "")) or _NO_DRIVER
    return devices
