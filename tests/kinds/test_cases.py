"""The samples as users' scripts, at the default precision: captured, then diagnosed."""

import json
import runpy

import numpy as np
import openvino_genai as genai
import pytest
import soundfile
from PIL import Image

import ovdebug as od
from ovdebug.kinds.registry import KINDS
from ovdebug.models.pipelines import NOT_DIAGNOSED
from ovdebug.runners.media import as_sound
from tests import models, plants, staged_faults, staged_models
from tests.commands import ROOT, assert_refused, ovdebug, strict_json
from tests.models import F32
from tests.staged_faults import DOCUMENTS, blame


@pytest.fixture
def capture(tmp_path, monkeypatch):
    def run(sample, *arguments):
        monkeypatch.setattr("sys.argv", [sample, *map(str, arguments)])
        with od.capture(tmp_path / "case"):
            runpy.run_path(str(ROOT / "samples" / f"{sample}.py"))
        return tmp_path / "case"

    return run


def all_are_right(result):
    return {stage.verdict for stage in result.stages} == {"right"} and blame(result) == []


@pytest.mark.slow
def test_the_default_pooling_is_wrong_for_minilm_and_the_reranker_is_right(capture):
    case = capture("search_texts")
    done = ovdebug("diagnose", case, "--call", 0, "--reference", models.MINILM, "--json")
    [finding] = strict_json(done)["findings"]
    assert (done.returncode, finding["cause"], finding["confirmed"], finding["call"]) == (1, "postprocessing", True, 0)
    assert (finding["fix"], finding["file"]) == ({"properties": {"pooling_type": "MEAN"}}, "1_Pooling/config.json")
    assert "'CLS'" in finding["evidence"][0]
    assert "KV_CACHE_PRECISION" not in strict_json(done)["properties"]
    assert all_are_right(od.diagnose(case, call=2, reference=staged_models.RERANKER))


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
@pytest.mark.slow
def test_a_chat_with_a_picture_in_each_turn_gets_no_blame(family, capture, tmp_path):
    for number in range(2):
        Image.fromarray(staged_models.picture(number, 60 + 30 * number)).save(tmp_path / f"{number}.png")
    case = capture("chat_about_pictures", staged_models.tiny(family), *sorted(tmp_path.glob("*.png")))
    result = od.diagnose(case, reference=staged_models.tiny(family, "original"), max_new_tokens=4)
    assert all_are_right(result), str(result.findings)
    assert (result.verdict, result.calls_checked) == ("healthy", 2)
    assert {one.call for one in result.coverage if one.step == "vision encoder" and one.checked} == {0, 1}


@pytest.mark.slow
def test_a_transcript_of_two_windows_gets_no_blame(capture, tmp_path):
    spoken = as_sound(staged_models.speech(tmp_path / "a.wav", "two sentences"))
    soundfile.write(tmp_path / "b.wav", [*spoken, *[0.0] * 440_000, *spoken], 16_000)
    result = od.diagnose(capture("transcribe", tmp_path / "b.wav"), reference=models.WHISPER)
    assert all_are_right(result), str(result.findings)
    assert result.actual.text.lower().count("blue") == 2


def test_a_picture_gets_no_blame_from_the_same_noise_and_timesteps_with_fractions(capture, tmp_path):
    euler = {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "linspace"}
    model, original = (
        plants.edit_json(staged_models.tiny("diffusion", x), tmp_path / x, "scheduler/scheduler_config.json", **euler)
        for x in ("fp32", "original")
    )
    index = json.loads((original / "model_index.json").read_text()) | {"scheduler": ["diffusers", euler["_class_name"]]}
    (original / "model_index.json").write_text(json.dumps(index))
    result = od.diagnose(capture("generate_image", model), reference=original)
    assert all_are_right(result), str(result.findings)
    [exhibit] = result.exhibits
    assert exhibit.expected.std() > 20


def test_without_an_original_the_model_is_its_own_reference_and_says_so(tmp_path):
    subject = staged_faults.subject("rerank", tmp_path)
    result = subject.diagnose(reference=None)
    assert (result.healthy, result.self_reference) == (True, True)
    assert [stage.verdict for stage in result.stages] == ["not checked", "right", "not checked"]


