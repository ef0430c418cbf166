"""The samples and the README's examples run as they stand. They share one process, to load the libraries once."""

import re
import runpy
import shlex

import pytest

from tests.commands import ROOT, ovdebug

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
    # By the tests of the pytest plugin, of captured calls, of releases and of the kinds.
    elsewhere = {"guard_with_pytest", "change_adapter", "system_message"}
    elsewhere |= {"search_texts", "chat_about_pictures", "transcribe", "paint"}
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


def test_the_readmes_python_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(code, {})
    assert "model.layers.11" in capsys.readouterr().out


def test_the_readmes_diagnosis_is_what_the_command_prints():
    command, shown = re.search(r"```console\n\$ ovdebug (.*?)\n(.*?)```", README, re.DOTALL).groups()
    result = ovdebug(*shlex.split(command))
    # Figures and int4 tokens vary with the processor.
    assert (result.returncode, result.stdout.splitlines()[0]) == (1, shown.splitlines()[0])
    assert "The 210 u4 and 2 u8 weights have own errors" in result.stdout
