import os
import socket
from pathlib import Path

import pytest

import ovdebug as od
from ovdebug.files import file_stem
from ovdebug.models import exporters, hub, tasks
from tests import models, plants
from tests.commands import assert_refused, ovdebug, python, strict_json


@pytest.mark.parametrize(
    ("config", "size"),
    [({"hidden_size": 576, "intermediate_size": 1536}, 64), ({"n_embd": 768}, 128), ({"hidden_size": 50}, -1)],
)
def test_the_int4_group_divides_every_width(config, size):
    assert hub.group_size(config) == size


@pytest.mark.parametrize(
    ("refusal", "version"),
    [
        ("requires `transformers>=5.15`, but transformers==5.2.0 is currently installed", "5.15.*"),
        ("requires `transformers>=4.57,<=5.4.0`, but transformers==5.15.1 is currently installed", "5.4.0"),
        ("requires `transformers==4.57.6`, but transformers==5.15.1 is currently installed", "4.57.6"),
        ("Maximum required is 5.0, got: 5.5.4", "5.0.0"),
        ("No space left on device", None),
    ],
)
def test_the_version_is_read_from_the_exporters_refusal(refusal, version):
    assert exporters.wanted_by(refusal) == version


@pytest.mark.slow
def test_an_export_that_needs_another_transformers_names_it_and_then_takes_it_from_the_cache(tmp_path, monkeypatch):
    as_gemma = {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}
    original = plants.edit_json(models.tiny(variant="original"), tmp_path / "original", "config.json", **as_gemma)
    kept = models.transformers_folder("5.0.0")
    monkeypatch.setenv("OVDEBUG_CACHE", str(tmp_path / "cache"))
    with pytest.raises(od.OvdebugError, match=r"only with transformers 5\.0\.0.*pip install") as refusal:
        hub.export_folder(original, "fp32", tmp_path / "export", print)
    assert not (tmp_path / "export").exists()
    assert str(exporters.folder_of("5.0.0")) in str(refusal.value)
    monkeypatch.setattr(exporters, "folder_of", lambda _: kept)
    assert (hub.export_folder(original, "fp32", tmp_path / "export", print) / "openvino_model.xml").is_file()


@pytest.fixture
def offline(tmp_path):
    """The environment of a machine whose Hugging Face cache has the tiny model as `some-owner/tiny`."""
    repository, commit = tmp_path / "hub" / "models--some-owner--tiny", "0" * 40
    models.copy_of(models.tiny(variant="original"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    caches = {"HF_HUB_CACHE": str(tmp_path / "hub"), "OVDEBUG_CACHE": str(tmp_path / "exports")}
    return os.environ | caches | {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def dead_hub():
    """The address of a port of ours at which nothing listens."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{port.getsockname()[1]}", "NO_PROXY": "*"}


@pytest.mark.slow
@pytest.mark.parametrize("is_told", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["offline", "no network"])
def test_a_cached_id_is_exported_without_the_hub(is_told, offline, dead_hub, tiny_reference):
    command = "run", "some-owner/tiny", "-p", models.PROMPT, "-n", 6, models.F32_FLAG, "--json"
    result = ovdebug(*command, env=offline if is_told else offline | dead_hub)
    assert result.returncode == 0, result.stderr
    assert "from Hugging Face's cache as fp32, for text-generation-with-past" in result.stderr
    assert strict_json(result)["tokens"] == tiny_reference.tokens


@pytest.mark.parametrize("suffix", ["-" + "0" * 12, ""], ids=["named", "of version 0.1"])
@pytest.mark.parametrize("config", ["config.json", "model_index.json"])
def test_the_export_of_an_older_revision_is_not_used(suffix, config, offline, tmp_path):
    def found():
        # It prints where a new export would go, in place of making it.
        code = "hub._export = lambda *given: given[3]; print(hub.export('some-owner/tiny'))"
        done = python("-c", f"from ovdebug.models import hub; {code}", env=offline)
        assert done.returncode == 0, done.stderr
        return Path(done.stdout.strip())

    repository, name = tmp_path / "hub" / "models--some-owner--tiny", f"{file_stem('some-owner/tiny')}-fp32"
    (snapshot := repository / "snapshots" / ("0" * 40)).joinpath("config.json").rename(snapshot / config)
    (export := tmp_path / "exports" / hub.cache_folder().name / f"{name}{suffix}").mkdir(parents=True)
    assert found() == export
    models.copy_of(snapshot, snapshot.with_name("1" * 40))
    (repository / "refs" / "main").write_text("1" * 40)
    assert found() == export.with_name(f"{name}-{'1' * 12}")


def test_an_id_that_is_not_cached_is_refused_without_the_hub(offline, dead_hub):
    for env in (offline, offline | dead_hub):
        assert_refused(ovdebug("layers", "some-owner/other", env=env), "cache here lacks", "HF_HUB_OFFLINE")


@pytest.mark.parametrize(
    ("architecture", "more", "task"),
    [
        ("GPT2LMHeadModel", {}, "text-generation-with-past"),
        ("Gemma3ForCausalLM", {}, "text-generation-with-past"),
        ("Gemma3ForConditionalGeneration", {"vision_config": {}}, "image-text-to-text"),
        ("WhisperForConditionalGeneration", {"is_encoder_decoder": True}, "automatic-speech-recognition-with-past"),
        ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, "text2text-generation-with-past"),
        ("BertModel", {}, "feature-extraction"),
        ("BertForSequenceClassification", {}, "text-classification"),
        ("ResNetForImageClassification", {}, "image-classification"),
        (None, {"_diffusers_version": "0.30", "_class_name": "StableDiffusionPipeline"}, "text-to-image"),
    ],
)
def test_the_task_is_told_from_the_config(architecture, more, task):
    assert tasks.task_of("a/b", {"architectures": architecture and [architecture], **more}, embeds=False) == task


def test_a_sentence_model_embeds_whatever_its_class_and_an_unknown_class_is_not_guessed():
    assert tasks.task_of("a/b", {"architectures": ["Qwen3ForCausalLM"]}, embeds=True) == "feature-extraction"
    with pytest.raises(od.OvdebugError, match="--model a/b --task TASK"):
        tasks.task_of("a/b", {"architectures": ["BertForPreTraining"]}, embeds=False)
