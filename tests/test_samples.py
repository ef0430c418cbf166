"""The samples run as they stand. They share one process, to load the libraries once."""

import runpy
import shutil

import pytest

import ovdebug as od
from tests.commands import ROOT, python

EXPECTED = {
    "preview": ["hidden: bf16[1,12,576]", "codes(size=100): 0 0", "scores * 2: f32[2,2]", "!! 1 NaN, 1 Inf"],
    "npy_input": ["[[1 0 3]\n [0 5 0]]"],
    "reference_fallback": ["step 0 logits: MISMATCH", "ref = "],
    "token_tail": [r"\xa9],2[<|im_end|>],198[\n]"],
    "stepping": ["step 0: 504[The]", "(forced)", "keys of block 0: f32[1,3,"],
    "watch_optimum": ["step 1 input position_ids: i64[1,1] min=3"],
    "llm_pipeline": ["model.layers.11: f32[1,36,576]", "as it is: The sky is blue"],
    "whisper_pipeline": ["encoder_model/layers.3: f32[1,1500,384]", "step 1 input decoder_model/input_ids", "heard:"],
}


def test_no_sample_goes_untested():
    # By the tests below, and those of the pytest plugin, of captured calls, of releases and of the kinds.
    elsewhere = {"demo", "guard_with_pytest", "change_adapter", "system_message"}
    elsewhere |= {"search_texts", "chat_about_pictures", "transcribe", "generate_image", "own_loop", "optimum_batch"}
    assert {path.stem for path in (ROOT / "samples").glob("*.py")} == {*EXPECTED, *elsewhere}


@pytest.mark.parametrize("name", EXPECTED)
def test_sample(name, capsys):
    runpy.run_path(str(ROOT / "samples" / f"{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    for text in EXPECTED[name]:
        assert text in output
    if name == "reference_fallback":
        fp32, int4, assigned = (line[16:] for line in output.splitlines()[-3:])
        assert assigned == fp32 != int4
    if name == "llm_pipeline":
        assert "silenced: 'The sky is blue" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting", "line"),
    [
        ("own_loop", "reset_state", ".infer("),
        ("optimum_batch", "padding_side", ".generate("),
    ],
)
def test_the_mistake_of_a_sample_is_named(name, setting, line, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [sample := ROOT / "samples" / f"{name}.py"])
    with od.capture(tmp_path / "case"):
        runpy.run_path(str(sample), run_name="__main__")
    number = next(at for at, text in enumerate(sample.read_text().splitlines(), 1) if line in text)
    top = od.diagnose(tmp_path / "case", max_new_tokens=1).findings[0]
    assert (top.setting, top.confirmed, top.line) == (setting, True, f"{name}.py:{number}")


@pytest.mark.slow
def test_the_demo_finds_and_fixes_the_fault(tmp_path):
    result = python(ROOT / "samples" / "demo.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demo_fails_where_the_script_has_no_fault(tmp_path):
    script = (ROOT / "samples" / "change_adapter.py").read_text(encoding="utf-8")
    (tmp_path / "change_adapter.py").write_text(script.replace('"CPU"', '"CPU", ATTENTION_BACKEND="SDPA"'), "utf-8")
    demo = shutil.copy(ROOT / "samples" / "demo.py", tmp_path)
    with pytest.raises(SystemExit, match="the script is right, so this release may not have the fault"):
        runpy.run_path(demo, run_name="__main__")
