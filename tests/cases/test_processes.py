"""Programs that are not one flat script: packages, child processes, servers and notebooks."""

import json
import multiprocessing
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.cases.capture import Capture
from ovdebug.cases.folder import read_case
from tests import models, plants
from tests.commands import ROOT, assert_refused, ovdebug
from tests.models import F32, PROMPT
from tests.scripts import llm

UP = "model.layers.1.mlp.up_proj"
ENGINE = """
import openvino_genai as genai

def ask(**more):
    return genai.LLMPipeline({model!r}, "CPU", **{properties}).generate({prompt!r}, **{{"max_new_tokens": 5}} | more)
"""


def write(path, model, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(ENGINE.format(model=str(model), properties=F32, prompt=PROMPT) + textwrap.dedent(text), "utf-8")
    return path


def test_a_package_runs_as_with_python_m(tiny, tmp_path):
    write(tmp_path / "desk" / "engine.py", tiny, "")
    main = "import json, sys\nfrom .engine import ask\nprint(json.dumps([ask(), sys.argv[1:], __package__]))"
    (tmp_path / "desk" / "__main__.py").write_text(main, "utf-8")
    done = ovdebug("capture", "case", "-m", "desk", "--tap", cwd=tmp_path)
    assert json.loads(done.stdout) == [llm(tiny, **F32).generate(PROMPT, max_new_tokens=5), ["--tap"], "desk"]
    assert od.diagnose(tmp_path / "case").healthy
    assert_refused(ovdebug("capture", "other", "-m", "nothing_here", cwd=tmp_path), "nothing_here")


@pytest.mark.slow
def test_every_kind_of_child_is_captured(tiny, tmp_path):
    methods = [one for one in ("spawn", "fork") if one in multiprocessing.get_all_start_methods()]
    text = f"""
        import multiprocessing, subprocess, sys
        if __name__ == "__main__" and sys.argv[1:]:
            ask()
        elif __name__ == "__main__":
            for method in {methods}:
                (child := multiprocessing.get_context(method).Process(target=ask)).start()
                child.join()
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    damaged = plants.scaled(tiny, tmp_path / "damaged", UP, 5)
    done = ovdebug("capture", tmp_path / "case", write(tmp_path / "app.py", damaged, text))
    assert f"{len(methods) + 1} child processes" in done.stderr
    result = od.diagnose(tmp_path / "case")
    assert (result.verdict, result.calls_checked) == ("healthy", len(methods) + 1)
    assert od.diagnose(tmp_path / "case", reference=tiny, call=1).findings[0].layer == UP


@pytest.mark.parametrize(("how", "verdict"), [("terminate", "healthy"), ("kill", "incomplete")])
def test_a_server_that_is_stopped_in_mid_reply_did_not_crash(how, verdict, tiny, tmp_path):
    text = "import time\nask(max_new_tokens=30, streamer=lambda _: print('writing', flush=True) or time.sleep(1))"
    command = [sys.executable, "-m", "ovdebug", "capture", tmp_path / "case", write(tmp_path / "app.py", tiny, text)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout.readline() == "writing\n"
        getattr(server, how)()
    result = od.diagnose(tmp_path / "case")
    assert (result.verdict, result.findings) == ("incomplete" if sys.platform == "win32" else verdict, ())


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("import openvino", "compiled no model"),
        ("import openvino, nothing_here", "failed before it built a model"),
        ("import openvino_genai; openvino_genai.LLMPipeline({model!r}, 'CPU')", "ended before it used it"),
    ],
)
def test_an_empty_capture_says_why(text, why, tiny, tmp_path):
    (tmp_path / "app.py").write_text(text.format(model=str(tiny)), "utf-8")
    assert why in ovdebug("capture", tmp_path / "case", tmp_path / "app.py").stderr
    with pytest.raises(od.OvdebugError, match=why):
        od.diagnose(tmp_path / "case")


def test_a_pipeline_from_before_the_capture_needs_its_folder(tiny, tmp_path):
    pipe = llm(tiny, **F32)
    with od.capture(tmp_path / "case"):
        pipe.generate(PROMPT, max_new_tokens=5)
    with pytest.raises(od.OvdebugError, match="--model"):
        od.diagnose(tmp_path / "case")
    assert od.diagnose(tmp_path / "case", moved_model=tiny, **F32).healthy


@pytest.mark.slow
def test_the_cell_magic_knows_a_pipeline_of_an_earlier_cell(tiny, tmp_path, capsys, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell, damaged = InteractiveShell(), plants.scaled(tiny, tmp_path / "damaged", UP, 5)
    try:
        shell.run_cell("%load_ext ovdebug")
        shell.run_cell(f"import openvino_genai\npipe = openvino_genai.LLMPipeline({str(damaged)!r}, 'CPU', **{F32})")
        shell.run_cell(f'%%ovdebug --reference "{tiny.as_posix()}"\nreply = pipe.generate("Hi", max_new_tokens=5)')
        shell.run_cell("%%ovdebug\nnothing = 1")
    finally:
        shell.run_cell("%unload_ext ovdebug")
    printed = capsys.readouterr()
    assert ("Cause: layer, confirmed" in printed.out, UP in printed.out) == (True, True), printed
    assert "The cell has no call to diagnose" in printed.err
    assert (isinstance(shell.user_ns["reply"], str), Capture.resident) == (True, None)


def test_a_stored_loop_of_a_child_process_opens_whole(tiny, tmp_path):
    case = shutil.copytree(ROOT / "tests" / "data" / "case-v2-loop", tmp_path / "case")
    assert [len(one.passes) for one in read_case(case).entries] == [0, 2, 2]
    assert od.diagnose(case, moved_model=tiny, device="CPU").findings[0].setting == "reset_state"


@pytest.mark.slow
def test_asr_pipeline_is_judged_as_whisper(tmp_path):
    model, sound = od.export(models.WHISPER), np.sin(np.arange(16000) / 8).tolist()
    with od.capture(tmp_path / "case"):
        genai.ASRPipeline(model, "CPU", **F32).generate(sound, max_new_tokens=4)
    result = od.diagnose(tmp_path / "case")
    assert (result.verdict, result.calls_checked) == ("healthy", 1), result
