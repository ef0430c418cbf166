import gc

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from tests.models import F32

X = np.array([1, 2, 3], np.float32)


def compile_doubler(device, element=ov.Type.f32):
    x = ops.parameter([3], element, name="x")
    y = ops.add(x, x)
    y.output(0).set_names({"y"})
    return ov.Core().compile_model(ov.Model([y], [x]), device)


@pytest.fixture(scope="module")
def compiled(device):
    return compile_doubler(device)


def by_wait(wait):
    def run(compiled, x):
        request = compiled.create_infer_request()
        request.start_async({"x": x}, share_inputs=True)
        wait(request)
        return request.get_output_tensor().data.copy()

    return run


def by_callback(compiled, x):
    request, seen = compiled.create_infer_request(), []
    request.set_callback(lambda _: seen.append(request.get_output_tensor().data.copy()), None)
    request.start_async([x])
    request.wait()
    return seen[0]


def by_queue(compiled, x):
    queue, seen = ov.AsyncInferQueue(compiled, 2), []
    queue.set_callback(lambda request, _: seen.append(request.get_output_tensor().data.copy()))
    queue.start_async({"x": x}, share_inputs=True)
    queue.wait_all()
    return seen[0]


def by_queue_without_callback(compiled, x):
    queue = ov.AsyncInferQueue(compiled, 1)
    queue.start_async([x])
    queue.wait_all()
    return queue[0].get_output_tensor().data.copy()


def by_bound_tensor(compiled, x):
    request, tensor = compiled.create_infer_request(), ov.Tensor(x, shared_memory=True)
    request.set_input_tensor(tensor)
    result = request.infer()["y"]
    assert np.shares_memory(request.get_input_tensor().data, x)
    return result


WAYS = {
    "infer": lambda compiled, x: compiled.create_infer_request().infer({"x": x})["y"],
    "shared": lambda compiled, x: compiled.create_infer_request().infer(x, True, True)[0].copy(),
    "call": lambda compiled, x: compiled(x)[0],
    "new_request": lambda compiled, x: compiled.infer_new_request([x])[0],
    "wait": by_wait(lambda request: request.wait()),
    "wait_for": by_wait(lambda request: any(request.wait_for(100) for _ in range(600))),
    "callback": by_callback,
    "queue": by_queue,
    "bare_queue": by_queue_without_callback,
    "bound": by_bound_tensor,
}
every_way = pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)


@every_way
def test_each_way_of_running_gives_one_input_and_one_output_event(compiled, run):
    events = []
    with od.watch(events.append):
        run(compiled, X)
    seen = [(event.kind, event.name, event.step, event.array.tolist()) for event in events]
    assert seen == [("input", "x", 0, [1, 2, 3]), ("output", "y", 0, [2, 4, 6])]


@every_way
@pytest.mark.parametrize(("name", "result"), [("x", [14, 14, 14]), ("y", [7, 7, 7])])
def test_an_assignment_reaches_the_caller_and_spares_its_input(compiled, run, name, result):
    x = X.copy()
    with od.watch(lambda event: event.name == name and event.assign([7, 7, 7])):
        assert run(compiled, x).tolist() == result
    assert x.tolist() == [1, 2, 3]


@every_way
def test_a_hooks_exception_keeps_its_type(compiled, run):
    def fail(event):
        if event.kind == "output":
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), od.watch(fail):
        run(compiled, X)


def test_a_busy_queue_pairs_each_output_with_its_input(compiled):
    events, results = [], {}
    with od.watch(events.append):
        queue = ov.AsyncInferQueue(compiled, 3)
        queue.set_callback(lambda request, job: results.update({job: request.get_output_tensor().data[0]}))
        for job in range(40):
            queue.start_async([np.full(3, job, np.float32)], job)
        queue.wait_all()
    assert results == {job: 2 * job for job in range(40)}
    assert sorted((e.step, e.array[0]) for e in events if e.kind == "output") == sorted(results.items())


def test_openvino_is_left_as_it_was_found(compiled):
    classes = [*ov.InferRequest.__mro__[:3], *ov.AsyncInferQueue.__mro__[:2], ov.CompiledModel]
    before, events = [dict(vars(one)) for one in classes], []
    with pytest.raises(KeyError), od.watch(events.append), od.watch(events.append):
        compiled(X)
        raise KeyError
    compiled(X)
    assert [dict(vars(one)) for one in classes] == before
    assert len(events) == 4


def test_only_limits_events_to_one_request(compiled):
    ours, other, events = compiled.create_infer_request(), compiled.create_infer_request(), []
    with od.watch(events.append, only=ours):
        other.infer(X)
        ours.infer(X * 2)
    assert [event.array[0] for event in events] == [2, 4]


