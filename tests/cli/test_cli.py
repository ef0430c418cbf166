import os
import shutil
import subprocess
import sys
import venv

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from tests import models, plants
from tests.commands import ROOT, assert_refused, ovdebug, strict_json
from tests.models import F32_FLAG, PROMPT


def test_run_prints_a_row_per_step_then_the_text_without_colour():
    result = ovdebug("run", models.SMOLLM, "-p", PROMPT, "-n", 4, F32_FLAG)
    lines = result.stdout.splitlines()
    assert result.returncode == 0
    assert lines[1].split()[:2] == ["0", "504[The]"]
    assert lines[6] == "The sky is blue"
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.parametrize("how", [[], ["--backend", "PA", "--verify"], ["--backend", "sdpa"], ["--portable"]], ids=str)
def test_every_way_of_running_records_the_references_tokens_and_layers(how, tiny, tiny_reference, tmp_path):
    document = strict_json(ovdebug("run", tiny, "-p", PROMPT, "-n", 6, "--record", tmp_path, "--json", F32_FLAG, *how))
    assert [step["token_id"] for step in document["steps"]] == document["tokens"] == tiny_reference.tokens
    assert document["text"] == tiny_reference.run.text
    assert od.diff(tmp_path, tiny_reference)
    assert "model.layers.0.mlp.down_proj:input" in od.Trace(tmp_path).names(0)


@pytest.mark.slow
def test_a_trace_of_transformers_finds_and_fixes_a_broken_layer(tiny, tmp_path):
    name, ours, theirs = "model.layers.1.mlp.down_proj", tmp_path / "ours", tmp_path / "theirs"
    broken, prompt = plants.scaled(tiny, tmp_path / "m", name, -3), ["-p", PROMPT, "-n", 5, "--json"]
    expected = strict_json(
        ovdebug("run", models.tiny(variant="original"), "--transformers", "--record", theirs, *prompt)
    )
    wrong = strict_json(ovdebug("run", broken, "--record", ours, *prompt, F32_FLAG))
    fixed = ovdebug("run", broken, "--check", theirs, "--assign", "--tap", name, *prompt, F32_FLAG)
    compared = ovdebug("compare", ours, theirs)

    assert wrong["tokens"] != expected["tokens"] == strict_json(fixed)["tokens"]
    assert (fixed.returncode, compared.returncode) == (1, 1)
    assert f"first: step 0 {name}:" in compared.stdout
    assert strict_json(ovdebug("compare", theirs, theirs, "--json"))["close"]
    assert "producer" in ovdebug("show", ours).stdout
    assert_refused(ovdebug("run", broken, "--record", ours, *prompt), "already holds a trace")


def test_saved_logits_are_checked_and_previewed(tiny, tmp_path):
    prompt = ["-p", PROMPT, "-n", 2, F32_FLAG]
    assert "step 1 output logits: f32[1,1," in ovdebug("run", tiny, *prompt, "--save", tmp_path, "--preview").stdout
    assert ovdebug("run", tiny, *prompt, "--check", tmp_path).returncode == 0
    assert ovdebug("run", models.tiny(variant="int8"), *prompt, "--check", tmp_path).returncode == 1
    for path in tmp_path.glob("*/logits.npy"):
        path.rename(path.with_name("scores.npy"))
    assert_refused(ovdebug("run", tiny, *prompt, "--check", tmp_path), "Nothing was compared but the ids")
    assert "fed different tokens" in ovdebug("run", tiny, "-p", "Other", "--check", tmp_path).stdout


@pytest.mark.parametrize("threads", [1, 2])
def test_stop_on_nan_names_the_layer(threads, tiny, tmp_path):
    broken = plants.scaled(tiny, tmp_path / "m", "model.layers.2.mlp.up_proj", np.nan)
    result = ovdebug("run", broken, "-p", PROMPT, "--stop-on-nan", f"--property=INFERENCE_NUM_THREADS={threads}")
    assert result.returncode == 1
    assert "step 0 layer model.layers.2.mlp.up_proj has" in result.stdout


@pytest.fixture
def static_ir(tmp_path):
    ids, mask = (ops.parameter([1, 4], ov.Type.i64, name=name) for name in ("input_ids", "attention_mask"))
    total = ops.add(ids, ops.multiply(mask, np.int64(100)))
    total.output(0).set_names({"y"})
    ov.save_model(ov.Model([total], [ids, mask]), tmp_path / "static.xml")
    return tmp_path / "static.xml"


def test_any_ir_runs_on_files_which_are_fitted_only_when_asked(static_ir, tmp_path):
    (tmp_path / "ids.txt").write_text("7 8")
    od.save(tmp_path / "expected.npy", [[5, 5, 107, 108]])
    run = ["run", static_ir, "--input", f"input_ids={tmp_path / 'ids.txt'}"]
    fitted = ovdebug(*run, "--fit", "left", "--pad", 5, "--check", tmp_path / "expected.npy")
    assert fitted.returncode == 0, fitted.stderr
    assert "[[  5   5 107 108]]" in fitted.stdout
    assert ovdebug(*run, "--fit", "right", "--check", tmp_path / "expected.npy").returncode == 1
    assert_refused(ovdebug(*run), "ids.txt", "2 values", "--fit")


