"""Each kind's faults against its source. `make accuracy` has them in 16 bits too, and the healthy runs in int8."""

import pytest

from tests import staged_faults
from tests.models import F32

# The pooling has a test of its own, and the models that embed and rank are plain IRs.
FAULTS = [fault for fault in staged_faults.FAULTS if fault.stage not in ("pooling", "model")]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.kind}: {fault.name}")
def test_a_fault_is_named_and_no_other_stage_is_blamed(fault, tmp_path):
    result = fault.diagnose(staged_faults.subject(fault.kind, tmp_path), tmp_path / "model", **F32)
    [finding] = result.findings
    assert fault.is_named_by(finding), str(finding)
    assert finding.confirmed
    assert [stage.name for stage in result.stages if stage.verdict == "wrong"] == [fault.stage]
    assert (finding.file is None) == (fault.cause in ("layer", "overflow") or fault.place == "picture size")
