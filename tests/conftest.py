import os
import signal

import pytest
from hypothesis import settings

from ovdebug.models import hub
from tests import models, warm_workers

pytest_plugins = ["tests.without_torch"]

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# All that an older openvino-telemetry heeds, in the plain scripts that the tests run under other interpreters.
os.environ |= {"CI": "true", "NNCF_CI": "1"}
# No test may depend on what another has kept.
os.environ["OVDEBUG_KEEP"] = "0"

# Started in the background, pytest ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="CPU", help="the OpenVINO device for the tests that can run on any")


@pytest.fixture(scope="session", autouse=True)
def _workers():
    warm_workers.install()


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session", params=[32, 16], ids=["f32", "16 bits"])
def precision(request):
    return models.precision(request.param)


@pytest.fixture(scope="session")
def tiny():
    return models.tiny()


@pytest.fixture(scope="session")
def smollm():
    return hub.export(models.SMOLLM)


@pytest.fixture(scope="session")
def record_original(tmp_path_factory):
    """Return a function that gives transformers' trace of a prompt, recorded once."""
    import ovdebug as od

    traces = {}

    def record(original, prompt=models.PROMPT, steps=6):
        if (key := (str(original), prompt, steps)) not in traces:
            folder = tmp_path_factory.mktemp("reference") / "trace"
            with od.record(folder) as hook:
                od.run_transformers(original, prompt, steps, taps=["**", "**:input", "kv.**"], hooks=hook)
            traces[key] = od.Trace(folder)
        return traces[key]

    return record


@pytest.fixture(scope="session")
def tiny_reference(record_original):
    return record_original(models.tiny(variant="original"))