def test_bf16_events_hold_true_values():
    compiled, events = compile_doubler("CPU", ov.Type.bf16), []
    with od.watch(events.append):
        compiled(od.to_tensor(X, "bf16"))
    assert events[1].array.astype(float).tolist() == [2, 4, 6]


def test_a_late_or_misshapen_assignment_is_refused(compiled):
    events = []
    with od.watch(events.append):
        compiled(X)
    with pytest.raises(od.OvdebugError, match="moved on"):
        events[0].assign(X)
    with pytest.raises(od.OvdebugError, match="never broadcast"), od.watch(lambda event: event.assign([1])):
        compiled(X)


def test_a_saved_folder_checks_and_fixes_a_later_run(compiled, tmp_path, capsys):
    with od.watch(od.SaveHook(tmp_path, only="y")):
        compiled(X), compiled(X * 2)
    check = od.CheckHook(tmp_path, assign=True)
    with od.watch(check):
        results = [compiled(X)[0].tolist(), compiled(X * 3)[0].tolist()]
    assert results == [[2, 4, 6], [4, 8, 12]]
    assert not check
    assert [result.step for result in check.mismatches] == [1]
    assert "[0] ref = 4 act = 6" in capsys.readouterr().out
    with pytest.raises(od.OvdebugError, match="already holds"):
        od.SaveHook(tmp_path)


def test_a_check_without_any_reference_is_an_error(compiled, tmp_path):
    with pytest.raises(od.OvdebugError, match="holds no tensors"):
        od.CheckHook(tmp_path)
    od.save(tmp_path / "step0" / "other.npy", X)
    with pytest.raises(od.OvdebugError, match="Nothing was compared"), od.watch(od.CheckHook(tmp_path)):
        compiled(X)


def test_printing_and_stopping_on_the_first_inf(compiled, capsys):
    with pytest.raises(od.NonFiniteError, match=r"step 1 output y has 1 Inf, the first at \[2\]"):  # noqa: SIM117
        with od.watch(od.PrintHook("y"), od.StopOnNan()):
            compiled(X), compiled(np.float32([0, 0, 3e38]))
    assert "step 0 output y: f32[3] min=2 max=6" in capsys.readouterr().out


def test_seeing_nothing_is_said():
    with pytest.warns(od.OvdebugWarning, match="open_pipeline"), od.watch(print):
        pass


def test_optimum_intels_generate_is_watched_and_steered(tiny):
    import torch
    from optimum.intel import OVModelForCausalLM

    model, steps = OVModelForCausalLM.from_pretrained(tiny), []

    def steer(event):
        if event.name == "logits":
            steps.append((event.run.number, event.step))
            event.assign(np.broadcast_to(np.arange(event.array.shape[-1]) == 40 + event.step, event.array.shape))

    with od.watch(steer):
        replies = [model.generate(torch.tensor([[5, 6]]), max_new_tokens=3)[0].tolist() for _ in range(2)]
    assert replies == [[5, 6, 40, 41, 42]] * 2
    assert steps == [(run, step) for run in range(2) for step in range(3)]


def feed_of(ids):
    rows = {"input_ids": ids, "attention_mask": [1] * len(ids), "position_ids": range(len(ids))}
    return {name: np.array([row], np.int64) for name, row in rows.items()} | {"beam_idx": np.zeros(1, np.int32)}


def test_a_model_that_is_compiled_in_the_block_shows_its_layers_and_works_afterwards(tiny):
    feed, layer = feed_of([5, 6, 7]), "model.layers.1.mlp"

    def silence(event):
        if event.name == layer:
            seen.append(event.array.copy())
            event.assign(np.zeros_like(event.array))

    seen = []
    wanted = od.infer(tiny, feed, taps=layer, hooks=silence, **F32)["logits"]
    with od.watch(silence, taps=layer):
        request = ov.Core().compile_model(tiny / "openvino_model.xml", "CPU", F32).create_infer_request()
        got = request.infer(feed)["logits"]
    request.reset_state()
    gc.collect()
    plain = request.infer(feed)["logits"]

    assert len(seen) == 2 and not np.allclose(plain, got, atol=0.01)
    np.testing.assert_allclose(seen[1], seen[0], atol=1e-5)
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    np.testing.assert_allclose(plain, od.infer(tiny, feed, **F32)["logits"], atol=1e-4)


def test_taps_raise_a_hooks_own_error_and_refuse_a_model_that_was_compiled_before(tiny, compiled):
    with pytest.raises(ZeroDivisionError), od.watch(lambda event: event.kind == "layer" and 1 / 0, taps="model.norm"):
        ov.Core().compile_model(tiny / "openvino_model.xml", "CPU")(feed_of([5]))
    with pytest.raises(od.OvdebugError, match="Compile it in there"), od.watch(print, taps="model.norm"):
        compiled(X)
