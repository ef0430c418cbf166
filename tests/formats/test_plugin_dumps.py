import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import ovdebug as od
from ovdebug.checks.files import compare_files
from ovdebug.traces.event import Run
from tests import dumps
from tests.commands import assert_refused, ovdebug

ARRAY = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)
BLOCK = "model.layers.3"
# A Llama block as the CPU plugin runs it: type, node, and whose output the node really gives. SiLU is folded in.
NODES = [
    ("RMS", ".input_layernorm/aten::mul/Multiply_1", ".input_layernorm"),
    ("FullyConnected", ".self_attn.q_proj/aten::linear/MatMul", ".self_attn.q_proj"),
    ("Reshape", ".self_attn/aten::reshape/Reshape_2", None),
    ("FullyConnected", ".self_attn.o_proj/aten::linear/MatMul", ".self_attn.o_proj"),
    ("Eltwise", "/aten::add/Add", None),
    ("FullyConnected", ".mlp.gate_proj/aten::linear/MatMul", None),
    ("FullyConnected", ".mlp.up_proj/aten::linear/MatMul", ".mlp.up_proj"),
    ("Eltwise", ".mlp/aten::mul/Multiply", None),
    ("FullyConnected", ".mlp.down_proj/aten::linear/MatMul", ".mlp.down_proj"),
    ("Eltwise", "/aten::add/Add_1", ""),
]
MODULES = [BLOCK + module for *_, module in NODES if module is not None]


def value(index, step):
    return np.random.default_rng([index, step]).normal(size=(1, 1 if step else 5, 8)).astype(np.float32)


def dump(folder, form, nodes=NODES, spoil=None):
    folder.mkdir()
    for step in range(2):
        for index, (kind, node, _) in ((NODES.index(entry), entry) for entry in nodes):
            array, node = value(index, step) * (2 if (index, step) == spoil else 1), f"__module.{BLOCK}{node}"
            stem = dumps.gpu_stem(kind.lower(), node, step)
            if form == "gpu-text":
                dumps.gpu_text(folder / f"{stem}.txt", array)
            elif form == "gpu-binary":
                dumps.gpu_binary(folder, stem, array.astype(np.float16))
            else:
                write = dumps.cpu_text if form == "cpu-text" else dumps.cpu_binary
                write(folder / dumps.cpu_name(index + 95, kind, node, step), array)
    return folder


def events():
    run = Run("test")
    for step in range(2):
        for index, (*_, module) in enumerate(NODES):
            if module is not None:
                yield od.Event("layer", BLOCK + module, step, value(index, step), run)
        for module in (".mlp.gate_proj", ".mlp", ".self_attn"):
            yield od.Event("layer", BLOCK + module, step, value(99, step), run)


@pytest.fixture
def trace(tmp_path):
    with od.record(tmp_path / "trace") as hook:
        for event in events():
            hook(event)
    return tmp_path / "trace"


def test_gpu_text_lists_x_before_y_but_x_runs_fastest(tmp_path):
    path = dumps.gpu_text(tmp_path / "x.txt", ARRAY, "b_fs_yx_fsv16")
    np.testing.assert_allclose(od.load(path), ARRAY, rtol=0, atol=5.1e-7, strict=False)
    assert "6 decimals" in str(od.read_tensor(path, ARRAY))


def test_gpu_ranks_are_padded_with_ones(tmp_path):
    np.save(tmp_path / "e.npy", ARRAY[0])
    for path in (dumps.gpu_text(tmp_path / "x.txt", ARRAY[0]), dumps.gpu_binary(tmp_path, "a__b_dst0", ARRAY[0])):
        assert compare_files(path, tmp_path / "e.npy", None, None, None)
        assert compare_files(tmp_path / "e.npy", path, None, None, None)


@pytest.mark.parametrize(("layout", "axes"), [("bfyx", (0, 1, 2, 3)), ("byxf", (0, 2, 3, 1)), ("yxfb", (2, 3, 1, 0))])
def test_gpu_memory_in_another_order_of_axes_is_decoded(tmp_path, layout, axes):
    memory = ARRAY.transpose(axes)
    np.testing.assert_array_equal(od.load(dumps.gpu_binary(tmp_path, "x", ARRAY, layout, memory)), ARRAY)
    assert od.read_tensor(dumps.gpu_text(tmp_path / "x.txt", ARRAY, layout, raw=memory), ARRAY)


