"""The pipelines that speak: SpeechT5, whose dropout is random, and Qwen3-Omni."""

import runpy
import shutil

import numpy as np
import openvino_genai as genai
import pytest
from PIL import Image

import ovdebug as od
from ovdebug.checks.coverage import Compared, NoOracle
from ovdebug.checks.precision import ALIKE
from ovdebug.kinds.staged import sounds
from tests import plants, staged_models
from tests.commands import ovdebug, strict_json
from tests.kinds.test_cases import all_are_right, with_weight
from tests.models import F32, copy_of

DENSE = "speecht5.decoder.wrapped_decoder.layers.0.feed_forward.output_dense"


def captured(folder, script, model):
    with od.capture(folder):
        script(model)
    return folder


def speak(model):
    pipe = genai.Text2SpeechPipeline(model, "CPU")
    config = pipe.get_generation_config()
    config.maxlenratio = 3
    pipe.set_generation_config(config)
    pipe.generate("the sky", od.to_tensor(np.random.default_rng(0).normal(size=(1, 512)).astype(np.float32)))


def reasons(result):
    return {one.reason for one in result.coverage}


def test_each_build_of_speecht5_speaks_otherwise():
    """This is why its runs are compared with a fixed dropout."""
    pipes = [genai.Text2SpeechPipeline(staged_models.tiny("speaker"), "CPU", **F32) for _ in range(2)]
    assert not np.array_equal(*(pipe.generate("the sky").speeches[0].data for pipe in pipes))


def test_healthy_speech_passes_and_a_fault_of_the_decoder_is_named(tmp_path):
    model, original = (staged_models.tiny("speaker", variant) for variant in ("fp32", "original"))
    healthy = od.diagnose(captured(tmp_path / "right", speak, model), reference=original)
    assert healthy.healthy and all_are_right(healthy), str(healthy)
    assert NoOracle.RANDOM_DROPOUT in reasons(healthy)
    wrong = with_weight("openvino_decoder_model", DENSE)(model, tmp_path / "model")
    [finding] = od.diagnose(captured(tmp_path / "wrong", speak, wrong), reference=original).findings
    assert (finding.stage, finding.layer, finding.confirmed, finding.origin) == ("decoder", DENSE, True, "export")


@pytest.mark.slow
def test_without_a_reference_speech_passes_and_a_batch_that_repeats_one_sound_is_named(tmp_path):
    def batch(model):
        result = genai.Text2SpeechPipeline(model, "CPU").generate(["the sky", "tell me a story"], maxlenratio=2.0)
        np.testing.assert_array_equal(*(one.data for one in result.speeches))

    model = staged_models.tiny("speaker")
    healthy = od.diagnose(captured(tmp_path / "right", speak, model))
    assert (healthy.healthy, healthy.self_reference) == (True, True)
    [finding] = od.diagnose(captured(tmp_path / "wrong", batch, model)).findings
    assert (finding.setting, finding.confirmed, finding.origin) == ("batch", True, "genai")


def test_a_speaking_model_that_is_not_speecht5_is_refused_with_the_reason(tmp_path):
    case = captured(tmp_path / "case", speak, model := copy_of(staged_models.tiny("speaker"), tmp_path / "model"))
    (model / "config.json").write_text('{"architectures": ["KokoroModel"]}')
    with pytest.raises(od.OvdebugError, match="only for SpeechT5"):
        od.diagnose(case)


def test_a_sound_is_alike_only_with_about_the_same_length_and_spectrum():
    low, high = (np.sin(np.arange(4000) * step) for step in (0.3, 2.0))

    def apart(sound):
        return sounds.distance(sounds.as_rows([sound]), sounds.as_rows([low]))

    assert apart(low * 1.01) == pytest.approx(0.01, rel=0.01)
    assert apart(low[10:-200]) == ALIKE
    assert min(map(apart, (high, low[:2000], low * 3, low * 0, low * np.nan))) > ALIKE


@pytest.mark.slow
def test_from_flags_a_setting_that_cuts_speech_short_is_named(tmp_path):
    model = plants.edit_json(staged_models.tiny("speaker"), tmp_path / "model", "generation_config.json", maxlenratio=3)
    done = ovdebug(
        "diagnose", model, "-p", "the sky", "--reference", staged_models.tiny("speaker", "original"), "--json"
    )
    [finding] = strict_json(done)["findings"]
    assert (done.returncode, finding["setting"], finding["confirmed"]) == (1, "maxlenratio", True)


@pytest.mark.slow
def test_a_vocoder_is_compared_where_the_original_has_one_and_else_said_not_to_be(tmp_path):
    def edit(graph):
        [kernel] = plants.constants(plants.own_ops(graph, "conv_pre", "Convolution")[0], 1)
        plants.rewrite(kernel, lambda values: values * 1.5)

    model = plants.edit_graph(staged_models.tiny("speaker"), tmp_path / "model", edit, "openvino_vocoder")
    original, short = staged_models.tiny("speaker", "original"), {"generation": {"maxlenratio": 3.0}}
    [finding] = od.diagnose(model, "the sky", reference=original, **short).findings
    assert (finding.stage, finding.layer, finding.confirmed) == ("vocoder", "conv_pre", True)
    without = shutil.copytree(original, tmp_path / "original", ignore=shutil.ignore_patterns("vocoder"))
    result = od.diagnose(model, "the sky", reference=without, **short)
    assert [one.model for one in result.coverage if one.reason == Compared.NO_PARTNER] == ["vocoder"]


