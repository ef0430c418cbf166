"""The samples and the README's examples run as they stand. They share one process, to load the libraries once."""

import re
import runpy
import shlex
import shutil

import pytest

import ovdebug as od
from tests import models
from tests.commands import ROOT, ovdebug, python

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
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_no_sample_goes_untested():
    # By the tests below, and those of the pytest plugin, of captured calls, of releases and of the kinds.
    elsewhere = {"demo", "guard_with_pytest", "change_adapter", "system_message"}
    elsewhere |= {"search_texts", "chat_about_pictures", "transcribe", "paint", "own_loop", "optimum_batch"}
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


@pytest.mark.parametrize(
    ("name", "setting", "line"),
    [
        ("own_loop", "reset_state", ".infer("),
        pytest.param("optimum_batch", "padding_side", ".generate(", marks=pytest.mark.slow),
    ],
)
def test_the_mistake_of_a_sample_is_named(name, setting, line, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [sample := ROOT / "samples" / f"{name}.py"])
    with od.capture(tmp_path / "case"):
        runpy.run_path(str(sample), run_name="__main__")
    number = next(at for at, text in enumerate(sample.read_text().splitlines(), 1) if line in text)
    top = od.diagnose(tmp_path / "case", max_new_tokens=1).findings[0]
    assert (top.setting, top.confirmed, top.line) == (setting, True, f"{name}.py:{number}")


def test_the_readmes_python_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(code, {})
    assert "model.layers.11" in capsys.readouterr().out


@pytest.mark.slow
def test_the_int4_diagnosis_in_the_docs_is_what_the_command_prints():
    page = (ROOT / "docs" / "compression.md").read_text(encoding="utf-8")
    command, shown = re.search(r"```console\n\$ ovdebug (diagnose .*?)\n(.*?)```", page, re.DOTALL).groups()
    result = ovdebug(*shlex.split(command))
    # Figures and int4 tokens vary with the processor.
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, shown.splitlines()[0])
    assert "The 210 u4 and 2 u8 weights each add an error of" in result.stdout


@pytest.mark.slow
def test_the_demo_finds_and_mends_the_fault_as_the_readme_shows(tmp_path):
    result = python(ROOT / "samples" / "demo.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    shown = re.search(r"```console\n(\$ ovdebug capture .*?)```", README, re.DOTALL)[1]
    # The wrong replies and the figures vary with the processor.
    starts = ("$", "Cause:", "  baseline", "  - It needs", "  - With", "  Origin:", "  Do:", "without it:       'The")
    steady = [line for line in shown.splitlines() if line.startswith(starts)]
    assert len(steady) == 10
    assert [line for line in result.stdout.splitlines() if line in steady] == steady
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demo_fails_where_the_script_has_no_fault(tmp_path):
    """That the script is right with its workaround is also what the README shows."""
    script = (ROOT / "samples" / "change_adapter.py").read_text(encoding="utf-8")
    (tmp_path / "change_adapter.py").write_text(f"import sys; sys.argv.append('--no-prefix-cache')\n{script}", "utf-8")
    demo = shutil.copy(ROOT / "samples" / "demo.py", tmp_path)
    with pytest.raises(SystemExit, match="the script is right, so this release may not have the fault"):
        runpy.run_path(demo, run_name="__main__")


@pytest.mark.parametrize("script", sorted((ROOT / "samples" / "faults").glob("*.py")), ids=lambda path: path.stem)
def test_a_known_fault_shows_in_its_script(script, tiny, tmp_path):
    done = python(script, tiny, models.lora(tmp_path / "a.safetensors", models.tiny(variant="source")))
    said = {"history_after_text": "", "turn_after_cancel": "token_idx < seq_len"}.get(script.stem, "wanted:")
    assert done.returncode != 0 and said in done.stdout + done.stderr
    assert ("Traceback" in done.stderr) == (script.stem == "turn_after_cancel")
    assert script.name in (ROOT / "docs" / "known-faults.md").read_text(encoding="utf-8")
