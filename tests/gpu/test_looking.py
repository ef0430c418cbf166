"""What the manual says of looking into a GPU. transformers in f32 is the oracle, and all tests share a few graphs."""

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.runners.environment import describe_environment
from tests import plants
from tests.commands import ovdebug
from tests.gpu import PROMPT
from tests.models import F32

UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("name", ["f32", "i32", "f16", "bf16", "u8"])
def test_a_remote_tensor_is_previewed_compared_and_assigned(name, tmp_path):
    od.save(tmp_path / "ref.npy", np.int32([[1, 2], [3, 9]]))
    remote = ov.Core().get_default_context("GPU").create_tensor(getattr(ov.Type, name), ov.Shape([2, 2]), {})
    remote.copy_from(od.to_tensor([[1, 2], [3, 4]], name))
    assert isinstance(remote, ov.RemoteTensor)
    assert od.preview(remote).summary.startswith(f"{name}[2,2] min=1 max=4")
    assert od.read_tensor(tmp_path / "ref.npy", remote, assign=True).worst_index == (1, 1)
    remote.copy_to(host := ov.Tensor(getattr(ov.Type, name), [2, 2]))
    assert od.compare(host, [[1, 2], [3, 9]])


def test_env_names_the_driver():
    assert describe_environment().devices["GPU"]["driver"][0].isdigit()


def test_watch_sees_and_assigns_what_a_request_is_given(tmp_path):
    plants.two_steps(tmp_path / "m.xml", 3)
    request, seen = ov.Core().compile_model(tmp_path / "m.xml", "GPU").create_infer_request(), {}

    def hook(event):
        seen[event.name] = event.array.tolist()
        if event.kind == "input":
            event.assign(-event.array)

    with od.watch(hook):
        request.infer([np.float32([1, -2, 3, -4])])
    assert seen == {"x": [1, -2, 3, -4], "y": [0, 6, 0, 12]}


@pytest.mark.parametrize("backend", ["SDPA", "PA"])
def test_the_stepper_gives_the_pipelines_tokens_and_rewinds(tiny, tiny_reference, backend):
    stepper = od.Stepper(tiny, "GPU", ATTENTION_BACKEND=backend).start(PROMPT)
    steps = list(stepper.generate(20))
    pipeline = genai.LLMPipeline(tiny, "GPU", ATTENTION_BACKEND=backend)
    assert stepper.tokens == pipeline.generate(od.to_tensor([stepper.prompt_ids]), max_new_tokens=20).tokens[0]
    for number in tiny_reference.steps:
        od.assert_close(steps[number].logits, tiny_reference[number, "logits"][0, -1], rtol=0, atol=0.05)
    stepper.rewind(3)
    stepper.step(force=9)
    stepper.rewind(1)
    for step in steps[-3:]:
        od.assert_close(stepper.step(force=step.token_id).logits, step.logits, rtol=0, atol=0.05)


def test_a_pass_with_the_shapes_of_the_last_one_is_right(tiny, tiny_reference):
    stepper = od.Stepper(tiny, "GPU")
    for _ in range(3):
        od.assert_close(stepper.start(PROMPT).step().logits, tiny_reference[0, "logits"][0, -1], rtol=0, atol=0.05)


def test_the_cache_is_read_and_assigned(tiny, tiny_reference):
    def silence(event):
        if event.step == 0 and event.kind == "state":
            event.assign(event.array * 0)

    stepper = od.Stepper(tiny, "GPU", taps="kv.0.value", hooks=silence).start(PROMPT)
    stepper.step()
    for part, values in zip(("key", "value"), stepper.kv(2), strict=True):
        od.assert_close(values, tiny_reference[0, f"kv.2.{part}"], rtol=0, atol=0.05)
    assert not stepper.kv(0).value.any()
    on_cpu = od.Stepper(tiny, taps="kv.0.value", hooks=silence, **F32).start(PROMPT)
    expected = [*on_cpu.generate(2)][1].logits
    od.assert_close(stepper.step().logits, expected, rtol=0, atol=0.05)
    assert np.abs(expected - tiny_reference[1, "logits"][0, -1]).max() > 0.5


def test_a_paged_cache_is_refused_with_a_way_out(tiny):
    stepper = od.Stepper(tiny, "GPU", ATTENTION_BACKEND="PA").start(PROMPT)
    stepper.step()
    with pytest.raises(od.OvdebugError, match="use SDPA"):
        stepper.kv(0)


@pytest.mark.slow
def test_a_compressed_cache_is_read_right_or_refused(tiny, tiny_reference):
    stepper = od.Stepper(tiny, "GPU", KV_CACHE_PRECISION="i8").start(PROMPT)
    steps = list(stepper.generate(3))
    stepper.rewind(2)
    od.assert_close(stepper.step().logits, steps[1].logits, rtol=0, atol=0.1)
    try:
        keys = stepper.kv(0).key
    except od.OvdebugError as error:
        assert "KV_CACHE_PRECISION=f16" in str(error)
    else:
        od.assert_close(keys[:, :, :-1], tiny_reference[0, "kv.0.key"], rtol=0, atol=0.05)


def test_a_broken_layer_is_recorded_and_fixed_by_assignment(tiny, tiny_reference, tmp_path):
    broken = plants.scaled(tiny, tmp_path / "m", UP, 3)
    with od.record(tmp_path / "trace") as hook:
        stepper = od.Stepper(broken, "GPU", taps=UP, hooks=hook).start(PROMPT)
        stepper.step()
    od.assert_close(od.Trace(tmp_path / "trace")[0, UP] / 3, tiny_reference[0, UP], rtol=0, atol=0.03)

    def correct(event):
        if event.name == UP:
            event.assign(tiny_reference[event.step, UP])

    fixed = od.Stepper(broken, "GPU", taps=UP, hooks=correct).start(PROMPT)
    assert [step.token_id for step in fixed.generate(6)] == tiny_reference.tokens
    assert stepper.tokens != tiny_reference.tokens[:1]


@pytest.mark.slow
def test_a_pipelines_layers_come_from_a_replay(tiny, tiny_reference, tmp_path):
    with od.record(tmp_path) as hook, od.open_pipeline(genai.LLMPipeline, tiny, "GPU", taps=UP, hooks=hook) as pipe:
        pipe.generate(PROMPT, max_new_tokens=3)
    trace = od.Trace(tmp_path)
    assert trace.tokens == tiny_reference.tokens[:3]
    for step in range(3):
        od.assert_close(trace[step, UP], tiny_reference[step, UP], rtol=0, atol=0.03)


@pytest.mark.slow
def test_the_debugger_steps_goes_back_and_saves_a_layer(tiny, tiny_reference, tmp_path):
    script = f"step 3\nback 1\nsave {UP} up.npy\ntokens\nquit\n"
    result = ovdebug("debug", tiny, "-p", PROMPT, "--device", "GPU", input=script, cwd=tmp_path)
    assert (result.returncode, "error:" in result.stderr) == (0, False), result.stderr
    assert f"{tiny_reference.tokens[1]}[" in result.stdout
    od.assert_close(od.load(tmp_path / "up.npy"), tiny_reference[1, UP], rtol=0, atol=0.03)
