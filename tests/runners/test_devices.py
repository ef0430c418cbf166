"""A real RemoteTensor, and emulated precision. No real GPU is needed."""

import os
import textwrap

import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.runners.environment import mismatches
from tests.commands import assert_refused, ovdebug, python, strict_json
from tests.models import F32, PROMPT


def test_a_remote_tensor_is_previewed_compared_and_assigned(tmp_path):
    od.save(tmp_path / "ref.npy", np.int32([[1, 2], [3, 9]]))
    script = f"""
        import openvino as ov, ovdebug as od
        context = ov.Core().get_default_context("GPU")
        for name in ("f32", "i32", "f16", "bf16", "u8"):
            remote = context.create_tensor(getattr(ov.Type, name), ov.Shape([2, 2]), {{}})
            assert isinstance(remote, ov.RemoteTensor)
            remote.copy_from(od.to_tensor([[1, 2], [3, 4]], name))
            assert od.preview(remote).summary.startswith(name + "[2,2] min=1 max=4")
            assert od.read_tensor({str(tmp_path / "ref.npy")!r}, remote, assign=True).worst_index == (1, 1)
            host = ov.Tensor(getattr(ov.Type, name), [2, 2])
            remote.copy_to(host)
            assert od.compare(host, [[1, 2], [3, 9]])
        from ovdebug.runners.environment import describe_environment
        assert describe_environment().devices["GPU"]["driver"][0].isdigit()
        print("done")
    """
    # Mesa's software OpenCL (Debian: mesa-opencl-icd) gives the GPU plugin a device that holds memory.
    software_gpu = {"RUSTICL_ENABLE": "llvmpipe", "RUSTICL_DEVICE_TYPE": "gpu"}
    result = python("-c", textwrap.dedent(script), env=os.environ | software_gpu)
    if "get_default_context" in result.stderr and not os.environ.get("CI"):
        pytest.skip("needs a GPU, or Mesa's OpenCL")
    assert result.stdout.endswith("done\n"), result.stderr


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