@pytest.mark.slow
def test_fine_detail_hides_no_fault_of_the_pixels_and_a_stop_token_is_the_users_choice(tmp_path):
    subject = staged_faults.subject("llava", tmp_path)
    page = np.random.default_rng(0).choice(np.uint8([0, 255]), (600, 800, 1), p=[0.2, 0.8]).repeat(3, axis=2)
    original = staged_models.with_picture_settings(subject.original, tmp_path / "original", do_normalize=False)
    stops = {"stop_token_ids": list(range(4, 340))}
    result = subject.diagnose(reference=original, images=page, generation=stops, **F32)
    assert [stage.name for stage in result.stages if stage.verdict != "right"] == ["picture"]
    assert "do_normalize=False" in " ".join(result.findings[0].evidence)


@pytest.mark.slow
def test_a_setting_that_is_wrong_in_two_files_is_not_called_harmless_in_either(tmp_path):
    subject = staged_faults.subject("llava", tmp_path)
    model = staged_models.with_picture_settings(subject.export, tmp_path / "model", size={"shortest_edge": 40})
    result = subject.diagnose(model, **F32)
    [finding] = result.findings
    [note] = [note for note in result.notes if note.startswith("size ")]
    assert (finding.setting, finding.confirmed) == ("size", True)
    assert f"GenAI follows {finding.file}" in note


@pytest.mark.slow
def test_compressed_weights_are_not_taken_for_a_fault(tmp_path):
    subject = staged_faults.subject("llava", tmp_path)
    result = subject.diagnose(staged_models.as_int8(subject.export, tmp_path / "int8"), **models.precision(16))
    assert blame(result, "int8") == []
    assert result.weights_checked > 50


def test_padding_on_the_wrong_side_is_named(tmp_path):
    """BERT counts positions from the start of the padding."""
    with od.capture(tmp_path / "case"):
        config = genai.TextEmbeddingPipeline.Config(
            pooling_type=genai.TextEmbeddingPipeline.PoolingType.MEAN, padding_side="left"
        )
        genai.TextEmbeddingPipeline(od.export(models.MINILM), "CPU", config).embed_documents(DOCUMENTS)
    [finding] = od.diagnose(tmp_path / "case").findings
    assert (finding.cause, finding.setting, finding.confirmed) == ("preprocessing", "padding_side", True)


@pytest.mark.slow
def test_a_fixed_copy_has_the_references_setting(tmp_path):
    subject, fault = staged_faults.subject("llava", tmp_path), staged_faults.changed_mean("llava")
    result = fault.diagnose(subject, tmp_path / "model", reference=subject.export, fix=tmp_path / "fix", **F32)
    original, broken, fixed = (
        json.loads((folder / "preprocessor_config.json").read_text())["image_mean"]
        for folder in (subject.export, tmp_path / "model", tmp_path / "fix")
    )
    assert result.mended, result.notes
    assert fixed == original != broken


def test_inputs_that_a_model_does_not_take_are_refused(tiny, tmp_path):
    Image.fromarray(staged_models.picture()).save(picture := tmp_path / "a.png")
    whisper = od.export(models.WHISPER)
    assert_refused(ovdebug("diagnose", tiny, "-p", "hi", "--image", picture), "text alone")
    assert_refused(ovdebug("diagnose", whisper, "-p", "hi"), "WhisperPipeline", "--audio")
    assert_refused(ovdebug("diagnose", whisper, "--audio", picture), picture, "WAV")
    assert_refused(ovdebug("diagnose", od.export(staged_models.RERANKER), "-p", "hi"), "--document")
    assert_refused(ovdebug("run", tiny, "-p", "hi", "--property", "pooling_type=MEAN"), "pooling_type")


def image_to_image(model):
    start = od.to_tensor(staged_models.picture(0, 24, 20)[None])
    genai.Image2ImagePipeline(model, "CPU").generate("sky", start, num_inference_steps=4, strength=0.6)


def inpaint(model):
    mask = np.zeros((1, 24, 20, 3), np.uint8)
    mask[:, 6:18, 4:12] = 255
    pictures = map(od.to_tensor, (staged_models.picture(0, 24, 20)[None], mask))
    genai.InpaintingPipeline(model, "CPU").generate("sky", *pictures, num_inference_steps=3)


def film(model):
    genai.Text2VideoPipeline(model, "CPU").generate("the sky", height=32, width=64, num_frames=9, num_inference_steps=3)


def embed(model):
    pipe = genai.EmbeddingPipeline(model, "CPU", pooling_type=genai.TextEmbeddingPipeline.PoolingType.MEAN)
    pipe.embed(["the sea", "sky"])
    pipe.embed(text="sea", embedding_prompt="why ")


