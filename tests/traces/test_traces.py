import gc
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ovdebug as od
from ovdebug.files import file_stem
from ovdebug.kinds.text.requests import SCORES, answers
from ovdebug.pytest_plugin import _replace_folder
from ovdebug.tensors.convert import as_view
from ovdebug.tensors.elements import ELEMENT_TYPES
from ovdebug.traces import layout
from ovdebug.traces.event import Event, Run, Tokens
from tests import plants
from tests.commands import ROOT, python
from tests.models import F32, PROMPT

DATA = ROOT / "tests" / "data"


def write(folder, steps, tokens=(), **options):
    """Record made-up events: one dictionary of tensors for each step."""
    run = Run("test", sequences=[Tokens([1, 2], list(tokens))] if tokens else [])
    with od.record(folder, **options) as hook:
        for step, tensors in enumerate(steps):
            for name, values in tensors.items():
                view = as_view(values)
                hook(Event("layer", name, step, view.array().copy(), run, element=view.element))
    return folder


def every_type():
    numbers = {
        name: od.ramp([2, 3], name, start=1, stop=1 if name in ("boolean", "u1", "nf4") else 2)
        for name in ELEMENT_TYPES
        if name != "string"
    }
    return numbers | {"string": od.to_tensor(["a", "é"]), "../odd: <name>": np.float32(3), "empty": np.zeros((0, 2))}


def assert_holds_every_type(trace):
    for name, values in every_type().items():
        stored = trace.entries(0)[name].open(None).view
        assert stored.element is as_view(values).element
        np.testing.assert_array_equal(trace[0, name], od.to_numpy(values), strict=True)


def test_every_type_and_any_name_round_trips(tmp_path):
    assert_holds_every_type(od.Trace(write(tmp_path, [every_type()])))


def test_a_trace_of_format_1_opens_whole():
    trace = od.Trace(DATA / "trace-v1")
    assert_holds_every_type(trace)
    assert (trace.steps, trace.prompt_ids, trace.tokens) == ([0, 1], [1, 2], [7, 8])
    assert trace[1, "logits"].tolist() == [[[0.5, -1.0]]]


def run_recorded(export, folder, steps=6, device="CPU", **options):
    with (
        od.record(folder, **options) as hook,
        od.Stepper(export, device, taps=["**", "kv.**"], hooks=hook, **F32) as stepper,
    ):
        list(stepper.start(PROMPT).generate(steps))
    return od.Trace(folder)


def test_the_manifest_says_what_ran_and_opens_without_ovdebug(tiny, tmp_path, tiny_reference, device):
    from safetensors.numpy import load_file

    run_recorded(tiny, tmp_path, device=device)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    [run] = manifest["runs"]
    assert (run["prompt"], run["device"], run["sequences"][0]["tokens"]) == (PROMPT, device, tiny_reference.tokens)
    assert "KV_CACHE_PRECISION" in run["properties"]
    assert "openvino" in manifest["versions"]
    tensors = load_file(tmp_path / manifest["steps"][2]["files"][0])
    od.assert_close(tensors["model.norm"], tiny_reference[2, "model.norm"], atol=0.02)


def test_a_range_of_steps_and_statistics_only(tiny, tmp_path, tiny_reference):
    trace = run_recorded(tiny, tmp_path / "a", steps=5, statistics_only=True)
    assert all(
        len(load) == 8 + int.from_bytes(load[:8], "little")
        for load in map(Path.read_bytes, trace.folder.glob("*.safetensors"))
    )
    with pytest.raises(od.OvdebugError, match="no values"):
        trace[0, "logits"]
    assert od.diff(trace, tiny_reference, partial=True)
    broken = plants.scaled(tiny, tmp_path / "m", "model.layers.2.mlp.up_proj", 1.5)
    assert od.diff(run_recorded(broken, tmp_path / "b"), trace).mismatches[0].name == "model.layers.2.mlp.up_proj"
    with od.record(tmp_path / "c", steps=range(2, 4)) as hook:
        list(od.Stepper(tiny, hooks=hook).start(PROMPT).generate(6))
    assert od.Trace(tmp_path / "c").steps == [2, 3]


def test_a_diff_stops_where_the_tokens_part_and_locates_errors_in_the_cache(tiny, tmp_path, tiny_reference):
    broken = plants.scaled(tiny, tmp_path / "m", "model.layers.1.self_attn.v_proj", -2)
    trace = run_recorded(broken, tmp_path / "t")
    result = od.diff(trace, tiny_reference)
    parted = next(step for step, token in enumerate(trace.tokens) if token != tiny_reference.tokens[step])
    assert (result.parted_at, result.steps[-1]) == (parted + 1, parted)
    assert f"different tokens at step {parted}" in str(result)
    assert result.mean_kl > 0.01
    assert result.top1_agreement == pytest.approx(parted / (parted + 1))
    positions, errors = result.kv_errors()["kv.1.value"]
    assert positions == list(range(len(trace.prompt_ids) + parted))
    np.testing.assert_allclose(errors, np.full((2, len(positions)), 3), rtol=0.01)
    assert result.kv_errors()["kv.1.key"][1].max() < 0.01


