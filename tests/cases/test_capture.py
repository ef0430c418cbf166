"""`ovdebug capture`. The script, run by Python alone, is the oracle."""

import json
import sys
import textwrap

import numpy as np
import openvino_genai as genai
import pytest
from safetensors.numpy import load_file

import ovdebug as od
from ovdebug.cases.folder import read_case
from tests import scripts, staged_models
from tests.commands import assert_refused, ovdebug, python, strict_json
from tests.models import F32, PROMPT

APP = """
    import atexit, sys
    import helper
    print(__name__, __file__, sys.argv, sys.path[0], "openvino" in sys.modules, input())
    from openvino_genai import LLMPipeline

    class Mine(LLMPipeline):
        pass

    pipe = Mine(helper.MODEL, "CPU", INFERENCE_PRECISION_HINT="f32")
    pipe.start_chat()
    print(ascii(pipe.generate("Why is the sky blue?", max_new_tokens=6, streamer=lambda text: print(ascii(text)))))
    atexit.register(lambda: print(ascii(pipe("And the sea?", max_new_tokens=2))))
"""


@pytest.fixture
def write_app(tiny, tmp_path):
    def write(ending=""):
        (tmp_path / "helper.py").write_text(f"MODEL = {str(tiny)!r}", "utf-8")
        (tmp_path / "app.py").write_text(textwrap.dedent(APP) + ending, "utf-8")
        return "app.py"

    return write


def calls(folder):
    return [(entry.method, entry.finished) for entry in read_case(folder).entries]


@pytest.mark.parametrize("ending", ["sys.exit(3)", "pipe.generate(5)", "raise KeyboardInterrupt"])
def test_the_scripts_output_and_exit_status_stay_as_they_were(ending, write_app, tmp_path):
    command, options = [write_app(ending), "--tap", "-h", "é"], {"cwd": tmp_path, "input": "typed\n"}
    alone, captured = python(*command, **options), ovdebug("capture", "case", *command, **options)

    def theirs(text):
        return [line for line in text.splitlines() if not line.startswith("ovdebug: ") and " at 0x" not in line]

    assert (captured.stdout, theirs(captured.stderr), captured.returncode) == (
        alone.stdout,
        theirs(alone.stderr),
        alone.returncode,
    )
    assert alone.returncode != 0
    assert "It holds the prompts" in captured.stderr
    assert calls(tmp_path / "case")[:3] == [("build", True), ("start_chat", True), ("generate", True)]
    assert read_case(tmp_path / "case").entries[-1].arguments["inputs"] == "And the sea?"


def test_a_script_that_dies_natively_leaves_what_it_did(write_app, tmp_path):
    ending = "import os\npipe.generate('Last', max_new_tokens=9, streamer=lambda text: os.abort())"
    result = ovdebug("capture", "case", write_app(ending), cwd=tmp_path, input="\n")
    # On Windows, an abort that has a handler ends with 3.
    plain = 3 if sys.platform == "win32" else python("app.py", cwd=tmp_path, input="\n").returncode
    assert result.returncode == plain not in (0, 1)
    assert calls(tmp_path / "case")[-2:] == [("generate", True), ("generate", False)]
    [finding] = strict_json(ovdebug("diagnose", tmp_path / "case", "--json"))["findings"]
    assert (finding["cause"], finding["call"], finding["confirmed"]) == ("crash", 1, False)


def test_taps_look_inside_without_an_edit(write_app, tiny_reference, tmp_path):
    options = {"cwd": tmp_path, "input": "\n"}
    alone = python(write_app(), **options)
    recorded = ovdebug("capture", "--record", "trace", "a", "app.py", **options)
    shown = ovdebug("capture", "--tap", "model.layers.2", "--preview", "b", "app.py", **options)
    wrong = ovdebug("capture", "--tap", "model.layer.2", "c", "app.py", **options)

    assert alone.stdout == recorded.stdout == shown.stdout == wrong.stdout
    assert od.diff(tmp_path / "trace", tiny_reference).steps == [0, 1, 2, 3, 4, 5]
    assert od.diff(od.Trace(tmp_path / "trace", run=0), tiny_reference)
    assert od.Trace(tmp_path / "trace").runs == 2
    assert "step 3 layer model.layers.2: f32[1,1,64]" in shown.stderr
    assert "is not tapped. No layer matches" in wrong.stderr
    assert calls(tmp_path / "a") == calls(tmp_path / "c")


