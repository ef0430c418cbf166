"""A run of one machine, judged on another."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ovdebug as od
from ovdebug.diagnosis.bundles.sending import fit_trace
from ovdebug.graph.ir import Graph
from tests import models, plants, scripts
from tests.commands import assert_refused, ovdebug, python
from tests.interpreters import FLOOR, floor, for_the_floor, on_the_floor
from tests.models import F32, PROMPT

LAYER = "model.layers.2.mlp.up_proj"
DATA = Path(__file__).parent.parent / "data"


def said(result):
    return [(one.cause, one.layer or one.setting, one.origin, one.confirmed) for one in result.findings]


def zipped(folder, path):
    return Path(shutil.make_archive(path.with_suffix(""), "zip", folder))


@pytest.fixture(scope="module")
def sent(tiny, tmp_path_factory):
    """A bundle from a Python without torch, whose model has a planted fault and has moved since."""
    work = tmp_path_factory.mktemp("laptop")
    broken = plants.scaled(for_the_floor(tiny, work), work / "broken", LAYER, 1.5)
    assert "No module named 'torch'" in python("-c", "import torch", executable=floor()).stderr
    result = on_the_floor("diagnose", broken, "-p", PROMPT, "-n", 4, "--bundle", work / "run.zip")
    broken.rename(work / "copy")
    return work / "run.zip", result


def test_the_sender_is_told_what_is_in_it(sent):
    for part in ("the machine", "SHA-256", "the case", "a trace"):
        assert part in sent[1].stderr


def test_the_planted_layer_is_named_under_another_python_and_the_files_differ(sent, tiny):
    result = od.diagnose(sent[0], moved_model=tiny)
    assert said(result)[0] == ("layer", LAYER, None, True)
    assert result.versions["openvino"] == f"{FLOOR}.0"
    assert any("files differ" in note and "openvino_model.bin" in note for note in result.notes)


def test_with_the_same_files_the_reference_finds_it_and_without_one_that_is_said(sent, tiny):
    copy = sent[0].with_name("copy")
    result = od.diagnose(sent[0], reference=tiny, moved_model=copy)
    assert said(result)[0] == ("layer", LAYER, "export", True)
    assert any("files are the same" in note for note in result.notes)
    assert "not whether it was exported correctly" in str(od.diagnose(sent[0], moved_model=copy))


@pytest.mark.slow
def test_a_faulty_copy_here_does_not_get_a_healthy_machine_in_16_bits_blamed(tiny, tmp_path):
    healthy = plants.linked_copy(tiny, tmp_path / "theirs")
    od.diagnose(healthy, PROMPT, max_new_tokens=3, bundle=tmp_path / "run.zip", **models.precision(16))
    result = od.diagnose(
        tmp_path / "run.zip", reference=tiny, moved_model=plants.scaled(tiny, tmp_path / "b", LAYER, 2)
    )
    assert [one for one in result.findings if one.cause != "near-tie" and not one.setting] == []
    assert result.layers and any("It was not used" in note for note in result.notes)


def test_with_the_same_files_all_is_checked_and_with_others_what_is_not_is_said(tiny, tmp_path):
    broken = plants.with_damaged_detokenizer(tiny, tmp_path / "broken")
    od.diagnose(broken, PROMPT, max_new_tokens=4, bundle=tmp_path / "run.zip", **F32)
    assert said(od.diagnose(tmp_path / "run.zip", reference=tiny)) == [("detokenizer", None, "export", True)]
    assert "detokenizer and generation settings" in str(od.diagnose(tmp_path / "run.zip", moved_model=tiny).unchecked)


@pytest.mark.slow
def test_of_calls_that_all_pass_the_longest_is_sent_and_that_is_said(tiny, tmp_path):
    od.diagnose(tiny, ["Why?", scripts.LONG], max_new_tokens=2, bundle=tmp_path / "run.zip", **F32)
    result = od.diagnose(tmp_path / "run.zip")
    assert scripts.LONG.strip() in result.prompt
    assert any("one of 2 prompts" in line for line in result.unchecked)

    other = od.diagnose(tmp_path / "run.zip", reference=tiny, moved_model=models.tiny(variant="int4"))
    assert [one.summary for one in other.findings] == ["that model is compressed otherwise than the one here"]


def test_a_received_trace_is_a_subject_too(tiny, tmp_path):
    with od.record(tmp_path / "trace") as hook:
        broken = plants.scaled(tiny, tmp_path / "broken", LAYER, 1.5)
        od.Stepper(broken, taps=["**", "**:input"], hooks=hook, **F32).start(PROMPT).step()
    assert od.diagnose(tmp_path / "trace").self_reference
    shutil.rmtree(broken)
    assert said(od.diagnose(tmp_path / "trace", reference=tiny))[0] == ("layer", LAYER, None, True)


def test_a_private_bundle_has_the_findings_and_no_prompt_value_or_path(tiny, tmp_path):
    broken = plants.scaled(tiny, tmp_path / "secret", LAYER, 1.5)
    with od.capture(tmp_path / "case"):
        scripts.llm(broken, **F32).generate("My secret", max_new_tokens=2)
    od.diagnose(tmp_path / "case", reference=tiny, bundle=tmp_path / "run.zip", private=True)
    with zipfile.ZipFile(tmp_path / "run.zip") as archive:
        assert archive.namelist() == ["bundle.json"]
        assert b"secret" not in archive.read("bundle.json")
    result = od.diagnose(tmp_path / "run.zip")
    assert said(result) == [("layer", LAYER, "export", True)]
    assert "nothing was compared here" in str(result)


def test_a_long_run_is_cut_to_the_limit(smollm):
    graph = Graph.read(smollm / "openvino_model.xml")
    every, short, long = (fit_trace(graph, length, 32, 100e6) for length in (10, 200, 8000))
    assert every[:2] == (["**", "**:input"], 10) and every[2] > 2
    assert "model.layers.3" in short[0] and short[1] == 200
    # A token has 49,152 logits and thirty blocks of 576 values, in f32.
    assert 90e6 < long[1] * (49152 + 30 * 576) * 4 < 100e6 and long[2] == 2


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_format_opens_whole(version, tmp_path):
    plants.two_steps(tmp_path / "model.xml", 2.0)
    result = od.diagnose(zipped(DATA / f"bundle-v{version}", tmp_path / "run.zip"), moved_model=tmp_path / "model.xml")
    assert said(result) == [("layer", "scale", "export", True)]
    assert [layer.name for layer in result.layers] == ["scale", "drop"]


def test_a_plain_irs_bundle_names_the_op(tmp_path):
    for name, factor in (("theirs", 3.0), ("ours", 2.0)):
        plants.two_steps(tmp_path / f"{name}.xml", factor)
    od.diagnose(tmp_path / "theirs.xml", inputs={"x": np.float32([1, 2, 3, 4])}, bundle=tmp_path / "run.zip", **F32)
    result = od.diagnose(tmp_path / "run.zip", moved_model=tmp_path / "ours.xml")
    assert said(result) == [("layer", "scale", None, True)]
    assert "INFERENCE_PRECISION_HINT" in result.properties
    assert "KV_CACHE_PRECISION" not in result.properties


def test_bad_bundles_get_one_message(sent, tiny, smollm, tmp_path):
    plants.two_steps(tmp_path / "plain.xml", 2.0)
    for wrong in (smollm, tmp_path / "plain.xml"):
        with pytest.raises(od.OvdebugError, match="is not the model that ran"):
            od.diagnose(sent[0], moved_model=wrong)
    assert_refused(ovdebug("diagnose", sent[0]), "is not on this machine", "--model")
    (tmp_path / "cut.zip").write_bytes(sent[0].read_bytes()[:5000])
    with pytest.raises(od.OvdebugError, match=r"cut\.zip as a bundle.*sent again"):
        od.diagnose(tmp_path / "cut.zip")
    with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
        archive.writestr("bundle.json", json.dumps({"format": "ovdebug-bundle", "version": 3}))
    with pytest.raises(od.OvdebugError, match="Upgrade ovdebug"):
        od.diagnose(tmp_path / "new.zip")
    with pytest.raises(od.OvdebugError, match="exists"):
        od.diagnose(tiny, PROMPT, bundle=sent[0])
    with pytest.raises(od.OvdebugError, match="another machine's run"):
        od.diagnose(sent[0], PROMPT)
