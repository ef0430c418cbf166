"""Real faults of the GPU plugin, in the releases that have them. Nothing is planted."""

import sys

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from ovdebug.releases.installing import install
from ovdebug.releases.processes import talk_to
from tests import plants
from tests.commands import python
from tests.gpu.bugs import BUGS
from tests.models import F32

QUICK = ("multiply_fused_into_gather", "projection_beyond_f16", "batch_of_the_right_operand")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in BUGS])
def test_the_faulty_ops_are_named_and_a_fixed_release_is_not_blamed(name, tmp_path):
    bug = BUGS[name]
    xml, inputs = bug.save(tmp_path)
    finding = od.diagnose(xml, inputs=inputs, device="GPU", release=bug.faulty).findings[0]
    named = {op.type for op in finding.op}
    assert (finding.origin, finding.confirmed) == ("plugin", True)
    assert (bug.types - named, bug.spared & named) == (set(), set())
    assert (finding.cause == "overflow") == (name == "projection_beyond_f16")
    assert finding.kernel
    if bug.fixed:
        release = None if ov.get_version().startswith(bug.fixed) else bug.fixed
        assert od.diagnose(xml, inputs=inputs, device="GPU", release=release).healthy


@pytest.mark.slow
def test_bisect_finds_a_fix_of_2024_and_its_reproducer_runs_there(tmp_path):
    xml, inputs = BUGS["heads_of_a_view_normed"].save(tmp_path)
    result = od.bisect(xml, inputs=inputs, device="GPU", good="2025.0", bad="2024.3", reproducer=tmp_path / "r")
    assert (result.bad, result.good, result.change) == ("2024.3", "2024.4", "fix")
    for number, status in (((2024, 3, 0), 1), ((2024, 4, 0), 0)):
        script = [sys.executable, tmp_path / "r" / "reproduce.py"]
        done = talk_to(script, {"PYTHONPATH": install(number, False, print).folder})
        assert (done.returncode, "FAULT REPRODUCED" in done.stdout) == (status, bool(status)), done.stderr


def test_a_fused_kernel_is_named_with_all_that_it_runs(tmp_path):
    xml, inputs = BUGS["multiply_fused_into_gather"].save(tmp_path)
    finding = od.diagnose(xml, inputs=inputs, device="GPU", release="2026.0").findings[0]
    assert finding.kernel.startswith("gather")
    assert [name.partition("_")[0] for name in finding.fused] == ["Gather", "Multiply", "Relu"]


def test_an_overflow_is_fixed_and_its_reproducer_fails_only_on_the_gpu(tmp_path):
    xml, inputs = BUGS["projection_beyond_f16"].save(tmp_path)
    result = od.diagnose(xml, inputs=inputs, device="GPU", fix=tmp_path / "fix", reproducer=tmp_path / "r")
    expected = ov.compile_model(xml, "CPU", F32)(inputs)[0]
    assert np.isnan(ov.compile_model(xml, "GPU")(inputs)[0]).any()
    np.testing.assert_allclose(ov.compile_model(tmp_path / "fix" / xml.name, "GPU")(inputs)[0], expected, atol=0.02)
    assert result.mended.fix == result.findings[0].fix
    assert [python("-I", tmp_path / "r" / "reproduce.py", *device).returncode for device in ([], ["CPU"])] == [1, 0]


@pytest.mark.slow
def test_a_threshold_on_rounded_values_is_no_fault_of_a_kernel(tmp_path):
    x, random = ops.parameter([64, 32], np.float32, name="x"), np.random.default_rng(0)
    shares = ops.sigmoid(ops.matmul(x, np.float32(random.normal(size=(32, 64)) / 50), False, False))
    ov.save_model(ov.Model([ops.convert(ops.greater(shares, np.float32(0.5)), "f32")], [x]), tmp_path / "m.xml", False)
    result = od.diagnose(tmp_path / "m.xml", inputs={"x": np.float32(random.normal(size=(64, 32)))}, device="GPU")
    assert [(one.cause, one.op) for one in result.findings] == [("runtime-setting", None)]


@pytest.mark.slow
def test_a_private_reproducer_is_not_made_of_a_loop_with_its_weights(tmp_path):
    x, inner = (ops.parameter([8, 8], np.float32, name=name) for name in ("x", "inner"))
    product = ops.matmul(inner, np.float32(np.random.default_rng(0).normal(size=(8, 8)) * 2e4), False, False)
    body = ov.Model([ops.multiply(ops.sin(product), np.float32(2)), ops.constant(np.array([True]))], [inner])
    loop = ops.loop(ops.constant(np.array([1])), ops.constant(np.array([True])))
    loop.set_function(body)
    loop.set_special_body_ports([-1, 1])
    loop.set_invariant_input(inner, x.output(0))
    ov.save_model(
        ov.Model([ops.tanh(loop.get_iter_value(body.get_results()[0].output(0), -1))], [x]), tmp_path / "m.xml", False
    )
    inputs = {"x": np.full((8, 8), 3, np.float32)}
    result = od.diagnose(tmp_path / "m.xml", inputs=inputs, device="GPU", reproducer=tmp_path / "r", private=True)
    assert [op.type for op in result.findings[0].op] == ["Loop"]
    assert [path.name for path in (tmp_path / "r").iterdir()] == ["report.md"]


@pytest.mark.slow
def test_a_cache_that_is_read_back_without_its_beams_is_named(tmp_path):
    """OpenVINO's issue 34668."""
    xml, random = plants.cached_attention(tmp_path / "m.xml"), np.random.default_rng(0)
    inputs = [
        {name: np.float32(random.normal(size=(2, 2, count, 16))) for name in "qkv"} | {"beam_idx": np.int32(order)}
        for count, order in ((4, [0, 1]), (1, [1, 0]), (1, [0, 0]), (1, [1, 0]))
    ]
    finding = od.diagnose(xml, inputs=inputs, device="GPU", release="2026.1", **F32).findings[0]
    assert (finding.origin, finding.confirmed) == ("plugin", True), finding.summary
    assert od.diagnose(xml, inputs=inputs, device="GPU", **F32).healthy
