"""Real releases, from pip's index: their own faults, other interpreters, and the package's floor."""

import json
import shutil
import sysconfig
import venv
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from ovdebug.releases.installing import install
from tests import models, plants
from tests.commands import ROOT, assert_refused, ovdebug, strict_json
from tests.interpreters import FLOOR, floor, for_the_floor, interpreter_of, on_the_floor
from tests.models import F32, F32_FLAG, PROMPT


@pytest.fixture(scope="module")
def chat(tiny, tmp_path_factory):
    """A chat with a system message, captured under 2025.2, and what the script printed."""
    case = tmp_path_factory.mktemp("chat") / "case"
    result = ovdebug("capture", "--release", "2025.2", case, ROOT / "samples" / "system_message.py", tiny)
    assert result.returncode == 0, result.stderr
    return case, result


@pytest.fixture
def scaling(tmp_path):
    plants.two_steps(tmp_path / "model.xml", 3.0)
    np.save(tmp_path / "x.npy", np.float32([1, -2, 3, 4]))
    return tmp_path / "model.xml", f"--input=x={tmp_path / 'x.npy'}"


def test_a_script_runs_under_the_release_with_a_tokenizer_of_its_own(chat):
    case, result = chat
    assert result.stdout.startswith("GenAI 2025.2")
    assert "converted again" in result.stderr
    assert json.loads((case / "case.json").read_text())["machine"]["versions"]["openvino"] == "2025.2.0"


def test_bisect_finds_where_paged_attention_stops_dropping_the_system_message(chat):
    """A fault of GenAI 2025.1 and 2025.2 themselves, with nothing planted."""
    result = ovdebug("bisect", chat[0], "--good", "2025.3", "--bad", "2025.1", "-n", 2, "--json")
    document = strict_json(result)
    assert (result.returncode, document["good"], document["bad"], document["change"]) == (1, "2025.3", "2025.2", "fix")
    assert [one["verdict"] for one in document["tried"]] == ["bad", "bad", "good"]
    finding = document["findings"][0]
    assert (finding["cause"], finding["origin"], finding["call"], finding["confirmed"]) == (
        "pipeline",
        "genai",
        0,
        True,
    )
    assert finding["summary"].endswith("paged attention: the system message is lost")
    assert document["versions"]["openvino"] == "2025.2.0"
    assert document["reference"].endswith("with OpenVINO 2025.3")
    assert any("logits from the model's paged form" in note for note in document["notes"])


@pytest.mark.slow
def test_a_tokenizer_that_is_converted_again_pads_a_batch_as_before(tiny):
    prompts, options = ["Why?", PROMPT], {"ATTENTION_BACKEND": "SDPA", "max_new_tokens": 3, **F32}
    result = od.diagnose(tiny, prompts, batch=True, release="2025.3", **options)
    assert result.healthy
    assert "converted again" in str(result) and "differently" not in str(result)


def test_a_conversion_that_gives_other_ids_is_pointed_out(tiny, tmp_path):
    folder = models.copy_of(tiny, tmp_path / "model")
    described = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").write_text(json.dumps(described | {"normalizer": {"type": "Lowercase"}}))
    assert "a sample text differently" in ovdebug("run", folder, "-p", "Hi", "-n", 1, "--release", "2025.3").stderr


def test_a_replay_under_another_release_than_the_scripts_says_so(chat):
    result = od.diagnose(chat[0], max_new_tokens=2)
    assert any("Try --release 2025.2" in note for note in result.unchecked)
    assert not result.healthy


@pytest.mark.slow
def test_a_plain_ir_runs_under_an_openvino_without_genai(scaling, tmp_path):
    recorded = ovdebug("run", *scaling, "--release", "2026.5.1", "--record", tmp_path / "trace", F32_FLAG)
    trace = od.Trace(tmp_path / "trace")
    assert trace.versions["openvino"] == "2026.5.1", recorded.stderr
    assert [trace[0, name].tolist() for name, one in trace.entries(0).items() if one.kind == "output"] == [
        [3, 0, 9, 12]
    ]
    document = strict_json(ovdebug("diagnose", *scaling, "--release", "2026.5.1", "--json"))
    assert (document["healthy"], document["release"]) == (True, "2026.5.1")