def test_names_are_mapped_or_listed_and_no_pairs_is_an_error(tmp_path):
    ours = write(tmp_path / "a", [{"net.h.0": [1.0], "net.hx": [2.0]}])
    theirs = write(tmp_path / "b", [{"model.layers.0": [1.0], "more": [3.0]}])
    with pytest.raises(od.OvdebugError, match="Nothing pairs up"):
        od.diff(ours, theirs)
    result = od.diff(ours, theirs, names={"net.h": "model.layers"})
    assert (bool(result), result.only_actual, result.only_expected) == (True, ("net.hx",), ("more",))


def test_a_small_token_is_not_hidden_by_a_large_one(tmp_path):
    expected = np.float32([[[20000, 1], [1, 1]]])
    assert not od.diff(
        write(tmp_path / "a", [{"x": expected + np.float32([[0], [0.1]])}]), write(tmp_path / "b", [{"x": expected}])
    )


def test_nothing_is_overwritten_unasked_and_nothing_recorded_is_an_error(tmp_path):
    write(tmp_path / "t", [{"x": [1]}, {"x": [2]}])
    with pytest.raises(od.OvdebugError, match="already holds a trace"):
        write(tmp_path / "t", [{"x": [3]}])
    with pytest.raises(od.OvdebugError, match="Nothing was recorded"):
        write(tmp_path / "t", [], overwrite=True)
    assert od.Trace(tmp_path / "t").steps == [0, 1]
    assert od.Trace(write(tmp_path / "t", [{"x": [3]}], overwrite=True)).steps == [0]
    with pytest.raises(od.OvdebugError, match="not a trace"):
        write(tmp_path, [{"x": [1]}], overwrite=True)


def test_a_killed_run_leaves_every_finished_step(tiny, tmp_path, tiny_reference):
    script = f"""
        import time, ovdebug as od
        def hang(event):
            if (event.step, event.name) == (3, "model.layers.2"):
                print("now", flush=True)
                time.sleep(100)
        with od.record({str(tmp_path)!r}) as hook:
            list(od.Stepper({str(tiny)!r}, taps="**", hooks=[hook, hang], **{F32}).start({PROMPT!r}).generate(9))
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline().strip() == b"now"
        child.kill()
    trace = od.Trace(tmp_path)
    assert (trace.steps, trace.complete) == ([0, 1, 2], False)
    assert od.diff(trace, tiny_reference, partial=True)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_full_disk_gives_a_clear_error_and_keeps_the_earlier_steps(tmp_path):
    script = f"""
        import resource, numpy as np, ovdebug as od
        from tests.traces.test_traces import write
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            write({str(tmp_path)!r}, [{{"x": np.ones(9)}}, {{"x": np.ones(10**6)}}])
        except od.OvdebugError as error:
            print(error)
    """
    assert "Free some space" in python("-c", textwrap.dedent(script), cwd=ROOT).stdout
    assert od.Trace(tmp_path).steps == [0]
    assert len(list(tmp_path.iterdir())) == 2


def test_file_names_are_safe_and_distinct_where_case_is_ignored():
    names = ["a/b", "a_b", "a:b", "A_b", "con", "nul.x", "..", "x.", "é" * 300, ""]
    stems = [file_stem(name) for name in names]
    assert len({stem.lower() for stem in stems}) == len(names)
    assert all(stem.isascii() and len(stem) < 100 and not set(stem) & set("/:.") for stem in stems)


def test_a_long_diff_walks_its_results_once_at_most_and_leaves_the_collector_on(tmp_path):
    for step in range(40):
        np.savez(tmp_path / f"step{step}.npz", **{f"x{i}": np.ones(2) for i in range(40)})
    trace, generations = od.Trace(tmp_path), []

    def note(phase, info):
        generations.extend([info["generation"]] if phase == "start" else [])

    gc.collect()
    gc.callbacks.append(note)
    try:
        result = od.diff(trace, trace)
    finally:
        gc.callbacks.remove(note)
    assert len(result.pairs) == 1600
    assert sum(generation > 0 for generation in generations) <= 1
    with pytest.raises(od.OvdebugError, match="Nothing pairs up"):
        od.diff(trace, trace, only="absent")
    assert gc.isenabled()


def test_overwriting_a_trace_or_saved_steps_spares_other_files(tmp_path):
    theirs = [write(tmp_path / "t", [{"x": [1]}]) / "run1-step2-mine.safetensors", tmp_path / "step1000/a.safetensors"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    write(tmp_path / "t", [{"x": [2]}], overwrite=True)
    with pytest.raises(od.OvdebugError, match="is not a saved step"):
        od.SaveHook(tmp_path, overwrite=True)
    assert all(path.exists() for path in theirs)


def test_updating_a_stored_reference_spares_other_files(tmp_path):
    (notes := write(tmp_path / "old", [{"x": [1]}, {"x": [2]}]) / "notes.md").touch()
    _replace_folder(tmp_path / "old", new := write(tmp_path / "new", [{"x": [3]}]))
    assert {path.name for path in notes.parent.iterdir()} == {notes.name, *(path.name for path in new.iterdir())}


def test_the_answers_of_many_calls_take_one_read_of_the_manifest(tmp_path, monkeypatch):
    with od.record(tmp_path) as hook:
        for number in range(20):
            hook(Event("output", SCORES, 0, np.float32([number]), Run("test", number, text=[str(number)])))
    reads, read = [], layout.read_manifest
    monkeypatch.setattr(layout, "read_manifest", lambda folder: reads.append(folder) or read(folder))
    found = answers(od.Trace(tmp_path))
    assert [(one.text, one.score) for [one] in found] == [(str(number), number) for number in range(20)]
    assert len(reads) == 1
