"""Paths and consoles as Windows has them. Each test holds on other systems too."""

import gc
import json
import os
import sys

import numpy as np
import pytest
from PIL import Image

import ovdebug as od
from ovdebug.files import writing
from tests import models, plants, staged_models
from tests.commands import assert_refused, ovdebug, python, strict_json
from tests.models import F32_FLAG
from tests.resources import linux_only, mapped_files

SCRIPT = """
import sys, openvino_genai as genai
print(ascii(str(genai.LLMPipeline(sys.argv[1], "CPU").generate("Grüße, 世界", max_new_tokens=4))))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A profile folder with letters that no single code page has, which holds the scratch folder."""
    (folder := tmp_path / "Jörg 模型" / "temp").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder.parent
    assert list(folder.iterdir()) == []


@pytest.mark.portable
def test_a_script_is_captured_diagnosed_and_sent_from_such_a_profile(tiny, home):
    broken = plants.scaled(tiny, home / "my model", "model.layers.2.mlp.up_proj", -3)
    (home / "my app.py").write_text(SCRIPT, encoding="utf-8")
    assert ovdebug("capture", home / "my case", home / "my app.py", broken).returncode == 0
    keeping = os.environ | {"OVDEBUG_CACHE": str(home / "cache"), "OVDEBUG_KEEP": "1"}
    outputs = ["--bundle", home / "für dich.zip", "--html", home / "报告.html", "--reproducer", home / "repro"]

    result = strict_json(ovdebug("diagnose", home / "my case", "--reference", tiny, "--json", *outputs, env=keeping))

    assert (result["findings"][0]["layer"], result["findings"][0]["confirmed"]) == ("model.layers.2.mlp.up_proj", True)
    assert python(home / "repro" / "reproduce.py").returncode == 1
    received = strict_json(ovdebug("diagnose", home / "für dich.zip", "--model", broken, "--json"))
    assert received["verdict"] != "incomplete" and "Grüße, 世界" in received["prompt"]


@pytest.mark.parametrize("kind", ["gguf", "llava", "diffusion"])
def test_what_genai_opens_only_by_the_code_page_is_diagnosed_there_too(kind, home):
    export = None if kind == "gguf" else staged_models.tiny(kind)
    given = [models.gguf(home / "m.gguf") if kind == "gguf" else models.copy_of(export, home / "m")]
    Image.fromarray(staged_models.picture()).save(home / "p.png")
    given += {"gguf": ["-n", 2], "llava": ["--image", home / "p.png", "-n", 2]}.get(
        kind, ["--generation=num_inference_steps=2"]
    )
    done = ovdebug("diagnose", *given, "-p", "sky", F32_FLAG)
    assert done.stdout.startswith("Healthy"), done.stdout + done.stderr


@pytest.mark.parametrize("page", ["cp1252", "cp932"])
def test_output_in_a_code_page_loses_nothing_and_json_stays_json(page, tiny):
    asking = ["diagnose", tiny, "-p", "Grüße, 世界 \U0001f600", "-n", 2]
    how = {"env": os.environ | {"PYTHONIOENCODING": page}, "encoding": page}
    assert json.loads(ovdebug(*asking, "--json", **how).stdout)["prompt"] == asking[3]
    said = ovdebug("show", "Grüße 世界.npy", **how)
    assert_refused(said, {"cp1252": r"Grüße \u4e16\u754c.npy", "cp932": r"Gr\xfc\xdfe 世界.npy"}[page])


def test_a_path_beyond_260_characters(tiny, tmp_path):
    deep = tmp_path.joinpath(*["a long name for a folder " + "x" * 30] * 5)
    try:
        deep.mkdir(parents=True)
    except OSError:
        pytest.skip("long paths are turned off")
    model = models.copy_of(tiny, deep / "model")
    assert ovdebug("run", model, "-p", "Hi", "-n", 2, "--tap", "**", "--record", deep / "trace").returncode == 0
    try:
        deep.resolve()
    except OSError:
        pytest.skip("Wine 8 cannot resolve such a path")
    assert ovdebug("diagnose", model, "--reference", deep / "trace", "-n", 2).stdout.startswith("Healthy")


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has that limit")
def test_a_path_that_windows_cannot_find_for_its_length_is_named_as_too_long(tmp_path):
    path = tmp_path / ("x" * 250) / "absent" / "file"
    with pytest.raises(od.OvdebugError, match="LongPathsEnabled"), writing(path):
        path.write_text("")


@pytest.mark.portable
def test_a_file_that_is_in_use_is_replaced_whole_or_not_at_all(tmp_path):
    np.save(tmp_path / "new.npy", np.ones(4))
    np.save(tmp_path / "held.npy", np.zeros(4))
    held = np.load(tmp_path / "held.npy", mmap_mode="r")
    done = ovdebug("convert", tmp_path / "new.npy", tmp_path / "held.npy")
    if sys.platform == "win32":
        assert_refused(done, "held.npy", "has it open")
    assert (held.sum(), np.load(tmp_path / "held.npy").sum()) == (0, 0 if sys.platform == "win32" else 4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["held.npy", "new.npy"]


@linux_only
def test_a_diagnosis_lets_go_of_the_models_files(tiny, tmp_path):
    model = plants.scaled(tiny, tmp_path / "model", "model.layers.2.mlp.up_proj", -3)
    gc.collect()
    result = od.diagnose(model, "Hi", tiny, max_new_tokens=2)
    assert result.findings and not [path for path in mapped_files() if str(model) in path]