@pytest.mark.slow
def test_the_oldest_release_passes_a_sound_plain_ir_and_names_a_planted_fault(scaling, tmp_path):
    plants.two_steps(broken := tmp_path / "broken.xml", 4.0)
    options = (scaling[1], "--reference", scaling[0], "--release", "2024.2", "--json")
    sound, faulty = (strict_json(ovdebug("diagnose", xml, *options)) for xml in (scaling[0], broken))
    assert (sound["verdict"], sound["versions"]["openvino"]) == ("healthy", "2024.2.0")
    assert [(one["layer"], one["confirmed"]) for one in faulty["findings"]] == [("scale", True)]
    assert "layer scale: f32[4] min=-6 max=12" in ovdebug("run", *scaling, "--tap=**", "--release", "2024.2").stdout


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2024.2", "2024.3", "2024.4", "2024.5", "2024.6", "2025.0"])
def test_a_plain_ir_with_state_is_healthy_before_genai(release, tmp_path):
    values = np.float32(np.random.default_rng(0).normal(size=(3, 1, 2, 4, 16)))
    inputs = dict(zip("qkv", values, strict=True)) | {"beam_idx": np.int32([0])}
    result = od.diagnose(plants.cached_attention(tmp_path / "m.xml"), inputs=inputs, release=release, **F32)
    assert result.verdict == "healthy", str(result)


@pytest.mark.slow
def test_an_op_is_not_blamed_for_random_numbers_that_an_old_release_repeats(tmp_path):
    x = ops.parameter([8], np.float32, name="x")
    noise = ops.random_uniform(np.int64([8]), np.float32(0), np.float32(1), "f32")
    ov.save_model(ov.Model([ops.add(x, noise)], [x]), tmp_path / "m.xml")
    with pytest.raises(od.OvdebugError, match="random numbers"):
        od.diagnose(tmp_path / "m.xml", inputs={"x": np.ones(8, np.float32)}, release="2024.2")


def test_bisect_refuses_ends_that_do_not_differ(scaling):
    assert_refused(ovdebug("bisect", *scaling, "--good", "2025.2", "--bad", "2025.3"), "Neither 2025.2 nor 2025.3")


@pytest.mark.slow
def test_an_interpreter_needs_nothing_but_openvino_and_numpy(scaling, tmp_path):
    venv.create(bare := tmp_path / "bare")
    packages = Path(sysconfig.get_path("purelib", vars={"base": bare}))
    (packages / "openvino.pth").write_text(install((2025, 3, 0), True, print).folder)
    for folder in filter(Path.is_dir, Path(np.__file__).parent.parent.glob("numpy*")):
        shutil.copytree(folder, packages / folder.name)
    document = strict_json(ovdebug("diagnose", *scaling, "--python", interpreter_of(bare), "--json"))
    assert (document["healthy"], document["versions"]["openvino"]) == (True, "2025.3.0")
    assert "max=12" in ovdebug("run", *scaling, "--python", bare).stdout


@pytest.mark.slow
def test_the_floor_taps_steps_and_names_a_layer(tiny, tiny_reference, tmp_path):
    export, layer = for_the_floor(tiny, tmp_path), "model.layers.2.mlp.up_proj"
    options = ("-p", PROMPT, "-n", 3, F32_FLAG, "--json")
    checked = on_the_floor(
        "run", export, "--pipeline", "--tap=**", "--check", tiny_reference.folder, "--partial", *options
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert "no in-line taps" in checked.stderr
    broken = plants.scaled(export, tmp_path / "broken", layer, 1.5)
    document = strict_json(on_the_floor("diagnose", broken, "--reference", tiny_reference.folder, *options))
    assert document["versions"]["openvino"] == f"{FLOOR}.0"
    assert [(one["layer"], one["confirmed"]) for one in document["findings"]][:1] == [(layer, True)]


def test_a_tokenizer_that_crashed_the_script_is_the_finding(tiny, tmp_path):
    crashed = on_the_floor("capture", tmp_path / "case", ROOT / "samples" / "system_message.py", tiny)
    assert crashed.returncode not in (0, 1, 2)
    [finding] = od.diagnose(tmp_path / "case", python=floor()).findings
    assert (finding.cause, finding.setting, finding.confirmed) == ("crash", "tokenizer", True), str(finding)


@pytest.mark.slow
def test_a_system_message_reaches_a_release_without_chat_history():
    result = od.diagnose(models.tiny(), PROMPT, system="Be brief.", release="2025.2", max_new_tokens=4, **F32)
    assert (result.findings[0].setting, result.findings[0].origin) == ("start_chat", "genai")
