"""The worker: what it remembers, how it dies, and that it leaves nothing behind."""

import os
import re
import signal
import sys
import time

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import psutil
import pytest

import ovdebug as od
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import open_lab
from tests import plants
from tests.commands import ovdebug, press_ctrl_c, python, start, strict_json
from tests.models import F32, PROMPT

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")


@pytest.mark.slow
def test_a_setup_and_a_workload_give_genais_own_reply_as_a_trace_once(tiny, tiny_reference):
    setup, workload = (
        Setup("LLMPipeline", str(tiny), properties=F32),
        Workload.of("generate", inputs=PROMPT, max_new_tokens=6),
    )
    said = []
    with open_lab(said.append) as lab:
        plain, tapped = lab.run("a", setup, workload), lab.run("b", setup, workload, taps=["model.layers.*"])
        assert lab.run("c", setup, workload).folder == plain.folder != lab.run("d", setup, workload, attempt=1).folder
        assert plain.run.text == [genai.LLMPipeline(tiny, "CPU", **F32).generate(PROMPT, max_new_tokens=6)]
        assert plain.tokens == tiny_reference.tokens
        assert od.diff(tapped, tiny_reference).names[-2:] == ["model.layers.3", "logits"]
    assert said == ["a", "b", "d"]
    assert not lab.scratch.exists()


def test_a_native_crash_is_a_finding_with_its_step_and_the_report_is_written(tiny, tiny_reference, tmp_path):
    def at_step_2(inputs):
        return ops.greater(ops.reduce_max(inputs["position_ids"], [0, 1]), np.int64(len(tiny_reference.prompt_ids)))

    broken = plants.edit_graph(tiny, tmp_path / "m", plants.crash_when(at_step_2))
    result = ovdebug("diagnose", broken, "-p", PROMPT, "--backend", "SDPA", "--json", "--html", tmp_path / "r.html")
    [finding] = strict_json(result)["findings"]
    assert (result.returncode, finding["cause"], finding["confirmed"]) == (1, "crash", False)
    # GenAI starts a step's inference before it streams the token of the step before.
    assert re.search(r"died of .* in call 0, at step [12]\.", finding["evidence"][0])
    assert "the process crashes, even with every feature off" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_crash_that_needs_a_feature_names_it(tiny, tmp_path):
    def in_a_batch(inputs):
        return ops.greater(ops.reduce_max(inputs["beam_idx"], [0]), np.int32(0))

    broken = plants.edit_graph(tiny, tmp_path / "m", plants.crash_when(in_a_batch))
    [finding] = od.diagnose(broken, [PROMPT, "Hi"], batch=True, max_new_tokens=3, ATTENTION_BACKEND="SDPA").findings
    assert (finding.cause, finding.setting, finding.confirmed, finding.fix) == (
        "crash",
        "batch",
        True,
        {"batch": False},
    )


def test_a_crash_of_a_plain_model_is_a_finding(tiny, tmp_path):
    x = ops.parameter([1, 1], ov.Type.i32, name="x")
    ov.save_model(ov.Model([ops.gather_nd(np.zeros(4, np.float32), x)], [x]), tmp_path / "m.xml")
    [finding] = od.diagnose(tmp_path / "m.xml", inputs={"x": [[2**30]]}).findings
    assert (finding.cause, finding.summary) == ("crash", "the process crashes, even with every feature off")


def start_long_diagnosis(tiny, scratch):
    endless = ["-n", "100000", "--generation=ignore_eos=true", "--json"]
    parent = start("-m", "ovdebug", "diagnose", tiny, "-p", PROMPT, *endless, env=os.environ | {"TMPDIR": str(scratch)})
    next(line for line in parent.stderr if line.startswith("Running your calls"))
    # On Windows, a virtual environment's Python starts the real one.
    every = psutil.Process(parent.pid).children(recursive=True)
    workers = [one for one in every if any(word.endswith("worker:serve") for word in one.cmdline())]
    assert workers
    return parent, workers


def has_ended(process):
    for _ in range(100):
        if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(0.1)
    return False


@pytest.mark.portable
@pytest.mark.parametrize("name", ["Ctrl-C", pytest.param("terminate", marks=posix_only), "kill"])
def test_no_worker_outlives_its_parent(name, tiny, tmp_path):
    parent, workers = start_long_diagnosis(tiny, tmp_path)
    assert list(tmp_path.iterdir())
    with parent:
        press_ctrl_c(parent) if name == "Ctrl-C" else getattr(parent, name)()
        assert "Traceback" not in parent.communicate(timeout=30)[1]
    assert all(map(has_ended, workers))
    assert name == "kill" or (parent.returncode not in (0, 1) and list(tmp_path.iterdir()) == [])


SIGNALLED = """
import gc, signal, sys, time, weakref
from ovdebug.experiments.lab import open_lab

def send(*_):
    signal.raise_signal(getattr(signal, sys.argv[1]))

with open_lab() as lab:
    print(lab.start()._process.pid, flush=True)
    {}
print("survived")
"""


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize(
    "where",
    [
        "gc.callbacks.append(lambda *_: send(gc.callbacks.pop())); gc.collect(); time.sleep(600)",
        "weakref.finalize(set(), send)",
        "stop = lab.stop; lab.stop = lambda: (send(), stop()); lab.folder_copy(lab.scratch)",
    ],
    ids=["collector", "finalizer at the end", "clean-up"],
)
def test_a_signal_ends_the_process_and_all_is_cleaned_up_wherever_it_lands(name, where, tmp_path):
    done = python("-c", SIGNALLED.format(where), name, env=os.environ | {"TMPDIR": str(tmp_path)}, timeout=120)
    assert done.returncode == {"SIGINT": -signal.SIGINT, "SIGTERM": 128 + signal.SIGTERM}[name], done.stderr
    assert "survived" not in done.stdout
    assert not psutil.pid_exists(int(done.stdout))
    assert list(tmp_path.iterdir()) == []


def test_a_lab_does_not_remove_a_trace_of_the_users(tiny_reference):
    with open_lab() as lab:
        lab.forget(tiny_reference)
    assert od.Trace(tiny_reference.folder).steps