@pytest.mark.slow
def test_rounded_transposed_convolutions_are_not_taken_for_a_fault(tmp_path):
    model = staged_models.as_int8(staged_models.tiny("speaker"), tmp_path / "int8")
    assert od.weights(model / "openvino_vocoder.xml")["upsampler.0"].scale is not None
    original = staged_models.tiny("speaker", "original")
    result = od.diagnose(model, "the sky", reference=original, generation={"maxlenratio": 3.0}, **F32)
    assert result.healthy and [one.cause for one in result.findings] == ["weight-compression"], str(result)


@pytest.mark.slow
def test_check_finds_the_batch_with_a_script_that_shows_it(tmp_path):
    assert ovdebug("check", staged_models.tiny("speaker"), cwd=tmp_path).returncode == 1
    [script] = tmp_path.rglob("show.py")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr("sys.argv", [str(script)])
        runpy.run_path(str(script))


def converse(model, **media):
    speech = genai.OmniTalkerSpeechConfig()
    speech.max_new_tokens = 4
    configs = {"text_config": genai.GenerationConfig(max_new_tokens=3), "talker_speech_config": speech}
    genai.OmniPipeline(model, "CPU").generate("the sky", **configs, **media)


@pytest.mark.slow
@pytest.mark.parametrize(("has_original", "pictures"), [(True, 0), (False, 1)], ids=["original", "itself"])
def test_a_healthy_omni_passes_and_says_what_it_left_out(pictures, has_original, tmp_path):
    images = [od.to_tensor(staged_models.picture(0, 64, 96)[None])] * pictures
    case = captured(tmp_path / "case", lambda x: converse(x, images=images), staged_models.tiny("omni"))
    result = od.diagnose(case, reference=staged_models.tiny("omni", "original") if has_original else None)
    right = {stage.name for stage in result.stages if stage.verdict == "right"}
    assert result.healthy and right >= {"language model", "talker", "code predictor", "code2wav"}, str(result)
    assert reasons(result) >= {NoOracle.SAMPLED_SPEECH, Compared.ONLY_IN_F32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "module", "stage"),
    [
        ("language", "thinker.model.layers.1.self_attn.o_proj", "language model"),
        ("talker", "talker.model.layers.0.self_attn.o_proj", "talker"),
        ("talker_projections", "text_projection.linear_fc2", "talker"),
        ("code_predictor", "talker.code_predictor.model.layers.0.mlp.down_proj", "code predictor"),
        ("code2wav", "pre_transformer.layers.0.mlp.down_proj", "code2wav"),
    ],
    ids=["thinker", "talker", "projections", "predictor", "code2wav"],
)
def test_a_fault_in_a_model_of_omni_is_named(part, module, stage, tmp_path):
    model = with_weight(f"openvino_{part}_model", module)(staged_models.tiny("omni"), tmp_path / "model")
    result = od.diagnose(captured(tmp_path / "case", converse, model), reference=staged_models.tiny("omni", "original"))
    assert [(x.stage, x.layer) for x in result.findings if x.cause != "near-tie"] == [(stage, module)], str(result)


@pytest.mark.slow
def test_a_choice_that_rounded_weights_change_is_no_fault_of_omni(tmp_path):
    model = staged_models.as_int8(staged_models.tiny("omni"), tmp_path / "int8")
    result = od.diagnose(model, "the sky", reference=staged_models.tiny("omni", "original"), max_new_tokens=2, **F32)
    assert result.healthy, str(result)


@pytest.mark.slow
def test_the_positions_that_omni_gives_a_picture_are_named(tmp_path):
    """GenAI puts the text's positions last, and the model takes them first. The model is right on its own."""
    Image.fromarray(staged_models.picture(0, 64, 96)).save(picture := tmp_path / "a.png")
    model, original = (staged_models.tiny("omni", variant) for variant in ("fp32", "original"))
    done = ovdebug("diagnose", model, "-p", "the sky", "--image", picture, "-n", 3, "--reference", original, "--json")
    verdicts = {stage["name"]: stage["verdict"] for stage in strict_json(done)["stages"]}
    assert (verdicts["positions"], verdicts["language model"]) == ("wrong", "right")


@pytest.mark.slow
def test_a_check_of_omni_says_that_it_leaves_the_speech_out(tmp_path):
    result = od.check_model(staged_models.tiny("omni"), budget=1, out=tmp_path / "out")
    assert "Only the text was checked" in str(result)


@pytest.mark.slow
def test_an_omni_call_with_a_sound_is_refused(tmp_path):
    sound = od.to_tensor(np.sin(np.arange(16_000, dtype=np.float32)))
    case = captured(tmp_path / "case", lambda x: converse(x, audios=[sound]), staged_models.tiny("omni"))
    with pytest.raises(od.OvdebugError, match="a sound"):
        od.diagnose(case)
