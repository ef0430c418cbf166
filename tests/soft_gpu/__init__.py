"""OpenVINO's real GPU plugin without a GPU: Intel's OpenCL runtime for CPUs runs its kernels, posing as an Iris Xe.

It needs Linux on x86-64, and Debian's gcc, opencl-c-headers and ocl-icd-libopencl1.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ovdebug.files import cache_root, replacing

VERSION = "2026.2.0"
LAYER = Path(__file__).with_name("layer.c")


def home():
    return cache_root() / f"soft-gpu-{VERSION}"


def install_runtime():
    """Install the runtime, 0.8 GB, whole or not at all."""
    if not (runtime := home() / "runtime").is_dir():
        print("Installing Intel's OpenCL runtime for CPUs, once.", file=sys.stderr, flush=True)
        home().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=home()) as scratch:
            packages = [f"{name}=={VERSION}" for name in ("intel-opencl-rt", "intel-cmplr-lib-rt")]
            options = ["--quiet", "--ignore-installed", "--no-warn-script-location", f"--prefix={scratch}/runtime"]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], stdout=sys.stderr, check=True)
            Path(scratch, "runtime").rename(runtime)
    return runtime / "lib"


def build_layer():
    built = home() / f"layer-{hashlib.sha256(LAYER.read_bytes()).hexdigest()[:12]}.so"
    if not built.is_file():
        with replacing(built) as scratch:
            compiling = ["gcc", "-shared", "-fPIC", "-O1", LAYER, "-o", scratch]
            if not shutil.which("gcc") or subprocess.run(compiling, check=False).returncode:
                sys.exit(f"Cannot build {LAYER}. Run: apt-get install gcc opencl-c-headers ocl-icd-libopencl1")
    return built


def environment():
    """Return the environment in which a new process has the device GPU."""
    libraries, vendors, kernels = install_runtime(), home() / "vendors", home() / "kernels"
    for folder in (vendors, kernels):
        folder.mkdir(exist_ok=True)
    with replacing(vendors / "intel.icd") as scratch:
        scratch.write_text(f"{libraries / 'libintelocl.so'}\n")
    return os.environ | {
        "OCL_ICD_VENDORS": str(vendors),
        "OPENCL_LAYERS": str(build_layer()),
        "SOFT_GPU_KERNELS": str(kernels),
        # The runtime needs a newer TBB than the one in OpenVINO's wheel, and only one can be loaded.
        "LD_PRELOAD": f"{libraries / 'libtbb.so.12'} {os.environ.get('LD_PRELOAD', '')}".strip(),
    }
