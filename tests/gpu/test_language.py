"""Whole language models on the GPU plugin. GenAI's own pipeline on the CPU in f32 is the oracle."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.diagnosis.steps.reply import LateError
from ovdebug.kinds.gap import TOLERABLE_LOSS
from tests import architectures, models, plants
from tests.gpu import PROMPT
from tests.gpu.bugs import normed
from tests.models import F32

MLP = "model.layers.2.mlp"
slow = pytest.mark.slow


def with_default_cache(variant, folder):
    """Return a tiny Llama that takes 2,048 tokens. A compressed one leaves its cache to the plugin, as exports do."""

    def edit(model):
        if variant != "fp32":
            model.set_rt_info({}, "runtime_options")

    edited = plants.edit_graph(models.tiny(variant=variant), folder / "edited", edit)
    return plants.edit_json(edited, folder / "model", "config.json", max_position_embeddings=2048)


def text_of(folder, device, **properties):
    return genai.LLMPipeline(folder, device, **properties).generate(PROMPT, max_new_tokens=8)


@slow
@pytest.mark.parametrize("backend", ["PA", "SDPA"])
@pytest.mark.parametrize("words", [0, 750], ids=["short", "long"])
@pytest.mark.parametrize("variant", ["fp32", "int8", "int4"])
def test_a_healthy_llama_gets_no_blame(variant, words, backend, tmp_path):
    prompt = " ".join([*np.random.default_rng(0).choice(models.CORPUS[0].split(), words), PROMPT])
    model = with_default_cache(variant, tmp_path)
    result = od.diagnose(model, prompt, device="GPU", max_new_tokens=8, ATTENTION_BACKEND=backend)
    found = [one for one in result.findings if one.cause != "near-tie"]
    if found and result.properties["KV_CACHE_PRECISION"] == "u4":
        # So narrow a cache is named if it costs the whole reply more than is tolerated.
        cost = found.pop(0)
        [whole] = [one for one in cost.also if isinstance(one, LateError)]
        assert (cost.setting, cost.confirmed, whole.gap.kl >= TOLERABLE_LOSS) == ("KV_CACHE_PRECISION", True, True)
    assert [*map(str, found)] == []
    assert len(result.actual.prompt_ids) >= (1000 if words else 17)
    assert result.backend == backend
    if backend == "PA":
        assert result.properties["KV_CACHE_PRECISION"] == {"fp32": "f16", "int8": "i8", "int4": "u4"}[variant]


@slow
@pytest.mark.parametrize(
    ("edit", "layer"),
    [
        pytest.param(plants.trade_scale(f"{MLP}.up_proj", f"{MLP}.down_proj", 2.0**14), MLP, id="inside an MLP"),
        pytest.param(plants.scale_weight(f"{MLP}.down_proj", 2.0**16), f"{MLP}.down_proj", id="residual"),
    ],
)
def test_a_llama_that_overflows_gives_the_references_text_once_fixed(edit, layer, tiny, tmp_path):
    model = plants.edit_graph(tiny, tmp_path / "m", edit)
    before = {path.name: path.read_bytes() for path in model.iterdir()}
    result = od.diagnose(model, PROMPT, device="GPU", max_new_tokens=8, fix=tmp_path / "fix")
    [finding] = result.findings
    assert (finding.cause, finding.layer, finding.origin, finding.confirmed) == ("overflow", layer, "plugin", True)
    assert text_of(tmp_path / "fix", "GPU") == text_of(model, "CPU", **F32) != text_of(model, "GPU")
    assert result.mended.slowdown > 0
    assert before == {path.name: path.read_bytes() for path in model.iterdir()}


@slow
def test_a_prompt_as_long_as_the_last_goes_wrong_after_a_reply_of_one_token(tiny, tmp_path):
    """A fault of the plugin in 2026.4.1, with nothing planted."""
    ids = od.to_tensor([list(range(80, 97))])
    with od.capture(tmp_path / "case"):
        pipeline = genai.LLMPipeline(tiny, "GPU", ATTENTION_BACKEND="SDPA")
        first, second = (pipeline.generate(ids, max_new_tokens=1).tokens for _ in range(2))
    findings = od.diagnose(tmp_path / "case").findings
    expected = [] if first == second else [("state", 1, True, {"fresh_pipeline": True})]
    assert [(one.cause, one.call, one.confirmed, one.fix) for one in findings] == expected


def norm_of_each_head(x):
    heads = ops.reshape(x, np.array([0, 0, 4, 16]), True)
    return ops.reshape(normed(heads, np.float32([1.5])), np.array([0, 0, 64]), True)


@slow
def test_a_faulty_fusion_is_found_inside_a_llama(tiny, tmp_path):
    """With SDPA, since paged attention of that release is itself unsteady on the software GPU."""
    module = "model.layers.1.self_attn.q_proj"
    model = plants.edit_graph(tiny, tmp_path / "m", plants.behind_output(module, norm_of_each_head))
    asked = {"device": "GPU", "max_new_tokens": 8, "ATTENTION_BACKEND": "SDPA"}
    result = od.diagnose(model, PROMPT, release="2026.3", fix=tmp_path / "fix", **asked)
    finding = result.findings[0]
    assert (finding.cause, finding.origin, finding.confirmed) == ("layer", "plugin", True)
    assert module.startswith(finding.layer)
    assert finding.kernel.startswith("rms")
    assert len(finding.op) <= 7
    fixed = od.diagnose(tmp_path / "fix", PROMPT, model, release="2026.3", **asked)
    assert fixed.actual.text == text_of(model, "CPU", **F32)
    assert od.diagnose(model, PROMPT, **asked).healthy


@pytest.mark.slow
def test_a_hybrids_wrong_reply_is_no_tie_of_its_routers_because_sdpa_is_right_in_f32(tmp_path):
    model, ids = architectures.model("lfm2_moe"), ov.Tensor(np.arange(37, 54)[None])
    right = genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **F32).generate(ids, max_new_tokens=4).tokens
    with od.capture(tmp_path / "case"):
        assert genai.LLMPipeline(model, "GPU").generate(ids, max_new_tokens=4).tokens != right
    assert not od.diagnose(tmp_path / "case").healthy
