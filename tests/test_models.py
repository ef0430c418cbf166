import pytest

import ovdebug as od
from ovdebug.models import exporters, hub
from tests import models


@pytest.mark.parametrize(
    ("config", "size"),
    [({"hidden_size": 576, "intermediate_size": 1536}, 64), ({"n_embd": 768}, 128), ({"hidden_size": 50}, -1)],
)
def test_the_int4_group_divides_every_width(config, size):
    assert hub.group_size(config) == size


def test_an_export_that_needs_another_transformers_names_it_and_then_takes_it_from_the_cache(tmp_path, monkeypatch):
    source, kept = models.tiny("gemma3_text", "source"), exporters.folder_of(models.GEMMA_TRANSFORMERS)
    monkeypatch.setenv("OVDEBUG_CACHE", str(tmp_path / "cache"))
    with pytest.raises(od.OvdebugError, match=r"only with transformers 5\.0\.0.*pip install") as refusal:
        hub.export_folder(source, "fp32", tmp_path / "export", print)
    assert not (tmp_path / "export").exists()
    assert str(exporters.folder_of("5.0.0")) in str(refusal.value)
    monkeypatch.setattr(exporters, "folder_of", lambda _: kept)
    assert (hub.export_folder(source, "fp32", tmp_path / "export", print) / "openvino_model.xml").is_file()
