"""The NPU plugin's own code, with the CPU standing in for the hardware."""

import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from tests import models, plants
from tests.models import F32, PROMPT

# NPUW hands the precision on to the CPU that runs its parts.
NPU = {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64} | F32
# NPUW cannot split a model as small as the tiny ones into parts.
UNSPLIT = NPU | {"NPUW_ONLINE_PIPELINE": "NONE"}


@pytest.mark.parametrize(
    ("model", "blocks"), [(models.DISTILGPT2, "transformer.h.*"), (models.SMOLLM, "model.layers.*")]
)
def test_tokens_and_layers_through_the_npu_plugin_agree_with_the_cpu(model, blocks, tmp_path):
    with od.record(tmp_path / "cpu") as hook, od.Stepper(model, taps=blocks, hooks=hook, **F32) as cpu:
        list(cpu.start(PROMPT).generate(3))
    with od.record(tmp_path / "npu") as hook, od.Stepper(model, "NPU", taps=blocks, hooks=hook, **NPU) as npu:
        list(npu.start(PROMPT).generate(3))
    del npu
    result = od.diff(tmp_path / "npu", tmp_path / "cpu")
    assert result, str(result)
    assert (result.steps, result.only_expected) == ([0, 1, 2], ())
    assert [step.token_id for step in od.Stepper(model, "NPU", **NPU).start(PROMPT).generate(3)] == cpu.tokens


def test_on_the_npu_rewinding_and_the_cache_work_by_replay(tiny, tiny_reference):
    stepper = od.Stepper(tiny, "NPU", **UNSPLIT).start(PROMPT)
    stepper.step(), stepper.step(force=9)
    stepper.rewind(1)
    list(stepper.generate(3))
    keys = np.concatenate([tiny_reference[step, "kv.2.key"] for step in range(4)], axis=2)
    assert stepper.tokens == tiny_reference.tokens[:4]
    od.assert_close(stepper.kv(2).key, keys, atol=1e-3)


def test_on_the_npu_an_assignment_lasts_while_the_static_copy_grows(tiny):
    def logits(device, **properties):
        halve = lambda event: event.kind == "layer" and event.step < 2 and event.assign(event.array / 2)  # noqa: E731
        stepper = od.Stepper(tiny, device, taps="model.layers.1", hooks=halve, **properties).start(list(range(5, 67)))
        return np.stack([stepper.step(force=7).logits for _ in range(5)])

    od.assert_close(logits("NPU", **UNSPLIT), logits("CPU", KV_CACHE_PRECISION="f32", **F32), atol=1e-3)


def test_a_prompt_over_the_npus_limit_is_refused_with_both_lengths(tiny):
    with pytest.raises(od.OvdebugError, match=r"65 tokens.*is 64"):
        od.Stepper(tiny, "NPU", **UNSPLIT).start([5] * 65)
    assert od.diagnose(tiny, "sky " * 70, device="NPU", **UNSPLIT).findings[0].setting == "MAX_PROMPT_LEN"


@pytest.mark.parametrize(("device", "options"), [("NPU", UNSPLIT), ("CPU", {"portable": True} | F32)])
def test_an_untappable_pipeline_gives_its_tokens_and_a_replay_gives_the_layers(
    tiny, tiny_reference, tmp_path, device, options
):
    chunks = []
    with (
        od.record(tmp_path) as hook,
        od.open_pipeline(genai.LLMPipeline, tiny, device, taps="**", hooks=hook, **options) as pipe,
    ):
        text = pipe.generate(PROMPT, max_new_tokens=6, streamer=chunks.append)
    assert text == "".join(chunks) == tiny_reference.run.text
    assert od.Trace(tmp_path).tokens == tiny_reference.tokens
    assert od.diff(tmp_path, tiny_reference)
    assert "replay" in od.Trace(tmp_path).run.notes[0]


def test_a_planted_fault_is_found_through_the_npu_plugin(tiny, tmp_path):
    assert od.diagnose(tiny, PROMPT, device="NPU", max_new_tokens=4, **UNSPLIT).findings == ()
    export, name = od.export(models.DISTILGPT2), "transformer.h.3.mlp.c_fc"
    broken = plants.scaled(export, tmp_path / "m", name, 1.2)
    [finding] = od.diagnose(broken, PROMPT, export, device="NPU", max_new_tokens=3, **NPU).findings
    assert (finding.layer, finding.confirmed) == (name, True)
