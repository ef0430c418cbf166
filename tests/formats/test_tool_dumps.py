"""Files that torch, safetensors, Polygraphy and transformers really write."""

import json
import shutil

import numpy as np
import pytest

import ovdebug as od
from ovdebug.traces.event import Run

torch = pytest.importorskip("torch")
TYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "uint8", "bool"]
ARRAY = np.random.default_rng(0).uniform(0, 9, size=(2, 3)).astype(np.float32)


@pytest.mark.parametrize("name", TYPES)
def test_safetensors_both_ways(tmp_path, name):
    from safetensors.torch import load_file, save_file

    tensor = torch.tensor(ARRAY).to(getattr(torch, name))
    save_file({"x": tensor, "other": torch.zeros(1)}, tmp_path / "theirs.safetensors")
    loaded = od.load(tmp_path / "theirs.safetensors", name="x")
    od.save(tmp_path / "ours.safetensors", loaded)
    (back,) = load_file(tmp_path / "ours.safetensors").values()

    assert (loaded.dtype.name, back.dtype) == (name, tensor.dtype)
    assert loaded.astype(float).tolist() == back.double().tolist() == tensor.double().tolist()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64"])
def test_torch_save(tmp_path, name, zipped):
    tensor = torch.tensor(ARRAY, requires_grad=True).to(getattr(torch, name)).T
    torch.save(tensor, tmp_path / "one.pt", _use_new_zipfile_serialization=zipped)
    torch.save({"step": 3, "past": [{"key": tensor}, tensor + 1]}, tmp_path / "many.bin")

    assert od.load(tmp_path / "one.pt").astype(float).tolist() == tensor.tolist()
    assert od.load(tmp_path / "many.bin", name="past.0.key").astype(float).tolist() == tensor.tolist()
    (tmp_path / "cut.pt").write_bytes((tmp_path / "one.pt").read_bytes()[:-20])
    with pytest.raises(od.OvdebugError, match=r"cut\.pt: it is cut short"):
        od.load(tmp_path / "cut.pt")


def results(runners, iterations):
    from polygraphy.comparator import IterationResult, RunResults

    found = RunResults()
    for runner in runners:
        outputs = [{"y": ARRAY + step, "t": torch.tensor(ARRAY).bfloat16()} for step in range(iterations)]
        found.append((runner, [IterationResult(one, runner_name=runner) for one in outputs]))
    return found


def test_polygraphy_results(tmp_path):
    results(["onnxrt"], 1).save(tmp_path / "one.json")
    results(["onnxrt", "trt"], 2).save(tmp_path / "many.json")

    np.testing.assert_array_equal(od.load(tmp_path / "one.json", name="y"), ARRAY, strict=True)
    assert od.load(tmp_path / "one.json", name="t").astype(float).tolist() == torch.tensor(ARRAY).bfloat16().tolist()
    np.testing.assert_array_equal(od.load(tmp_path / "many.json", name="trt/y@1"), ARRAY + 1)
    np.testing.assert_array_equal(od.Trace(tmp_path / "many.json")[1, "trt/y"], ARRAY + 1)
    with pytest.raises(od.OvdebugError, match="onnxrt/y@0, onnxrt/y@1, trt/y@0"):
        od.load(tmp_path / "many.json", name="y")


def test_polygraphy_inputs_and_folders(tmp_path):
    from polygraphy.json import save_json

    save_json([{"x": ARRAY}], tmp_path / "inputs.json")
    np.testing.assert_array_equal(od.load(tmp_path / "inputs.json"), ARRAY)
    for step in range(2):
        results(["onnxrt"], 1).save(str(tmp_path / "out" / f"{step:010d}.json"))
    (tmp_path / "out" / "config.json").write_text(json.dumps({"a": 1}))
    trace = od.Trace(tmp_path / "out")
    assert (trace.steps, trace.names()) == ([0, 1], ["y", "t"])


@pytest.fixture(scope="module")
def debugged(tmp_path_factory):
    """The debugger's folders with and without values, and a trace of the same pass made with forward hooks."""
    from transformers import LlamaConfig, LlamaForCausalLM, model_addition_debugger_context

    folder, ids, run = tmp_path_factory.mktemp("debugger"), torch.tensor([[1, 5, 9]]), Run("test")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 400, "num_attention_heads": 2, "num_hidden_layers": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()
    for name, use_repr in (("files", False), ("prints", True)):
        with model_addition_debugger_context(model, debug_path=str(folder / name), use_repr=use_repr):
            model.forward(ids)
    torch.set_printoptions(profile="default", sci_mode=None)
    with od.record(folder / "trace") as hook, torch.no_grad():

        def emit(name, value):
            if isinstance(value, torch.Tensor):
                hook(od.Event("layer", name, 0, value.numpy().copy(), run))

        for name, module in model.named_modules():
            module.register_forward_hook(lambda _, __, output, name=name: emit(name, output))
        emit("input_ids", ids)
        emit("logits", model(ids).logits)
    return folder


def test_the_transformers_debugger_pairs_with_a_trace(debugged):
    found = od.diff(debugged / "trace", debugged / "files", rtol=0, atol=0)
    assert found
    assert {"input_ids", "logits", "model.layers.1", "model.layers.2.mlp.down_proj", "model.norm"} <= {*found.names}


def test_the_debuggers_prints_are_read_only_where_whole(debugged):
    tree = debugged / "prints" / "LlamaForCausalLM_debug_tree_FULL_TENSORS.json"
    assert od.read_tensor(tree, od.Trace(debugged / "trace")[0, "model.norm"], name="model.norm")
    with pytest.raises(od.OvdebugError, match=r"elided.*use_repr=False"):
        od.load(tree, name="model.layers.0.mlp.up_proj")
    with pytest.raises(od.OvdebugError, match="summary holds no values"):
        od.load(debugged / "files" / "LlamaForCausalLM_debug_tree_SUMMARY.json")


def test_a_tree_without_its_files_names_the_missing_one(debugged, tmp_path):
    tree = shutil.copy(debugged / "files" / "LlamaForCausalLM_debug_tree_FULL_TENSORS.json", tmp_path)
    with pytest.raises(od.OvdebugError, match=r"norm_outputs\.safetensors is not beside it"):
        od.load(tree, name="model.norm")