@pytest.mark.parametrize(
    ("layout", "memory", "cause"), [("b_fs_yx_fsv16", ARRAY, "blocked"), ("bfyx", np.pad(ARRAY, 1), "padded")]
)
def test_blocked_or_padded_gpu_memory_is_refused(tmp_path, layout, memory, cause):
    text = dumps.gpu_text(tmp_path / "x.txt", ARRAY, layout, raw=memory)
    for path in (text, dumps.gpu_binary(tmp_path, "x", ARRAY, layout, memory)):
        with pytest.raises(od.OvdebugError, match=f"{cause}.*FORMAT=text"):
            od.load(path)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.int32, np.int64])
def test_ieb_in_both_forms_and_both_numberings(tmp_path, dtype, old):
    array = (ARRAY * 20).astype(dtype)
    dumps.cpu_binary(tmp_path / "input.ieb", np.int32([1]), old)
    binary = od.load(dumps.cpu_binary(tmp_path / "b.ieb", array, old))
    text = od.load(dumps.cpu_text(tmp_path / "t.ieb", array))

    assert binary.dtype == text.dtype == array.dtype
    assert (binary.shape, binary.tobytes()) == (array.shape, array.tobytes())
    np.testing.assert_allclose(text.astype(float), array.astype(float), rtol=5e-6)


def test_an_ieb_that_is_f16_or_bf16_is_not_guessed(tmp_path):
    path = dumps.cpu_binary(tmp_path / "x.ieb", array := ARRAY.astype(ml_dtypes.bfloat16), old=True)
    with pytest.raises(od.OvdebugError, match="--dtype f16 or --dtype bf16"):
        od.read_tensor(path, ARRAY.astype(np.float16))
    assert od.load(path, dtype="bf16").tobytes() == array.tobytes()


def test_npuw(tmp_path):
    for step in range(2):
        (ARRAY + step).astype(np.float16).tofile(tmp_path / f"Model0_01_iter_{step:04d}_output_0.bin")
        (tmp_path / f"Model0_01_iter_{step:04d}_output_0.txt").write_text("f16 [2,3,4,5]\n")
    (tmp_path / "Model0_01_iter_0000_olist.txt").write_text("Model0_01_iter_0000_output_0.bin")
    trace = od.Trace(tmp_path)

    assert trace.names() == ["Model0_01_output_0"]
    np.testing.assert_array_equal(trace[1, "Model0_01_output_0"], (ARRAY + 1).astype(np.float16), strict=True)
    assert od.read_tensor(tmp_path / "Model0_01_iter_0000_output_0.txt", ARRAY)


def test_llama_cpp_checks_the_last_tokens_logits(tmp_path):
    logits, run = ARRAY[0, :1], Run("test")
    logits[0, -1].tofile(tmp_path / "llamacpp-m.bin")
    np.int32([1, 5, 9, 2]).tofile(tmp_path / "llamacpp-m-tokens.bin")
    (tmp_path / "llamacpp-m.txt").write_text("".join(f"{i}: {x:g}\n" for i, x in enumerate(logits[0, -1])))
    (tmp_path / "llamacpp-m-prompt.txt").write_text("prompt: Hello")
    hook = od.CheckHook(tmp_path)
    hook(od.Event("input", "input_ids", 0, np.int64([[1, 5, 9, 2]]), run))
    hook(od.Event("output", "logits", 0, logits.copy(), run))

    assert hook and len(hook.results) == 2
    np.testing.assert_array_equal(od.load(tmp_path / "llamacpp-m.bin"), logits[0, -1], strict=True)
    assert od.read_tensor(tmp_path / "llamacpp-m.txt", logits[0, -1])


