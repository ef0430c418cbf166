"""Devices, and emulated precision."""

import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.runners.environment import mismatches
from tests.commands import assert_refused, ovdebug, strict_json
from tests.models import F32, PROMPT


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_emulation_rounds_every_module_in_the_stepper_and_the_pipeline(tiny, name):
    import torch

    events = []
    od.Stepper(tiny, taps="**", hooks=events.append, emulate=name, **F32).start(PROMPT).step()
    with od.open_pipeline(genai.LLMPipeline, tiny, taps="**", hooks=events.append, emulate=name, **F32) as pipe:
        pipe.generate(PROMPT, max_new_tokens=1)
    values = torch.cat([torch.tensor(event.array).flatten() for event in events if event.kind == "layer"])
    assert torch.equal(values, values.to(torch.float16 if name == "f16" else torch.bfloat16).float())
    assert values.unique().numel() > 1000


def test_an_absent_device_lists_those_present(tiny):
    assert_refused(ovdebug("run", tiny, "-p", "Hi", "--device", "GPU.7"), "GPU.7", "Present: CPU")


def test_env_reports_devices_and_mismatched_packages():
    document = strict_json(ovdebug("env", "--json"))
    assert document["devices"]["CPU"]["INFERENCE_PRECISION_HINT"]
    assert document["warnings"] == []
    assert "openvino-genai 2026.2.0.0" in mismatches(document["versions"] | {"openvino-genai": "2026.2.0.0"})[0]


def test_an_emulated_type_replaces_the_cpus_default_precision(tiny):
    assert od.Stepper(tiny, emulate="f16").properties["INFERENCE_PRECISION_HINT"] == "f32"
    assert od.diagnose(tiny, PROMPT, max_new_tokens=4, emulate="f16").healthy