def with_weight(part, module):
    return lambda model, folder: plants.edit_graph(model, folder, plants.scale_weight(module, 1.5), part)


def with_kernel(model, folder):
    def edit(graph):
        [kernel] = plants.constants(plants.own_ops(graph, "encoder.conv_in", "Convolution")[0], 1)
        plants.rewrite(kernel, lambda values: values * 1.5)

    return plants.edit_graph(model, folder, edit, "vae_encoder/openvino_model")


def with_schedule(**settings):
    return lambda model, folder: plants.edit_json(model, folder, "scheduler/scheduler_config.json", **settings)


@pytest.mark.parametrize(
    ("script", "family", "plant", "named"),
    [
        (image_to_image, "diffusion", with_kernel, "encoder.conv_in"),
        pytest.param(inpaint, "diffusion", with_schedule(beta_end=0.05), "beta_end", marks=pytest.mark.slow),
        pytest.param(film, "video", with_schedule(shift_terminal=0.4), "shift_terminal", marks=pytest.mark.slow),
        (embed, "embed", with_weight("openvino_model", "encoder.layer.1.output.dense"), "encoder.layer.1.output.dense"),
    ],
    ids=["image_to_image", "inpaint", "film", "embed"],
)
def test_a_healthy_script_passes_and_a_planted_fault_is_named(script, family, plant, named, tmp_path):
    model, original = (staged_models.tiny(family, variant) for variant in ("fp32", "original"))
    for name, folder in (("right", model), ("wrong", plant(model, tmp_path / "model"))):
        with od.capture(tmp_path / name):
            script(folder)
    healthy = od.diagnose(tmp_path / "right", reference=original)
    assert healthy.healthy and all_are_right(healthy), str(healthy)
    [finding] = od.diagnose(tmp_path / "wrong", reference=original).findings
    assert (finding.layer or finding.setting, finding.confirmed, finding.origin) == (named, True, "export")


@pytest.mark.slow
def test_a_video_is_replayed_and_checked_against_an_export(tmp_path):
    frames, model = np.stack([staged_models.picture(n, 56, 56) for n in range(4)]), staged_models.tiny("qwen2_vl")
    module, part = "merger.mlp.0", "openvino_vision_embeddings_merger_model"
    for name, folder in (("right", model), ("wrong", with_weight(part, module)(model, tmp_path / "model"))):
        with od.capture(tmp_path / name):
            genai.VLMPipeline(folder, "CPU", **F32).generate("What?", videos=[od.to_tensor(frames)], max_new_tokens=3)
    assert od.diagnose(tmp_path / "right").healthy
    assert od.diagnose(tmp_path / "wrong", reference=model).findings[0].layer == module
    assert od.diagnose(tmp_path / "right", reference=staged_models.tiny("qwen2_vl", "original")).verdict == "incomplete"


def test_a_seed_that_a_video_does_not_take_is_named(tmp_path):
    sizes = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 2}
    with od.capture(tmp_path / "case"):
        pipe = genai.Text2VideoPipeline(staged_models.tiny("video"), "CPU", **F32)
        first, second = (pipe.generate("sky", rng_seed=seed, **sizes).video.data.copy() for seed in (1, 2))
    np.testing.assert_array_equal(first, second)
    finding = od.diagnose(tmp_path / "case").findings[0]
    assert "rng_seed" in finding.summary and "generator" in finding.advice


def test_a_pipeline_that_is_not_replayed_is_no_pass(tmp_path):
    with od.capture(tmp_path / "case"):
        genai.EmbeddingPipeline(staged_models.tiny("qwen2_vl"), "CPU").embed(["the sea"])
        genai.TextEmbeddingPipeline(staged_models.tiny("embed"), "CPU", **F32).embed_query("the sea")
    result = od.diagnose(tmp_path / "case")
    assert result.verdict == "incomplete"
    assert NOT_DIAGNOSED["EmbeddingPipeline"] in str(result)


def test_each_of_genais_pipelines_is_diagnosed_or_named_with_its_reason():
    names = {name for name in dir(genai) if name.endswith("Pipeline")}
    assert names == {*KINDS, *NOT_DIAGNOSED} & names and not {*KINDS} & {*NOT_DIAGNOSED}
    manual = (ROOT / "docs" / "pipelines.md").read_text(encoding="utf-8")
    assert [name for name in names - {"LLMPipeline", "ContinuousBatchingPipeline"} if f"`{name}`" not in manual] == []