def test_litert_lm(tmp_path):
    (tmp_path / "mask.csv").write_text(",".join(f"{x:g}" for x in ARRAY.flat) + "\n")
    save_file({"post_logits": ARRAY}, tmp_path / "decode_post_logits_step_2.safetensors", {"step": "2"})
    assert od.read_tensor(tmp_path / "mask.csv", ARRAY)
    np.testing.assert_array_equal(od.Trace(tmp_path)[2, "decode_post_logits"], ARRAY)


@pytest.mark.parametrize("form", ["gpu-text", "gpu-binary", "cpu-text", "cpu-binary"])
def test_a_dump_pairs_with_our_trace_only_where_a_node_is_a_modules_output(tmp_path, trace, form):
    folder = dump(tmp_path / "dump", form)
    for found in (od.diff(folder, trace), od.diff(trace, folder)):
        assert found
        assert (found.names, found.steps) == (MODULES, [0, 1])
    hook = od.CheckHook(folder)
    for event in events():
        hook(event)
    assert hook and len(hook.results) == 2 * len(MODULES)


@pytest.mark.parametrize("form", ["gpu-text", "gpu-binary"])
def test_gpu_against_cpu_finds_the_layer_and_the_iteration(tmp_path, form):
    found = od.diff(dump(tmp_path / "gpu", form, spoil=(8, 1)), dump(tmp_path / "cpu", "cpu-binary"))
    assert len(found.pairs) == 2 * len(NODES)
    assert [(pair.step, pair.name) for pair in found.mismatches] == [(1, f"{BLOCK}.mlp.down_proj")]


def test_a_gpu_node_that_swallowed_the_residual_add_is_not_paired(tmp_path, trace):
    folder = dump(tmp_path / "gpu", "gpu-text", [entry for entry in NODES if entry[0] != "Eltwise"])
    assert od.diff(folder, trace).names == [f"{BLOCK}.input_layernorm", f"{BLOCK}.self_attn.q_proj"]


def test_a_mismatch_in_a_dump_of_chosen_layers_warns_of_folding(tmp_path, trace):
    found = od.diff(dump(tmp_path / "gpu", "gpu-text", NODES[8:9], spoil=(8, 0)), trace)
    assert not found and "folded the next operation" in str(found)


def test_inputs_biases_and_nodes_of_one_name(tmp_path):
    node = f"__module.{BLOCK}.self_attn.q_proj/aten::linear"
    for index, (kind, name, port) in enumerate(
        [
            ("FullyConnected", f"{node}/MatMul", "in0"),
            ("FullyConnected", f"{node}/MatMul", "out0"),
            ("Eltwise", f"{node}/Add", "out0"),
            ("Convert", "copy", "out0"),
            ("Convert", "copy", "out0"),
        ]
    ):
        dumps.cpu_binary(tmp_path / dumps.cpu_name(index, kind, name, 0, port), np.float32([index]))
    trace = od.Trace(tmp_path)
    assert (trace[0, f"{BLOCK}.self_attn.q_proj:input"], trace[0, f"{BLOCK}.self_attn.q_proj"]) == (0, 2)
    assert len(trace.names()) == 5 and (0, "copy") not in trace


def test_ids_in_two_gpu_texts_get_no_slack(tmp_path):
    for name, ids in (("a", [[1000, 2001]]), ("e", [[1000, 2000]])):
        (tmp_path / name).mkdir()
        dumps.gpu_text(tmp_path / name / f"{dumps.gpu_stem('convert', 'ids')}.txt", np.array(ids))
    assert not od.diff(tmp_path / "a", tmp_path / "e")


def test_an_undecodable_file_is_reported_and_hides_no_other(tmp_path, trace):
    folder = dump(tmp_path / "gpu", "gpu-binary", NODES[:2])
    for path in folder.glob("*_rms_*"):
        path.rename(path.with_name(path.name.replace("bfyx", "b_fs_yx_fsv16")))

    assert f"!! Not compared: {BLOCK}.input_layernorm" in str(od.diff(folder, trace))
    shown = ovdebug("show", folder).stdout
    assert "blocked layout" in shown and "q_proj: f16[1,5,8,1]" in shown
    assert_refused(ovdebug("compare", folder, trace, "--name", "**norm"), "blocked layout")
