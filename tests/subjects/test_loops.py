"""A loop on an InferRequest is captured and judged. transformers says which replies are right."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from tests import loops, models, plants
from tests.commands import ROOT, ovdebug
from tests.loops import COUNT, all_again, feed, in_a_batch, one_by_one, request_for, with_beams
from tests.models import F32, PROMPT

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def prompts(original):
    return [original.ids(one) for one in ("Tell me a story about the sea, the ship and the storm.", PROMPT)]


@pytest.fixture(scope="module")
def right(original, prompts):
    return [original.reply(one, COUNT) for one in prompts]


def in_turn(loop):
    return lambda request, prompts, slip=None: [loop(request, one, slip) for one in prompts]


def captured(model, case, run, properties=F32):
    with od.capture(case):
        return run(request_for(model, properties))


def line_of(text):
    lines = Path(loops.__file__).read_text().splitlines()
    return f"loops.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.parametrize(
    "loop", [in_turn(one_by_one), in_turn(all_again), in_a_batch], ids=["cache", "no cache", "batch"]
)
def test_a_right_loop_is_healthy(loop, tiny, prompts, right, tmp_path):
    assert captured(tiny, tmp_path / "case", lambda request: loop(request, prompts)) == right
    result = od.diagnose(tmp_path / "case")
    assert (result.verdict, result.calls_checked) == ("healthy", 1 if loop is in_a_batch else 2)


@pytest.mark.parametrize(
    ("loop", "slip", "setting", "words"),
    [
        (in_turn(one_by_one), "no reset", "reset_state", "not reset"),
        (in_turn(one_by_one), "reset each step", "reset_state", "in the middle of a reply"),
        (in_turn(one_by_one), "positions restart", "position_ids", "position_ids is wrong"),
        (in_turn(one_by_one), "positions ahead", "position_ids", "position_ids is wrong"),
        (in_turn(one_by_one), "short mask", "attention_mask", "attention_mask is wrong"),
        (in_turn(one_by_one), "mask hides the past", "attention_mask", "attention_mask is wrong"),
        (in_turn(one_by_one), "first row", "logits", "wrong row"),
        (in_turn(all_again), "fed again", "input_ids", "fed again"),
        (in_a_batch, "right padding", "padding_side", "padded on the right"),
        (in_a_batch, "beam_idx", "beam_idx", "beam_idx is wrong"),
        (in_a_batch, "first sequence", "logits", "wrong row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slip_is_named_with_its_line(loop, slip, setting, words, tiny, prompts, right, tmp_path):
    assert captured(tiny, tmp_path / "case", lambda request: loop(request, prompts, slip)) != right
    top = (result := od.diagnose(tmp_path / "case")).findings[0]
    assert (top.setting, top.origin, top.confirmed, top.line) == (setting, "application", True, line_of(".infer("))
    assert words in str(result)


def test_padding_that_the_mask_shows_is_named(tiny, prompts, right, tmp_path):
    assert captured(tiny, tmp_path / "case", lambda request: in_a_batch(request, prompts, "padding shown")) != right
    top = od.diagnose(tmp_path / "case").findings[0]
    assert (top.cause, top.origin, "pad" in top.summary) == ("input", "application", True)


@pytest.mark.parametrize("slip", [None, "beams not reordered"])
def test_a_beam_search_must_reorder_its_cache(slip, tiny, original, prompts, tmp_path):
    got = captured(tiny, tmp_path / "case", lambda request: with_beams(request, prompts[1], slip))
    assert (got == original.reply(prompts[1], COUNT, num_beams=3)) == (slip is None)
    result = od.diagnose(tmp_path / "case")
    assert [(one.setting, one.confirmed) for one in result.findings] == [("beam_idx", True)] * bool(slip)
    assert result.healthy == (slip is None)


@pytest.mark.parametrize("variant", ["fp32", "int4"])
def test_a_loop_that_samples_at_the_default_precision_is_healthy(variant, prompts, tmp_path):
    def draw(logits, chance=np.random.default_rng(1)):  # noqa: B008
        return int((logits / 0.8 + chance.gumbel(size=logits.shape)).argmax())

    model = models.tiny(variant=variant)
    captured(model, tmp_path / "case", lambda request: [one_by_one(request, x, None, draw, 30) for x in prompts], {})
    result = od.diagnose(tmp_path / "case")
    assert result.healthy, result


def test_a_loop_that_takes_the_worst_token_does_not_pass(tiny, prompts, tmp_path):
    captured(tiny, tmp_path / "case", lambda request: one_by_one(request, prompts[0], None, np.argmin, 16))
    assert od.diagnose(tmp_path / "case").verdict == "incomplete"


def test_a_chat_that_keeps_its_state_and_a_reset_of_each_state_are_healthy(tiny, prompts, right, tmp_path):
    def run(request):
        seen = len(prompts[0]) + len(one_by_one(request, prompts[0])) - 1
        length = seen + len(prompts[1])
        feed(request, prompts[1:], np.ones((1, length)), [range(seen, length)])
        for state in request.query_state():
            state.reset()
        return one_by_one(request, prompts[1], "no reset")

    assert captured(tiny, tmp_path / "case", run) == right[1]
    assert od.diagnose(tmp_path / "case").healthy


def test_threads_with_a_request_each_are_told_apart(tiny, prompts, right, tmp_path):
    with od.capture(tmp_path / "case"), ThreadPoolExecutor(2) as pool:
        compiled = ov.compile_model(str(tiny / "openvino_model.xml"), "CPU", F32)
        assert [*pool.map(lambda one: one_by_one(compiled.create_infer_request(), one), prompts)] == right
    result = od.diagnose(tmp_path / "case")
    assert (result.verdict, result.calls_checked) == ("healthy", 2)


@pytest.mark.parametrize("copies", [True, False])
def test_logits_that_are_read_after_the_next_inference(copies, tiny, prompts, tmp_path):
    with od.capture(tmp_path / "case"):
        request, kept = request_for(tiny), []
        for step, token in enumerate(prompts[1][:2]):
            feed(request, [[token]], np.ones((1, step + 1)), [[step]])
            logits = request.get_tensor("logits").data
            kept.append(logits.copy() if copies else logits)
        assert np.array_equal(*kept) != copies
    found = [(one.origin, one.setting, one.confirmed) for one in od.diagnose(tmp_path / "case").findings]
    assert found == [("application", "logits", True)] * (not copies)


def test_a_warm_up_with_zeros_is_healthy(tiny, prompts, tmp_path):
    captured(tiny, tmp_path / "case", lambda request: [one_by_one(request, one) for one in ([0, 0], prompts[1])])
    assert od.diagnose(tmp_path / "case").healthy


def test_a_damaged_export_under_a_right_loop_is_named(tiny, prompts, right, tmp_path):
    damaged = plants.scaled(tiny, tmp_path / "damaged", UP, 5)
    assert captured(damaged, tmp_path / "case", lambda request: one_by_one(request, prompts[0])) != right[0]
    top = od.diagnose(tmp_path / "case", reference=tiny).findings[0]
    assert (top.cause, top.layer, top.confirmed) == ("layer", UP, True)


@pytest.mark.slow
def test_a_lone_ir_under_another_name_needs_no_tokenizer(tiny, prompts, tmp_path):
    for suffix in ("xml", "bin"):
        shutil.copy(tiny / f"openvino_model.{suffix}", tmp_path / f"llm.{suffix}")
    with od.capture(tmp_path / "case"):
        request = ov.Core().compile_model(ov.Core().read_model(tmp_path / "llm.xml"), "CPU", F32).create_infer_request()
        one_by_one(request, prompts[0]), one_by_one(request, prompts[1], "no reset")
    assert od.diagnose(tmp_path / "case", call=0).healthy
    assert od.diagnose(tmp_path / "case").findings[0].setting == "reset_state"


def test_a_case_keeps_tokens_and_top_logits_only(tiny, prompts, tmp_path):
    captured(tiny, tmp_path / "case", lambda request: one_by_one(request, prompts[0], count=100))
    assert sum(one.stat().st_size for one in (tmp_path / "case" / "entries").iterdir()) < 100 * 320 * 4


def test_a_damaged_journal_is_refused(tiny, prompts, tmp_path):
    captured(tiny, tmp_path / "case", lambda request: one_by_one(request, prompts[0]))
    [journal] = (tmp_path / "case" / "entries").glob("*.jsonl")
    first, *rest = journal.read_text().splitlines(keepends=True)
    journal.write_text(json.dumps(json.loads(first) | {"ids": "none"}) + "\n" + "".join(rest))
    with pytest.raises(od.OvdebugError, match="is damaged"):
        od.diagnose(tmp_path / "case")


def test_taps_and_a_trace_of_a_loop(tiny, prompts, right, tmp_path):
    (script := tmp_path / "app.py").write_text(
        "from pathlib import Path\nfrom tests.loops import *\n"
        f"print(one_by_one(request_for(Path({str(tiny)!r})), {prompts[1]}))",
        "utf-8",
    )
    options = "--tap", UP, "--preview", "--record", tmp_path / "trace"
    done = ovdebug("capture", *options, tmp_path / "case", script, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (done.returncode, json.loads(done.stdout)) == (0, right[1]), done.stderr
    assert done.stderr.count(UP) == COUNT
    assert len(od.Trace(tmp_path / "trace").steps) == COUNT


@pytest.fixture
def plain(tmp_path):
    given = ops.parameter([1, 16], np.float32, name="x")
    weights = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
    ov.save_model(ov.Model([ops.relu(ops.matmul(given, weights, False, True))], [given]), tmp_path / "plain.xml", False)
    return tmp_path / "plain.xml"


def test_inferences_of_any_model_are_judged_however_they_are_started(plain, tmp_path):
    inputs = np.random.default_rng(1).normal(size=(6, 1, 16)).astype(np.float32)
    with od.capture(tmp_path / "case"):
        compiled = ov.Core().compile_model(plain, "CPU", F32)
        compiled(inputs[0])
        (request := compiled.create_infer_request()).start_async(inputs[1])
        request.wait()
        queue, got = ov.AsyncInferQueue(compiled, 2), []
        queue.set_callback(lambda done, _: got.append(done.get_output_tensor().data.copy()))
        for one in inputs[2:]:
            queue.start_async(one)
        queue.wait_all()
    result = od.diagnose(tmp_path / "case")
    assert (len(got), result.verdict, result.calls_checked) == (4, "healthy", 6), result
    del compiled, request, queue  # Windows lets nobody write to a file that is mapped.
    weights = np.fromfile(plain.with_suffix(".bin"), np.float32)
    (weights * 2).tofile(plain.with_suffix(".bin"))
    assert od.diagnose(tmp_path / "case").verdict == "faulty"


@pytest.mark.parametrize("use", ["stacked later", "one buffer"])
def test_two_outputs_that_share_memory(use, plain, tmp_path):
    with od.capture(tmp_path / "case"):
        request, kept, buffer = ov.Core().compile_model(plain, "CPU", F32).create_infer_request(), [], None
        for value in (1, -1):
            request.infer(np.full((1, 16), value, np.float32))
            buffer = buffer if kept and use == "one buffer" else request.output_tensors[0].data
            kept.append(buffer.reshape(request.get_output_tensor().shape).copy() if use == "one buffer" else buffer)
        first, second = np.array(kept)
    assert (first == second).all() == (use == "stacked later")
    assert od.diagnose(tmp_path / "case").verdict == ("healthy" if use == "one buffer" else "incomplete")


def test_a_model_that_was_edited_in_memory_does_not_pass_for_its_file(plain, tmp_path):
    with od.capture(tmp_path / "case"):
        model = ov.Core().read_model(plain)
        result = model.get_results()[0]
        result.input(0).replace_source_output(ops.negative(result.input_value(0)).output(0))
        ov.Core().compile_model(model, "CPU", F32)(np.ones((1, 16), np.float32))
    with pytest.raises(od.OvdebugError, match="save_model"):
        od.diagnose(tmp_path / "case")
    ov.save_model(model, tmp_path / "edited.xml", False)
    assert od.diagnose(tmp_path / "case", moved_model=tmp_path / "edited.xml").healthy
