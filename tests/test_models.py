import pytest

import ovdebug as od
from ovdebug.models import exporters, hub
from tests import models, plants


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
    source = plants.edit_json(models.tiny(variant="source"), tmp_path / "source", "config.json", **as_gemma)
    kept = models.transformers_folder("5.0.0")
    monkeypatch.setenv("OVDEBUG_CACHE", str(tmp_path / "cache"))
    with pytest.raises(od.OvdebugError, match=r"only with transformers 5\.0\.0.*pip install") as refusal:
        hub.export_folder(source, "fp32", tmp_path / "export", print)
    assert not (tmp_path / "export").exists()
    assert str(exporters.folder_of("5.0.0")) in str(refusal.value)
    monkeypatch.setattr(exporters, "folder_of", lambda _: kept)
    assert (hub.export_folder(source, "fp32", tmp_path / "export", print) / "openvino_model.xml").is_file()
