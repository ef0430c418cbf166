"""Real faults of the GPU plugin, in the releases that have them. Nothing is planted."""

import numpy as np
import openvino as ov
import pytest

import ovdebug as od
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


def test_a_fused_kernel_is_named_with_all_that_it_runs(tmp_path):
    xml, inputs = BUGS["multiply_fused_into_gather"].save(tmp_path)
    finding = od.diagnose(xml, inputs=inputs, device="GPU", release="2026.0").findings[0]
    assert finding.kernel.startswith("gather")
    assert [name.partition("_")[0] for name in finding.fused] == ["Gather", "Multiply", "Relu"]


def test_an_overflow_is_mended_and_its_reproducer_fails_only_on_the_gpu(tmp_path):
    xml, inputs = BUGS["projection_beyond_f16"].save(tmp_path)
    result = od.diagnose(xml, inputs=inputs, device="GPU", fix=tmp_path / "fix", reproducer=tmp_path / "r")
    expected = ov.compile_model(xml, "CPU", F32)(inputs)[0]
    assert np.isnan(ov.compile_model(xml, "GPU")(inputs)[0]).any()
    np.testing.assert_allclose(ov.compile_model(tmp_path / "fix" / xml.name, "GPU")(inputs)[0], expected, atol=0.02)
    assert result.mended.fix == result.findings[0].fix
    assert [python("-I", tmp_path / "r" / "reproduce.py", *device).returncode for device in ([], ["CPU"])] == [1, 0]
