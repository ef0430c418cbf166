import os

import pytest

from tests import models
from tests.gpu import PROMPT

# The software GPU caches a program by its source. With one kernel a program, graphs share what they have in common.
if "SOFT_GPU_KERNELS" in os.environ:
    os.environ["OV_GPU_MAX_KERNELS_PER_BATCH"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _has_a_gpu():
    import openvino as ov

    assert any(name.startswith("GPU") for name in ov.Core().available_devices), "No GPU. Run `make test-gpu`."


@pytest.fixture(scope="session")
def tiny_reference(record_original):
    return record_original(models.tiny(variant="original"), PROMPT)
