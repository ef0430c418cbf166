"""Faults rebuilt from public reports, and their variations, in f32 and in 16 bits."""

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest
from safetensors.numpy import load_file

import ovdebug as od
from tests import models, plants
from tests.models import PROMPT
from tests.scripts import llm

STORY = "Tell me a story about the sea, the ship and the storm."
K_PROJ = "model.layers.0.self_attn.k_proj"


def first(model, reference, prompt=None, **options):
    result = od.diagnose(model, prompt, reference, **{"max_new_tokens": 6} | options)
    assert result.findings, result
    return result.findings[0]


def said(finding):
    return finding.cause, finding.layer or finding.setting, finding.confirmed


def test_every_k_proj_of_an_int8_model_is_a_tenth_too_large(precision, tiny_reference, tmp_path):
    broken = plants.edit_graph(
        models.tiny(variant="int8"), tmp_path / "m", plants.in_every_block("self_attn.k_proj", 1.1)
    )
    assert said(first(broken, tiny_reference, **precision)) == ("layer", K_PROJ, True)


@pytest.fixture(scope="module")
def awq(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq") / "model"
    return models.compress(tiny, folder, mode="int4_asym", group_size=32, awq=True)


@pytest.mark.slow
def test_awqs_scales_cancel(precision, awq, tiny):
    result = od.diagnose(awq, STORY * 4, tiny, max_new_tokens=16, **precision)
    assert said(result.findings[0]) == ("weight-compression", None, True)
    assert any("the scales cancel" in note for note in result.notes)


@pytest.mark.parametrize(("part", "gain"), [("self_attn.k_proj", 1.1), ("mlp.up_proj", 2)])
def test_awq_excuses_no_module(part, gain, precision, awq, tiny, tmp_path):
    broken = plants.edit_graph(awq, tmp_path / "m", plants.in_every_block(part, gain))
    finding = first(broken, tiny, PROMPT, **precision)
    assert (finding.cause, finding.layer.startswith(f"model.layers.0.{part.partition('.')[0]}")) == ("layer", True)


@pytest.fixture(scope="module")
def biased_smollm(smollm, tmp_path_factory):
    return plants.edit_graph(smollm, tmp_path_factory.mktemp("biased") / "model", plants.biased_logit(2, 25))


@pytest.mark.slow
def test_one_wrong_logit_of_a_real_vocabulary(precision, biased_smollm, record_original):
    reference = record_original(models.SMOLLM)
    assert said(first(biased_smollm, reference, max_new_tokens=2, **precision)) == ("layer", "lm_head", True)


def test_a_tokenizer_that_adds_a_space(precision, tiny, tmp_path):
    from openvino_tokenizers import convert_tokenizer
    from tokenizers import pre_tokenizers

    tokenizer, folder = models.make_tokenizer(), models.copy_of(tiny, tmp_path / "m")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    ov.save_model(convert_tokenizer(tokenizer), folder / "openvino_tokenizer.xml")
    finding = first(folder, tiny, "sky is blue", chat_template=False, **precision)
    assert (finding.cause, finding.summary, finding.confirmed) == ("input", "the tokenizer adds white space", True)


def test_a_damaged_model_cache_is_not_answered_with_the_backend_in_use(precision, tiny, tiny_reference, tmp_path):
    properties = {"CACHE_DIR": str(tmp_path / "cache"), "ATTENTION_BACKEND": "SDPA"} | precision
    # What is emulated is compiled anew, so there the cache is met in f32.
    properties = properties | models.F32 if properties.pop("emulate", None) else properties
    llm(tiny, **properties)
    weight = load_file(models.tiny(variant="original") / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    plants.damage_cache(tmp_path / "cache", weight)
    finding = first(tiny, tiny_reference, **properties)
    assert said(finding) == ("runtime-setting", "CACHE_DIR", True)
    assert "SDPA" not in finding.advice


@pytest.mark.slow
def test_a_row_that_is_all_masked(precision, tiny, tmp_path):
    broken, prompts = plants.edit_graph(tiny, tmp_path / "m", plants.unguarded_softmax), [PROMPT, STORY]
    assert said(first(broken, tiny, prompts, max_new_tokens=2, **precision)) == (
        "overflow",
        "model.layers.0.self_attn",
        True,
    )
    with (
        pytest.raises(od.NonFiniteError, match=r"model.layers.0 has \d+ NaN in the padding"),
        od.open_pipeline(
            genai.LLMPipeline, broken, "CPU", taps="model.layers.*", hooks=od.StopOnNan(), **precision
        ) as pipe,
    ):
        pipe.generate(prompts, max_new_tokens=1)


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    return models.with_sharp_attention(tmp_path_factory.mktemp("sharp"))


@pytest.mark.slow
def test_the_stock_fp16_export_rounds_the_rotary_frequencies(precision, sharp, record_original):
    """A fault of the exporter itself, with nothing planted."""
    prompt = " ".join(np.random.default_rng(0).choice(STORY.split(), 300))
    finding = first(sharp[1], record_original(sharp[0], prompt), **precision)
    assert (finding.cause, finding.layer, finding.origin) == ("layer", "model.rotary_emb", "export")
    assert "stored as f16" in " ".join(finding.evidence)


@pytest.fixture(scope="module")
def outlier(tiny, tmp_path_factory):
    """An fp32 model in which one huge channel of each MLP is never used, and its int8 form."""

    def edit(model):
        for block in range(4):
            up, down = (plants.weight_constant(model, f"model.layers.{block}.mlp.{x}_proj") for x in ("up", "down"))
            plants.rewrite(up, lambda values: values * np.where(np.arange(len(values)) == 5, 300, 1)[:, None])
            plants.rewrite(down, lambda values: values * (np.arange(values.shape[1]) != 5))

    folder = tmp_path_factory.mktemp("outlier")
    fp32 = plants.edit_graph(tiny, folder / "fp32", edit)
    return fp32, models.compress(fp32, folder / "int8", mode="int8_asym")


@pytest.mark.slow
def test_a_huge_channel_swamps_its_group_of_activations(precision, outlier):
    result = od.diagnose(
        outlier[1], PROMPT, outlier[0], max_new_tokens=6, DYNAMIC_QUANTIZATION_GROUP_SIZE=128, **precision
    )
    # Only some CPUs quantise activations, and none in bf16. Elsewhere the model is as good as its weights.
    grouped, plain = (
        od.Stepper(outlier[1], DYNAMIC_QUANTIZATION_GROUP_SIZE=size, **precision).start(PROMPT).step().logits
        for size in (128, 0)
    )
    is_quantised = (grouped != plain).any()
    cause = ("runtime-setting", "DYNAMIC_QUANTIZATION_GROUP_SIZE") if is_quantised else ("weight-compression", None)
    assert cause in [said(one)[:2] for one in result.findings[: 1 if is_quantised else None]]
    assert not [one for one in result.findings if "int8" in one.advice or one.cause == "layer"]
