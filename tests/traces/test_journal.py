"""A recording that is not closed, and what it costs to keep one readable."""

import json
import shutil

import numpy as np
import openvino_genai as genai
import psutil
import pytest

import ovdebug as od
from ovdebug.traces.event import Event, Run, Tokens
from tests.commands import ROOT
from tests.models import F32, PROMPT
from tests.resources import linux_only, mapped_files, removals
from tests.traces.test_traces import write

SAMPLE = ROOT / "tests" / "data" / "trace-v2"


def finish_step(hook, run, step, size=2):
    hook(Event("output", "logits", step, np.full(size, step, np.float32), run, ends_step=True))


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "trace")


def test_a_trace_of_format_2_opens_whole():
    first, second = od.Trace(SAMPLE), od.Trace(SAMPLE, run=1)
    assert (first.runs, first.complete) == (2, False)
    assert (first.steps, first.prompt_ids, first.tokens, first.run.text) == ([0, 1], [1, 2], [7, 8], "ab")
    assert (second.steps, second.prompt_ids, second.tokens, second.run.number) == ([0], [3], [], 1)
    assert first[1, "logits"].tolist() == [[[0.5, -1.0]]]


def test_a_closed_recording_is_of_format_1(tmp_path):
    write(tmp_path, [{"x": [1]}])
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_an_open_recording_follows_every_change_to_its_runs(tmp_path):
    run = Run("test", sequences=[Tokens([1, 2])])
    changes = [
        lambda: None,
        lambda: run.sequences[0].tokens.append(5),
        lambda: run.sequences.append(Tokens([3], [4, 4])),
        lambda: run.notes.append("two\nlines, é"),
        lambda: run.properties.update(a="b"),
        lambda: run.sequences[1].tokens.__setitem__(0, 9),
        lambda: run.sequences[0].prompt_ids.append(6),
        lambda: setattr(run, "text", "done"),
        lambda: setattr(run, "text", None),
        lambda: run.sequences.pop(),
    ]
    with od.record(tmp_path) as hook:
        for step, change in enumerate(changes):
            change()
            finish_step(hook, run, step)
            trace = od.Trace(tmp_path)
            assert (trace.run, trace.steps, trace.complete) == (run, [*range(step + 1)], False)
        run.text = "late"
        finish_step(hook, Run("other"), 0)
        assert (od.Trace(tmp_path).run, od.Trace(tmp_path, run=1).run) == (run, Run("other", 1))


@pytest.mark.parametrize("producer", ["stepper", "pipeline"])
def test_in_the_middle_of_a_step_the_earlier_ones_are_there_with_their_tokens(producer, tiny, tiny_reference, tmp_path):
    seen = []

    def look(event):
        if event.step and event.kind == "layer":
            trace = od.Trace(tmp_path)
            seen.append((trace.steps, trace.prompt_ids, trace.tokens))

    with od.record(tmp_path) as hook:
        options = {"taps": "model.norm", "hooks": [hook, look], **F32}
        if producer == "stepper":
            list(od.Stepper(tiny, **options).start(PROMPT).generate(4))
        else:
            with od.open_pipeline(genai.LLMPipeline, tiny, **options) as pipe:
                pipe.generate(PROMPT, max_new_tokens=4)
    assert seen == [([*range(n)], tiny_reference.prompt_ids, tiny_reference.tokens[:n]) for n in (1, 2, 3)]


def test_a_journal_that_is_cut_anywhere_gives_the_steps_that_are_whole(sample):
    journal = sample / "journal.jsonl"
    content = journal.read_bytes()
    for length in range(content.index(b"\n") + 1, len(content), 7):
        journal.write_bytes(content[:length])
        trace = od.Trace(sample)
        whole = content[:length].rpartition(b"\n")[0].count(b"run0-step")
        assert trace.steps == [*range(whole)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops\n", "not the journal"),
        (b"[]\n", "not the journal"),
        (b'{"run": 7}\n', "not the journal"),
        (b'{"run": 0, "tokens": {"3": [1]}}\n', "not the journal"),
        (b'{"run": 0, "tokens": 3}\n', "not the journal"),
        (b'{"run": 0, "step": 2, "files": ["../x.safetensors"]}\n', "outside the trace"),
        (None, "Cannot read"),
    ],
)
def test_a_damaged_or_missing_journal_is_refused_by_name(sample, line, cause):
    journal = sample / "journal.jsonl"
    if line is None:
        journal.unlink()
    else:
        journal.write_bytes(journal.read_bytes() + line)
    with pytest.raises(od.OvdebugError, match=cause) as refusal:
        od.Trace(sample)
    assert "journal.jsonl" in str(refusal.value)


def test_overwriting_a_killed_recording_keeps_nothing_of_it(sample):
    with od.record(sample, overwrite=True) as hook:
        finish_step(hook, Run("test"), 4)
        assert (od.Trace(sample).runs, od.Trace(sample).steps) == (1, [4])
    assert len(list(sample.iterdir())) == 2


@linux_only
def test_a_long_recording_writes_little_more_than_its_size(tmp_path):
    run, before = Run("test", sequences=[Tokens([*range(1000)])]), psutil.Process().io_counters().write_chars
    with od.record(tmp_path) as hook:
        for step in range(300):
            finish_step(hook, run, step, size=512)
            run.sequences[0].tokens.append(step)
    written = psutil.Process().io_counters().write_chars - before
    assert 1 <= written / sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.2


@linux_only
@pytest.mark.parametrize("size", [8, 2 << 20], ids=["read", "mapped"])
def test_a_trace_maps_nothing_between_reads(tmp_path, size):
    folder = write(tmp_path / "trace", [{"x": np.arange(size, dtype=np.float32)}])
    trace = od.Trace(folder)
    values = trace.entries(0)["x"].open(None).view.array()
    assert (values[-1], values.flags.writeable) == (size - 1, False)
    assert any(path.startswith(str(folder)) for path in mapped_files()) == (size > 8)
    del values
    assert trace[0, "x"][-1] == size - 1
    with removals() as removed:
        shutil.rmtree(folder)
    assert list(removed.values()) == [False, False]


def test_a_trace_that_was_replaced_under_its_reader_is_not_read_as_the_old_one(tmp_path):
    entry = od.Trace(write(tmp_path, [{"x": [1]}])).entries(0)["x"]
    write(tmp_path, [{"x": [2, 3]}], overwrite=True)
    with pytest.raises(od.OvdebugError, match="has changed since"):
        entry.open(None)