def test_a_case_is_json_and_safetensors_with_the_machine_and_without_weights(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        pipe = scripts.llm(tiny)
        ids = pipe.get_tokenizer().encode(PROMPT).input_ids
        tokens = pipe.generate(ids, max_new_tokens=3).tokens
    pipe.generate("Not captured", max_new_tokens=1)
    files = [path for path in (tmp_path / "case").rglob("*") if path.is_file()]
    manifest, entry = (
        json.loads((tmp_path / "case" / name).read_text()) for name in ("case.json", "entries/00001.json")
    )

    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert sum(path.stat().st_size for path in files) < 10_000
    assert (manifest["version"], manifest["entries"]) == (2, 2)
    assert manifest["machine"]["devices"]["CPU"]["FULL_DEVICE_NAME"]
    assert entry["result"]["fields"]["tokens"] == tokens
    stored = load_file(tmp_path / "case" / "entries" / "00001.safetensors")
    np.testing.assert_array_equal(stored[entry["arguments"]["inputs"]["name"]], ids.data)


def test_what_is_not_replayed_is_named(tiny, tmp_path):
    early, history = scripts.llm(tiny), genai.ChatHistory([{"role": "user", "content": "What?"}])
    with od.capture(tmp_path / "case"):
        seer, frames = genai.VLMPipeline(staged_models.tiny("qwen2_vl"), "CPU"), np.zeros((2, 56, 56, 3), np.uint8)
        seer.generate(history, videos=[od.to_tensor(frames)], max_new_tokens=1)
        early.generate(PROMPT, max_new_tokens=1)
        scripts.llm(tiny, **F32).generate(PROMPT, max_new_tokens=2)
    result = od.diagnose(tmp_path / "case")
    assert (result.verdict, result.call, result.calls_checked) == ("incomplete", 2, 1)
    for words in ("a video in a conversation", "before the capture"):
        assert any(words in gap for gap in result.gaps), result.gaps
    assert_refused(ovdebug("diagnose", tmp_path / "case", "--call", 0), "no call to diagnose", "a video")


def test_what_cannot_be_captured_is_refused_before_the_script_runs(write_app, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "notes.txt").touch()
    assert_refused(ovdebug("capture", "full", write_app(), cwd=tmp_path), "full", "not empty")
    assert_refused(ovdebug("capture", "case", "gone.py", cwd=tmp_path), "gone.py")
    assert_refused(ovdebug("capture", "case", "--tap", "x", "app.py", cwd=tmp_path), "before CASE")
    (tmp_path / "idle.py").write_text("print('hi')")
    assert "did not import OpenVINO" in ovdebug("capture", "case", "idle.py", cwd=tmp_path).stderr
    assert_refused(ovdebug("diagnose", tmp_path / "case"), "no call to diagnose")


@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty"])
def test_a_case_is_private_and_holds_only_the_name_of_the_script(exists, tmp_path):
    (script := tmp_path / "app.py").write_text("import sys; print(sys.argv[1:])")
    if exists:
        (tmp_path / "case").mkdir(mode=0o755)
    assert "hf_secret" in ovdebug("capture", tmp_path / "case", script, "--hf-token", "hf_secret").stdout
    manifest = (tmp_path / "case" / "case.json").read_text()
    assert (json.loads(manifest)["script"], "hf_secret" in manifest) == (["app.py"], False)
    assert sys.platform == "win32" or (tmp_path / "case").stat().st_mode & 0o777 == 0o700
