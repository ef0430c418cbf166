"""Each kind's faults against its source. `make accuracy` has them in 16 bits too, and the healthy runs in int8."""

import pytest

from tests import staged_faults
from tests.models import F32

QUICK = [("llava", "picture"), ("qwen2_vl", "vision encoder"), ("whisper", "decoder")]
FAULTS = [pytest.param(x, marks=[pytest.mark.slow] * ((x.kind, x.stage) not in QUICK)) for x in staged_faults.FAULTS]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.kind}: {fault.name}")
def test_a_fault_is_named_and_no_other_stage_is_blamed(fault, tmp_path):
    result = fault.diagnose(staged_faults.subject(fault.kind, tmp_path), tmp_path / "model", **F32)
    [finding] = result.findings
    assert fault.is_named_by(finding), str(finding)
    assert finding.confirmed
    assert [stage.name for stage in result.stages if stage.verdict == "wrong"] == [fault.stage]
    assert (finding.file is None) == (fault.cause in ("layer", "overflow") or fault.place == "picture size")
