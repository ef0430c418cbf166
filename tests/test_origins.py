"""Models as users get them: an export on the hub, an export that names its original, and a model with its own code."""

import json
import os

import pytest

import ovdebug as od
from ovdebug.errors import require_hf
from ovdebug.models.origins import original_of
from tests import models, plants
from tests.commands import assert_refused, ovdebug, strict_json
from tests.models import F32, PROMPT

UP = "model.layers.1.mlp.up_proj"
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def put_in_cache(cache, name, folder):
    """As Hugging Face's cache has it: links to files with other names, where the system has links."""
    repository = cache / f"models--{name.replace('/', '--')}"
    blobs = models.copy_of(folder, repository / "blobs")
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    for number, path in enumerate(sorted(blobs.iterdir())):
        if os.name == "posix":
            (snapshot / path.name).symlink_to(path.rename(blobs / f"{number:x}"))
        else:
            path.rename(snapshot / path.name)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    return os.environ | {"HF_HUB_CACHE": str(cache), "OVDEBUG_CACHE": str(cache / "exports"), "HF_HUB_OFFLINE": "1"}


@pytest.mark.slow
def test_an_id_that_is_an_export_runs_as_it_is_against_the_original_that_its_card_names(tiny, tmp_path):
    damaged = plants.scaled(tiny, tmp_path / "damaged", UP, 5)
    (damaged / "README.md").write_text("---\nlicense: mit\nbase_model:\n- some-owner/tiny\n---\n")
    environment = put_in_cache(tmp_path / "hub", "some-owner/tiny-ov", damaged)
    command = "diagnose", "some-owner/tiny-ov", "-p", PROMPT, "-n", 4, models.F32_FLAG, "--json"
    alone = strict_json(ovdebug(*command, env=environment))
    assert (alone["healthy"], any("--reference some-owner/tiny" in one for one in alone["notes"])) == (True, True)
    assert_refused(ovdebug(*command, "--weights", "int8", env=environment), "exported already")
    require_hf("An original", "torch")
    put_in_cache(tmp_path / "hub", "some-owner/tiny", models.tiny(variant="original"))
    assert strict_json(ovdebug(*command, env=environment))["findings"][0]["layer"] == UP
    assert not (tmp_path / "hub" / "exports").exists()


@pytest.mark.slow
def test_a_folder_that_the_config_names_is_the_reference_unless_it_is_another_model(tiny, tmp_path):
    require_hf("An original", "torch")
    damaged = plants.scaled(tiny, tmp_path / "damaged", UP, 5)
    named = plants.edit_json(
        damaged, tmp_path / "named", "config.json", _name_or_path=str(models.tiny(variant="original"))
    )
    assert od.diagnose(named, PROMPT, max_new_tokens=4, **F32).findings[0].layer == UP
    other = plants.edit_json(
        tiny, tmp_path / "other", "config.json", _name_or_path=str(models.tiny("qwen3", "original"))
    )
    assert original_of(other).folder is None


@pytest.mark.parametrize(
    ("front", "name"),
    [
        ("base_model: some-owner/tiny\r\nbase_model_relation: quantized", "some-owner/tiny"),
        ("base_model: ['some-owner/tiny']\ntags:\n- openvino", "some-owner/tiny"),
        ("base_model: some-owner/tiny\nbase_model_relation: finetune", None),
        ("base_model:\n- some-owner/tiny\n- some-owner/other", None),
        ("license: mit", None),
    ],
)
def test_a_card_names_an_original_only_if_that_has_the_same_weights(front, name, tmp_path):
    (tmp_path / "README.md").write_bytes(f"---\n{front}\n---\nbase_model: in-the/text\n".encode())
    assert getattr(original_of(tmp_path), "name", None) == name


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_it_is_trusted(tiny, tmp_path, monkeypatch):
    original, mark = models.copy_of(models.tiny(variant="original"), tmp_path / "own"), tmp_path / "ran"
    (original / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n{OWN_CODE}", "utf-8")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (original / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | own))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(od.OvdebugError, match="--trust-remote-code"):
        od.diagnose(tiny, PROMPT, original, max_new_tokens=3, **F32)
    assert not mark.exists()
    assert od.diagnose(tiny, PROMPT, original, max_new_tokens=3, trust_remote_code=True, **F32).healthy
    assert mark.exists()
