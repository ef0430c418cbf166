"""Each kind's faults against its original. `make accuracy` has them in 16 bits too, and the healthy runs in int8."""

import shutil

import pytest

import ovdebug as od
from ovdebug.models.hub import original_file
from tests import models, staged_faults
from tests.models import F32


@pytest.mark.parametrize("fault", staged_faults.FAULTS, ids=lambda fault: f"{fault.kind}: {fault.name}")
@pytest.mark.slow
def test_a_fault_is_named_and_no_other_stage_is_blamed(fault, tmp_path):
    result = fault.diagnose(staged_faults.subject(fault.kind, tmp_path), tmp_path / "model", **F32)
    [finding] = result.findings
    assert fault.is_named_by(finding), str(result)
    assert finding.confirmed
    assert [stage.name for stage in result.stages if stage.verdict == "wrong"] == [fault.stage]
    assert (finding.file is None) == (fault.cause in ("layer", "overflow") or fault.place == "picture size")


@pytest.mark.slow
def test_a_pooling_file_that_was_never_downloaded_is_said_to_be_unchecked(tmp_path):
    original = tmp_path / "original"
    from transformers import AutoModel, AutoTokenizer

    for kind in (AutoModel, AutoTokenizer):
        kind.from_pretrained(models.MINILM).save_pretrained(original)
    shutil.copyfile(original_file(models.MINILM, "modules.json"), original / "modules.json")
    result = od.diagnose(od.export(models.MINILM), documents=["The sky is blue."], reference=original, **F32)
    assert f"No 1_Pooling/config.json of {original} was found, so your pooling was not checked." in result.gaps