def test_tokens_shows_the_template_and_decodes_ids(smollm):
    encoded = ovdebug("tokens", smollm, "Hi").stdout
    assert "<|im_start|>user\nHi<|im_end|>" in encoded
    assert "31 tokens: 1[<|im_start|>]" in encoded
    assert strict_json(ovdebug("tokens", smollm, "--ids", "[504, 6376]", "--json"))["text"] == "The sky"


def test_layers_lists_shapes_and_quantisation_and_compares_a_weight(tiny):
    int4, name = models.tiny(variant="int4"), "model.layers.0.mlp.up_proj"
    [line] = [line for line in ovdebug("layers", int4).stdout.splitlines() if line.startswith(f"{name} ")]
    assert line.split(None, 2)[1:] == ["f32[?,?,128]", "u4[128,64], asymmetric, group 32"]
    original = models.tiny(variant="original")
    result = strict_json(ovdebug("layers", int4, "--weight", name, "--reference", original, "--json"))
    assert 0.05 < result["comparison"]["rel_l2"] < 0.12


def test_show_and_compare_files(tmp_path):
    od.save(tmp_path / "a.npy", np.float32([[1, np.nan]]))
    od.save(tmp_path / "b.txt", [1, 2])
    assert "!! 1 NaN" in ovdebug("show", tmp_path / "a.npy").stdout
    result = ovdebug("compare", tmp_path / "a.npy", tmp_path / "b.txt", "--json")
    assert (result.returncode, strict_json(result)["worst_index"]) == (1, [0, 1])


def test_what_cannot_run_gives_one_message_and_status_2(tiny, tmp_path):
    bare = plants.linked_copy(tiny, tmp_path / "bare")
    (bare / "openvino_tokenizer.xml").unlink()
    (tmp_path / "empty").mkdir()
    assert_refused(ovdebug("show", tmp_path / "missing.npy"), "missing.npy")
    assert_refused(ovdebug("run", tmp_path / "missing", "-p", "Hi"), "does not exist")
    assert_refused(ovdebug("run", tmp_path / "empty", "-p", "Hi"), "not an OpenVINO export", "optimum-cli")
    assert_refused(ovdebug("run", bare, "-p", "Hi"), "no tokenizer", "convert_tokenizer")
    assert_refused(ovdebug("run", tiny, "-p", ""), "prompt is empty")
    assert_refused(ovdebug("run", tiny, "-p", "Hi", "--tap", "model.layer.0"), "Closest: model.layers.0")
    assert_refused(ovdebug("run", tiny, "-p", "Hi", "--property", "NO_SUCH=1"), "NO_SUCH")


@pytest.mark.slow
def test_installed_from_git_and_from_a_wheel_without_the_extra_it_runs_and_diagnoses(tiny, tiny_reference, tmp_path):
    def run(*command, cwd=tmp_path):
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)

    venv.create(tmp_path / "env")
    bin_folder = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    pip = [sys.executable, "-m", "pip", "--python", shutil.which("python", path=bin_folder), "install", "--no-compile"]
    assert run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT).returncode == 0
    for original in ([next(tmp_path.glob("*.whl"))], ["--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}"]):
        assert (installed := run(*pip, *original)).returncode == 0, installed.stderr
        command = shutil.which("ovdebug", path=bin_folder)
        assert (
            strict_json(run(command, "run", tiny, "-p", PROMPT, "-n", 6, "--json", F32_FLAG))["tokens"]
            == tiny_reference.tokens
        )
    assert run(command, "diagnose", tiny, "--reference", tiny_reference.folder, F32_FLAG).stdout.startswith("Healthy")
    assert_refused(run(command, "run", "some-owner/some-model", "-p", "Hi"), "`hf` extra")


@pytest.mark.slow
def test_a_check_runs_a_model_that_is_given_as_its_reference(tiny, tiny_reference, tmp_path):
    name = "model.layers.1.mlp.down_proj"
    run = ["run", plants.scaled(tiny, tmp_path / "m", name, -3), "-p", PROMPT, "-n", 6, F32_FLAG, "--check"]
    lines = ovdebug(*run, tiny).stdout.splitlines()
    assert lines[0].startswith("setup: model is")
    assert next(line for line in lines if not line.startswith("setup:")).startswith(f"step 0 {name}: MISMATCH")
    fixed = ovdebug(*run, models.tiny(variant="original"), "--assign", "--tap", name, "--json")
    assert strict_json(fixed)["tokens"] == tiny_reference.tokens
