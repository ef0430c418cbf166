"""Pipelines of several stages on the GPU plugin. The same pipeline on the CPU in f32 is the oracle."""

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.graph.ir import Graph
from ovdebug.runners.pipelines.settings import pipeline_settings
from tests import models, staged_faults, staged_models
from tests.models import F32

pytestmark = pytest.mark.slow


def generated(model, device, **properties):
    pipeline = genai.Text2ImagePipeline(model, device, **properties)
    return pipeline.generate("sky", num_inference_steps=2).data.astype(float)


def test_a_vae_that_overflows_is_named_and_fixed(tmp_path):
    model = staged_models.overflowing_vae(tmp_path / "model")
    result = od.diagnose(model, "sky", device="GPU", generation={"num_inference_steps": 2}, fix=tmp_path / "fix")
    [finding] = result.findings
    assert (finding.cause, finding.model, finding.origin, finding.confirmed) == (
        "overflow",
        "vae_decoder",
        "plugin",
        True,
    )
    assert finding.layer.startswith("decoder.mid_block.resnets.0")
    assert result.mended, result.notes
    expected = generated(model, "CPU", **F32)
    assert (
        np.abs(generated(tmp_path / "fix", "GPU") - expected).mean()
        < 3
        < np.abs(generated(model, "GPU") - expected).mean()
    )


def test_a_healthy_llava_gets_no_blame_and_can_be_tapped(tmp_path):
    subject, events = staged_faults.subject("llava", tmp_path), []
    result = subject.diagnose(device="GPU", ATTENTION_BACKEND="SDPA")
    assert staged_faults.blame(result) == []
    assert {stage.verdict for stage in result.stages} == {"right"}
    images = [od.to_tensor(staged_models.picture()[None])]
    for device, properties in (("GPU", {}), ("CPU", F32)):
        options = {"taps": "**.multi_modal_projector", "hooks": events.append, "ATTENTION_BACKEND": "SDPA"}
        with od.open_pipeline(genai.VLMPipeline, subject.export, device, **options, **properties) as pipe:
            pipe.generate("What is this?", images=images, max_new_tokens=2)
    on_gpu, on_cpu = (event.array for event in events if event.kind == "layer")
    assert 0 < np.linalg.norm(on_gpu - on_cpu) < 0.02 * np.linalg.norm(on_cpu)


def test_a_pipelines_cache_has_the_type_that_paged_attention_gives_its_weights(tmp_path):
    model = ov.Core().read_model(models.tiny(variant="int4") / "openvino_model.xml")
    del model.get_rt_info()["runtime_options"]  # A compressed export names no type for its cache.
    ov.save_model(model, xml := tmp_path / "openvino_model.xml", compress_to_fp16=False)
    assert pipeline_settings(Graph.read(xml), "GPU", {}, None)["KV_CACHE_PRECISION"] == "u4"
