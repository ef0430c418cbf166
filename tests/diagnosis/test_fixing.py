"""A fault that the CPU plugin makes by folding two ops: locating it, `--fix`, and what `--reproducer` writes."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.diagnosis.outputs.timing import time_in_turns
from ovdebug.graph.disguise import disguise
from tests import models, plants
from tests.commands import assert_refused, ovdebug, python, strict_json
from tests.models import F32, F32_FLAG, PROMPT

MLP = "model.layers.1.mlp"
MIDDLE = [f"__module.{MLP}.up_proj/aten::mul/Multiply_11", f"__module.{MLP}/aten::mul/Multiply_12"]
X, WEIGHTS = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def folded(tiny, tmp_path_factory):
    edit = plants.behind_output(f"{MLP}.up_proj", lambda x: plants.folded_to_zero(x, f"{MLP}.up_proj", MLP))
    return plants.edit_graph(tiny, tmp_path_factory.mktemp("folded") / "model", edit)


@pytest.fixture
def plain(tmp_path):
    x = ops.parameter([8, 8], np.float32, name="x")
    y = plants.folded_to_zero(ops.tanh(ops.matmul(x, WEIGHTS, False, False)), "secret```", "secret")
    ov.save_model(ov.Model([y], [x]), tmp_path / "secret.xml", compress_to_fp16=False)
    return tmp_path / "secret.xml"


def text_of(folder):
    return genai.LLMPipeline(folder, "CPU", **F32).generate(PROMPT, max_new_tokens=6)


@pytest.mark.slow
def test_a_fault_that_goes_when_it_is_looked_at_is_located_and_fixed(folded, tiny, tmp_path):
    before = {path.name: path.read_bytes() for path in folded.iterdir()}
    against = ["--reference", models.tiny(variant="original"), F32_FLAG, "--fix", tmp_path / "fix"]
    result = ovdebug("diagnose", folded, "-p", PROMPT, "-n", 6, *against, "--json")
    document = strict_json(result)
    [finding] = document["findings"]
    assert (finding["cause"], finding["layer"], finding["origin"], finding["confirmed"]) == (
        "layer",
        MLP,
        "plugin",
        True,
    )
    assert [op["name"] for op in finding["op"]] == MIDDLE
    assert (result.returncode, document["mended"]["fix"]) == (1, finding["fix"])
    assert document["mended"]["slowdown"] > 0
    assert text_of(tmp_path / "fix") == text_of(tiny) != text_of(folded)
    assert before == {path.name: path.read_bytes() for path in folded.iterdir()}
    assert not (tmp_path / "fix" / "openvino_model.bin").samefile(folded / "openvino_model.bin")


@pytest.mark.slow
def test_a_case_is_fixed_for_all_of_its_calls(folded, tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        pipeline = genai.LLMPipeline(folded, "CPU", **F32)
        for prompt in (PROMPT, "Name three colours."):
            pipeline.generate(prompt, max_new_tokens=4)
    result = od.diagnose(tmp_path / "case", fix=tmp_path / "fix")
    assert "With the copy in your pipeline on CPU" in str(result)
    assert text_of(tmp_path / "fix") == text_of(tiny)


def test_a_plain_ir_is_fixed_and_reported(plain, tmp_path):
    result = od.diagnose(plain, inputs={"x": X}, fix=tmp_path / "fix", reproducer=tmp_path / "r", **F32)
    assert sorted(path.name for path in (tmp_path / "fix").iterdir()) == ["secret.bin", "secret.xml"]
    assert not ov.compile_model(plain, "CPU", F32)([X])[0].any()
    fixed = ov.compile_model(tmp_path / "fix" / plain.name, "CPU", F32)([X])[0]
    np.testing.assert_allclose(fixed, np.tanh(X @ WEIGHTS), atol=1e-5)
    assert python("-I", tmp_path / "r" / "reproduce.py").stdout.endswith("FAULT REPRODUCED\n")
    report = (tmp_path / "r" / "report.md").read_text()
    assert "openvinotoolkit/openvino/issues" in report
    assert result.findings[0].summary in report
    # A layer's name cannot end the block that it stands in.
    assert "secret```" in report.split("````")[1]


def test_a_private_reproducer_holds_no_name_weight_or_input(plain, tmp_path):
    od.diagnose(plain, inputs={"x": X}, reproducer=tmp_path / "r", private=True, **F32)
    od.diagnose(plain, inputs={"x": X}, reproducer=tmp_path / "open", **F32)
    assert python("-I", tmp_path / "r" / "reproduce.py").returncode == 1
    assert [path.name for path in (tmp_path / "r").iterdir() if b"secret" in path.read_bytes()] == []
    private, real = (np.load(tmp_path / name / "tensors.npz")["step0_input0"].ravel() for name in ("r", "open"))
    assert abs(np.corrcoef(private, real)[0, 1]) < 0.5


@pytest.mark.parametrize("variant", ["fp32", "int4"])
def test_no_weight_survives_a_disguise(variant):
    def weights(model):
        found = [op for op in model.get_ordered_ops() if op.get_type_name() == "Constant" and op.get_byte_size() > 64]
        return {op.get_data().tobytes() for op in found}

    model = ov.Core().read_model(models.tiny(variant=variant) / "openvino_model.xml")
    before = weights(model)
    disguise(model, np.random.default_rng(0))
    assert len(weights(model)) >= len(before) > 20
    assert not before & weights(model)


def test_a_faulty_weight_is_reported_to_the_exporter_and_not_fixed(tiny, tmp_path):
    broken = plants.scaled(tiny, tmp_path / "m", f"{MLP}.up_proj", 2)
    asked = {"max_new_tokens": 2, "reproducer": tmp_path / "r", "private": True, "fix": tmp_path / "fix"}
    result = od.diagnose(broken, PROMPT, tiny, **asked, **F32)
    assert (result.mended, (tmp_path / "fix").exists()) == (None, False)
    assert "No fixed model was written" in str(result)
    [report] = (tmp_path / "r").iterdir()
    assert "optimum-intel" in report.read_text()
    assert not any(word in report.read_text() for word in ("up_proj", "sky", str(tmp_path)))


@pytest.mark.parametrize(
    ("seconds", "slowdown", "is_noise"),
    [([2, 1, 1, 1], 1, True), ([2, 0.9, 1, 1.1], 0.9, True), ([2, 1, 2, 1], 0.5, False), ([1, 3, 1.2, 3.3], 3, False)],
    ids=["the load goes", "the rounds disagree", "a gain", "a cost"],
)
def test_a_change_of_load_is_not_taken_for_a_change_of_speed(seconds, slowdown, is_noise):
    in_order_of_time = iter(seconds)
    ratio, said = time_in_turns(lambda model, attempt: [next(in_order_of_time)], "original", "fixed")
    assert (ratio, "no measurable slowdown" in said) == (slowdown, is_noise)


def test_a_folder_that_cannot_take_the_copy_is_refused_at_once(tiny, tmp_path):
    (tmp_path / "file").touch()
    assert_refused(ovdebug("diagnose", tiny, "-p", PROMPT, "--fix", tiny), tiny, "not empty")
    assert_refused(ovdebug("diagnose", tiny, "-p", PROMPT, "--fix", tmp_path / "file" / "fix"), "Choose another place")
    both = ["--fix", tmp_path / "new", "--reproducer", tmp_path / "new"]
    assert_refused(ovdebug("diagnose", tiny, "-p", PROMPT, *both), "its own folder")
