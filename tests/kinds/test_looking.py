"""`run`, traces, the stepper and the debugger with pictures and sound. GenAI's untapped pipelines are the oracle."""

import numpy as np
import openvino_genai as genai
import pytest
from PIL import Image

import ovdebug as od
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.media import as_sound
from ovdebug.runners.pipelines.replies import TokenCollector
from tests import models, plants, staged_models
from tests.commands import assert_refused, ovdebug, strict_json
from tests.models import F32, F32_FLAG, PROMPT
from tests.staged_faults import DOCUMENTS

PICTURE = staged_models.picture()
IMAGES = [od.to_tensor(PICTURE[None])]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return staged_models.speech(tmp_path_factory.mktemp("speech") / "speech.wav")


def tokens_of(model, **properties):
    collector = TokenCollector()
    pipeline = genai.VLMPipeline(model, "CPU", **properties)
    pipeline.generate(PROMPT, images=IMAGES, streamer=collector, max_new_tokens=6)
    return collector.tokens


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_the_stepper_takes_a_picture_and_goes_back(family):
    model = staged_models.tiny(family)
    stepper = od.Stepper(model, **FULL_PRECISION).start(PROMPT, images=PICTURE)
    steps = list(stepper.generate(6))
    assert stepper.tokens == tokens_of(model, **FULL_PRECISION)
    stepper.rewind(3)
    np.testing.assert_allclose(stepper.step().logits, steps[3].logits, atol=1e-4)
    assert not od.compare(stepper.start(PROMPT, images=staged_models.picture(1)).step().logits, steps[0].logits)


def test_the_stepper_takes_a_sound_and_goes_back(speech):
    whisper = od.export(models.WHISPER)
    stepper = od.Stepper(whisper, **F32).start(audio=speech, generation={"language": "en"})
    steps = list(stepper.generate(30))
    expected = genai.WhisperPipeline(whisper, "CPU", **F32).generate(as_sound(speech).tolist(), language="<|en|>")
    assert (stepper.finished, stepper.text) == (True, expected.texts[0])
    stepper.rewind(4)
    np.testing.assert_allclose(stepper.step().logits, steps[-4].logits, atol=1e-3)
    with pytest.raises(od.OvdebugError, match="a sound alone"):
        stepper.start(PROMPT)


def test_the_debugger_finds_a_layer_behind_a_picture(tmp_path):
    model, layer = staged_models.tiny("llava"), "model.language_model.layers.1.mlp.up_proj"
    broken = plants.edit_graph(model, tmp_path / "m", plants.scale_weight(layer, 2), "openvino_language_model")
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    arguments = "debug", broken, "-p", PROMPT, "--image", tmp_path / "a.png", F32_FLAG, "--reference"
    done = ovdebug(*arguments, model, input="step 2\ncompare layers.1.mlp.gate_proj\ncompare layers.1.mlp.up_proj\n")
    before, after = done.stdout.split("(ovdebug) compare")[1:]
    assert ("MISMATCH" in before, "MISMATCH" in after) == (False, True), done.stdout
    assert_refused(ovdebug(*arguments, staged_models.tiny("llava", "original"), input=""), "diagnose --reference")


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_compare_stops_where_two_runs_with_a_picture_part(backend, tmp_path):
    model = staged_models.tiny("llava")

    def turn(event):
        if event.name == "logits" and event.step == 2:
            event.assign(-event.array)

    for name, hooks in (("a", []), ("b", [turn])):
        with od.record(tmp_path / name) as hook:
            options = {"taps": "lm_head", "hooks": [hook, *hooks], "ATTENTION_BACKEND": backend, **F32}
            with od.open_pipeline(genai.VLMPipeline, model, **options) as pipe:
                text = pipe.generate(PROMPT, images=IMAGES, max_new_tokens=6).texts[0]
    result = od.diff(tmp_path / "b", tmp_path / "a")
    assert od.Trace(tmp_path / "a").tokens == tokens_of(model, ATTENTION_BACKEND=backend, **F32)
    assert od.Trace(tmp_path / "b").run.text == text
    assert (bool(result), result.parted_at, max(pair.step for pair in result.pairs)) == (False, 3, 2)
    assert all(pair.comparison for pair in result.pairs)


def test_compare_stops_where_two_transcripts_part(speech, tmp_path):
    def turn(event):
        if event.name == "logits" and event.step == 2:
            event.assign(np.roll(event.array, 1))

    for name, hooks in (("a", []), ("b", [turn])):
        with od.record(tmp_path / name) as hook:
            options = {"hooks": [hook, *hooks], **F32}
            with od.open_pipeline(genai.WhisperPipeline, models.WHISPER, **options) as pipe:
                pipe.generate(as_sound(speech).tolist(), max_new_tokens=6)
    result = od.diff(tmp_path / "b", tmp_path / "a")
    assert (bool(result), result.parted_at) == (False, 3)
    assert all(pair.comparison for pair in result.pairs)


def test_traces_of_two_poolings_differ_in_their_result(tmp_path):
    asked = "run", od.export(models.MINILM), "--document", DOCUMENTS[0], "--tap", "encoder.layer.5", F32_FLAG
    assert ovdebug(*asked, "--record", tmp_path / "cls").returncode == 0
    done = ovdebug(*asked, "--property", "pooling_type=mean", "--check", tmp_path / "cls", "--json")
    assert done.returncode == 1
    results = strict_json(done)["check"]["results"]
    assert [one["name"] for one in results if not one["comparison"]["close"]] == ["result"]


@pytest.mark.parametrize("kind", ["qwen2_vl", "diffusion"])
def test_a_replay_with_built_in_ops_gives_the_events_of_in_line_taps(kind, tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    given = (
        ["--generation", "num_inference_steps=2"] if kind == "diffusion" else ["--image", tmp_path / "a.png", "-n", 3]
    )
    model = staged_models.tiny(kind)
    done = ovdebug("run", model, "-p", "sky", *given, *models.as_flags(FULL_PRECISION), "--portable", "--check", model)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "runs untapped" in done.stderr
    assert "no reference for" not in done.stdout


def test_a_chat_is_replayed_turn_by_turn():
    seen = {}
    for portable in (False, True):
        events = seen[portable] = []
        options = {"hooks": events.append, "portable": portable, "ATTENTION_BACKEND": "SDPA", **FULL_PRECISION}
        with od.open_pipeline(genai.VLMPipeline, staged_models.tiny("llava"), **options) as pipe:
            history = genai.ChatHistory()
            for _ in range(2):
                history.append({"role": "user", "content": PROMPT})
                reply = pipe.generate(history, images=IMAGES, max_new_tokens=2).texts[0]
                history.append({"role": "assistant", "content": reply})
    tapped, replayed = ([event.array for event in seen[key] if event.name == "logits"] for key in seen)
    assert len(tapped) == 4
    np.testing.assert_allclose(replayed, tapped, atol=1e-4)
