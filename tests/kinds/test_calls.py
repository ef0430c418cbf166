"""Calls of pipelines that embed and rank: their limits, their errors, and each of their inputs."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from tests import models, plants, staged_models
from tests.commands import assert_refused, ovdebug
from tests.models import F32
from tests.staged_models import WORDS

TEXT = " ".join(WORDS)


@pytest.fixture(scope="module")
def unmasked(tmp_path_factory):
    """An encoder that ignores its attention mask."""

    def edit(model):
        plants.after(model.input("attention_mask").get_node(), lambda x: ops.maximum(x, np.int64(1)))

    return plants.edit_graph(staged_models.tiny("embed"), tmp_path_factory.mktemp("unmasked") / "m", edit)


def embedded(model, texts, folder, **properties):
    with od.capture(folder / "case"):
        genai.TextEmbeddingPipeline(model, "CPU", **properties).embed_documents(texts)
    return folder / "case"


def batch_error(model, texts, **properties):
    pipe = genai.TextEmbeddingPipeline(model, "CPU", **{k: v for k, v in properties.items() if v is not None})
    together, alone = np.array(pipe.embed_documents(texts)), np.array([pipe.embed_documents([x])[0] for x in texts])
    return np.linalg.norm(together - alone, axis=1).max()


@pytest.mark.slow
@pytest.mark.parametrize("properties", [F32, {"INFERENCE_PRECISION_HINT": "bf16"}], ids=["f32", "bf16"])
def test_a_small_fault_of_padding_hides_neither_in_a_cache_that_is_not_there_nor_in_16_bits(
    properties, unmasked, tmp_path
):
    texts = [TEXT, " ".join(WORDS[:-1])]
    assert 0.005 < batch_error(unmasked, texts, **F32) < 0.06
    [finding] = od.diagnose(embedded(unmasked, texts, tmp_path, **properties)).findings
    assert (finding.setting, finding.confirmed, finding.fix) == ("batch", True, {"batch": False})
    assert od.diagnose(tmp_path / "case", moved_model=staged_models.tiny("embed"), **properties).healthy


@pytest.mark.slow
def test_a_setting_that_only_widens_the_limit_cures_nothing(unmasked, tmp_path):
    model, texts = staged_models.as_int8(unmasked, tmp_path / "int8"), [TEXT, " ".join(WORDS[:-3])]
    given = F32 | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    assert 0.01 < batch_error(model, texts, **given) < 0.15
    assert [one.fix for one in od.diagnose(embedded(model, texts, tmp_path, **given)).findings] == [{"batch": False}]


def test_a_call_that_raises_is_a_finding_with_a_tested_length(tmp_path):
    with od.capture(tmp_path / "case"):
        pipe = genai.TextEmbeddingPipeline(staged_models.tiny("embed"), "CPU", **F32)
        pipe.embed_query("story " * 40)
        with pytest.raises(RuntimeError):
            pipe.embed_query("a " * 70)
    [finding] = od.diagnose(tmp_path / "case").findings
    assert (finding.cause, finding.call, finding.confirmed) == ("capacity", 1, True)
    assert genai.TextEmbeddingPipeline(staged_models.tiny("embed"), "CPU", **finding.fix["properties"]).embed_query(
        "a " * 70
    )


def test_calls_that_are_started_and_waited_for_are_judged_as_any_other(tmp_path):
    with od.capture(tmp_path / "case"):
        pipe = genai.TextEmbeddingPipeline(staged_models.tiny("embed"), "CPU", **F32)
        pipe.embed_query("sky")
        pipe.start_embed_documents_async(["the sea", "sky"])
        pipe.wait_embed_documents()
        ranker = genai.TextRerankPipeline(staged_models.tiny("rank"), "CPU", **F32)
        ranker.start_rerank_async("sky", ["the sea", "sky"])
        ranker.wait_rerank()
    result = od.diagnose(tmp_path / "case")
    assert (result.verdict, result.calls_checked) == ("healthy", 3)


def test_a_nan_of_the_model_is_not_held_against_genai(tmp_path):
    edit = plants.behind_output("encoder.layer.1.intermediate.dense", plants.times(np.nan))
    result = od.diagnose(plants.edit_graph(staged_models.tiny("embed"), tmp_path / "m", edit), "sky", **F32)
    assert [one.cause for one in result.findings] == ["overflow"]


def test_a_reranker_that_returns_nothing_is_no_pass(tmp_path):
    with od.capture(tmp_path / "case"):
        assert genai.TextRerankPipeline(staged_models.tiny("rank"), "CPU", top_n=0).rerank("sky", ["sea", "sky"]) == []
    [finding] = od.diagnose(tmp_path / "case").findings
    assert (finding.setting, finding.origin, finding.confirmed) == ("top_n", "application", True)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "reference"), [("fp32", "original"), ("int8", "fp32")])
def test_a_fault_that_only_a_shorter_input_shows_is_found(weights, reference, tmp_path):
    from openvino_tokenizers import convert_tokenizer

    embed = staged_models.tiny("embed")
    model = models.copy_of(embed, tmp_path / "m") if weights == "fp32" else staged_models.as_int8(embed, tmp_path / "m")
    for name in ("openvino_tokenizer.xml", "openvino_tokenizer.bin"):
        (model / name).unlink()
    ov.save_model(convert_tokenizer(staged_models.word_tokenizer(lowercase=False)), model / "openvino_tokenizer.xml")
    with od.capture(tmp_path / "case"):
        pipe = genai.TextEmbeddingPipeline(model, "CPU")
        for text in ("the sea", TEXT, "Blue Sky"):
            pipe.embed_query(text)
    result = od.diagnose(tmp_path / "case", reference=staged_models.tiny("embed", reference))
    assert (result.findings[0].stage, result.findings[0].call) == ("tokens", 2)


@pytest.mark.slow
def test_many_healthy_calls_are_all_compared_and_one_is_followed(tmp_path):
    with od.capture(tmp_path / "case"):
        pipe = genai.TextEmbeddingPipeline(staged_models.tiny("embed"), "CPU")
        for length in range(1, 9):
            pipe.embed_query(" ".join(WORDS[:length]))
    result = od.diagnose(tmp_path / "case", reference=staged_models.tiny("embed", "original"))
    assert (result.verdict, result.calls_checked, result.call) == ("healthy", 8, 7)
    assert {one.call for one in result.coverage if one.step == "model" and one.checked} == {*range(8)}


@pytest.mark.slow
def test_a_bundle_of_a_staged_pipeline_names_the_layer_elsewhere(tmp_path):
    embed, name = staged_models.tiny("embed"), "encoder.layer.1.intermediate.dense"
    broken = plants.scaled(embed, tmp_path / "m", name, 2)
    assert od.diagnose(broken, TEXT, bundle=tmp_path / "run.zip", **F32).healthy
    by_copy = od.diagnose(tmp_path / "run.zip", moved_model=embed)
    by_original = od.diagnose(tmp_path / "run.zip", reference=staged_models.tiny("embed", "original"))
    assert [(one.findings[0].layer, one.findings[0].confirmed) for one in (by_copy, by_original)] == [(name, True)] * 2


@pytest.mark.slow
def test_a_staged_pipelines_reference_is_kept(tmp_path, monkeypatch):
    models_, said = [staged_models.tiny("embed", one) for one in ("fp32", "original")], []
    monkeypatch.setenv("OVDEBUG_CACHE", str(tmp_path))
    monkeypatch.delenv("OVDEBUG_KEEP")
    first, second = (od.diagnose(models_[0], TEXT, models_[1], progress=said.append, **F32) for _ in range(2))
    assert ["kept" in line for line in said if line.startswith("Running the reference")] == [False, True]
    assert (second.healthy, second.stages) == (True, first.stages)


def test_what_does_not_fit_in_memory_is_refused_for_every_kind(tmp_path, monkeypatch):
    x = ops.parameter([-1, 1], np.float32, name="x")
    ov.save_model(ov.Model([ops.relu(ops.matmul(x, x, False, True))], [x]), tmp_path / "square.xml")
    np.save(tmp_path / "x.npy", np.ones((20_000, 1), np.float32))
    monkeypatch.setenv("OVDEBUG_MEMORY", "4")
    assert_refused(ovdebug("diagnose", tmp_path / "square.xml", "--input", f"x={tmp_path / 'x.npy'}"), "smaller inputs")
    monkeypatch.setenv("OVDEBUG_MEMORY", "0.5")
    assert_refused(ovdebug("diagnose", staged_models.tiny("embed"), "-p", TEXT), "of memory")
