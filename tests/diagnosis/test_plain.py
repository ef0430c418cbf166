"""`diagnose` of any IR on given inputs."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from tests import models, plants
from tests.commands import assert_refused, ovdebug, python, strict_json
from tests.models import F32

RANDOM = np.random.default_rng(0)
PICTURE = RANDOM.normal(size=(1, 3, 96, 96)).astype(np.float32)
WEIGHTS = RANDOM.normal(size=(2, 8, 8)).astype(np.float32)
X = RANDOM.normal(size=(3, 8)).astype(np.float32)


def said(result):
    return [(one.cause, one.layer or one.setting, one.origin, one.confirmed) for one in result.findings]


def save(path, outputs, inputs):
    for number, output in enumerate(outputs):
        output.output(0).set_names({f"y{number}"})
    ov.save_model(ov.Model(outputs, inputs), path, compress_to_fp16=False)
    return path


def perceptron(path, rows=3, gains=(1, 1)):
    x = ops.parameter([rows, 8], ov.Type.f32, name="x")
    hidden = ops.relu(ops.matmul(x, WEIGHTS[0] * np.float32(gains[0]), False, False, name="first"), name="relu")
    masked = ops.add(hidden, np.where(np.arange(8) == 3, -np.inf, 0).astype(np.float32), name="mask")
    result = ops.matmul(
        ops.softmax(masked, 1, name="soft"), WEIGHTS[1] * np.float32(gains[1]), False, False, name="second"
    )
    return save(path, [result, ops.reduce_sum(result, [0, 1], name="total")], [x])


def damage_convolution(module):
    def edit(model):
        convolution = plants.own_ops(model, f"{module}.normalization")[0].input_value(0).get_node()
        plants.rewrite(plants.constants(convolution, 1)[0], lambda values: values * 1.05)

    return edit


@pytest.mark.slow
def test_resnet50_is_healthy_against_its_source_at_the_default_precision():
    result = od.diagnose(models.RESNET, inputs={"pixel_values": PICTURE})
    assert [one for one in result.findings if one.setting != "INFERENCE_PRECISION_HINT"] == []
    assert len(result.layers) > 100


@pytest.mark.parametrize(
    ("module", "reference"),
    [
        pytest.param("resnet.encoder.stages.2.layers.3.layer.1", "source", marks=pytest.mark.slow),
        ("resnet.encoder.stages.1.layers.0.shortcut", "IR"),
    ],
)
def test_a_damaged_convolution_of_resnet50_is_named(module, reference, tmp_path):
    export = od.export(models.RESNET)
    broken = plants.edit_graph(export, tmp_path / "m", damage_convolution(module)) / "openvino_model.xml"
    od.save(tmp_path / "x.npy", PICTURE)
    against = ["--reference", models.RESNET if reference == "source" else export, "--reproducer", tmp_path / "r"]
    result = ovdebug("diagnose", broken, "--input", f"pixel_values={tmp_path / 'x.npy'}", *against, "--json")
    [finding] = [one for one in strict_json(result)["findings"] if one["cause"] == "layer"]
    assert (finding["layer"], finding["origin"], finding["confirmed"]) == (module, "export", True)
    assert python("-I", tmp_path / "r" / "reproduce.py").stdout.endswith("FAULT REPRODUCED\n")


@pytest.mark.slow
def test_a_text_encoder_pairs_with_its_source_also_as_int8(tmp_path):
    import nncf

    ids = np.array([[101, 7592, 2088, 102, 0], [101, 2054, 2003, 2009, 102]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(int), "token_type_ids": ids * 0}
    models.compress(od.export(models.MINILM), tmp_path / "int8", mode=nncf.CompressWeightsMode.INT8_ASYM)
    broken = plants.scaled(tmp_path / "int8", tmp_path / "m", name := "encoder.layer.3.intermediate.dense", 1.1)
    healthy = od.diagnose(tmp_path / "int8", inputs=inputs, reference=models.MINILM, **F32)
    faulty = od.diagnose(broken, inputs=inputs, reference=od.export(models.MINILM), **F32)
    assert said(healthy) == [("weight-compression", None, "compression", True)]
    assert said(faulty)[0] == ("layer", name, "export", True)


@pytest.mark.parametrize("rows", [3, -1], ids=["static", "dynamic"])
def test_without_module_paths_the_node_is_named(rows, tmp_path):
    healthy, broken = perceptron(tmp_path / "a.xml", rows), perceptron(tmp_path / "b.xml", rows, (1.01, 1))
    result = od.diagnose(broken, inputs={"x": X}, reference=healthy, **F32)
    assert said(result) == [("layer", "first", "export", True)]
    assert [(op.name, op.type) for op in result.findings[0].op] == [("first", "MatMul")]
    alone = od.diagnose(broken, inputs={"x": X}, **F32)
    assert (alone.healthy, alone.self_reference, len(alone.layers)) == (True, True, 6)


def test_a_model_without_a_cache_has_no_precision_for_one(tmp_path):
    result = od.diagnose(perceptron(tmp_path / "model.xml"), inputs={"x": X})
    assert "INFERENCE_PRECISION_HINT" in result.properties
    assert "KV_CACHE_PRECISION" not in result.properties


def test_an_overflow_in_f16_is_the_plugins(tmp_path):
    result = od.diagnose(perceptron(tmp_path / "m.xml", gains=(1e5, 1)), inputs={"x": X}, emulate="f16", **F32)
    assert said(result) == [("overflow", "first", "plugin", True)]


def test_attention_with_a_row_that_is_all_masked_is_not_called_healthy(tmp_path):
    """The CPU gives NaN where PyTorch gives zeros, or else the zeros too. Either way the verdict follows it."""
    q, mask = (
        ops.parameter([1, 2, 4, 8], ov.Type.f32, name="q"),
        ops.parameter([1, 1, 4, 4], ov.Type.boolean, name="mask"),
    )
    path = save(tmp_path / "m.xml", [ops.scaled_dot_product_attention(q, q, q, mask, name="attention")], [q, mask])
    inputs = {"q": RANDOM.normal(size=(1, 2, 4, 8)).astype(np.float32), "mask": np.tri(4, k=-1, dtype=bool)[None, None]}
    has_nan = np.isnan(ov.Core().compile_model(path, "CPU", F32)(inputs)[0]).any()
    result = od.diagnose(path, inputs=inputs, **F32)
    assert [(one.cause, one.layer) for one in result.findings] == [("overflow", "attention")] * int(has_nan)


def test_an_input_that_is_not_a_number_is_the_applications_fault(tmp_path):
    x = ops.parameter([3, 8], ov.Type.f32, name="x")
    result = od.diagnose(save(tmp_path / "m.xml", [ops.negative(x)], [x]), inputs={"x": X * np.nan})
    assert said(result) == [("input", None, "application", False)]


def test_a_reference_with_nothing_in_common_is_refused(tmp_path):
    x = ops.parameter([3, 8], ov.Type.f32, name="x")
    other, model = save(tmp_path / "o.xml", [ops.reduce_max(x, [0])], [x]), perceptron(tmp_path / "m.xml")
    od.save(tmp_path / "x.npy", X)
    assert_refused(
        ovdebug("diagnose", model, "--input", f"x={tmp_path / 'x.npy'}", "--reference", other),
        "Nothing can be compared",
    )
    assert_refused(ovdebug("diagnose", model, "--input", f"z={tmp_path / 'x.npy'}"), "no input 'z'")
    assert_refused(ovdebug("diagnose", model, "-p", "Hi"), "--input")


def test_a_model_with_quantised_activations_gets_no_blame_and_no_pass_on_a_difference(tmp_path):
    import nncf

    x = hidden = ops.parameter([-1, 64], ov.Type.f32, name="x")
    for weight in RANDOM.normal(0, 0.2, (5, 65, 64)).astype(np.float32):
        hidden = ops.relu(ops.add(ops.matmul(hidden, weight[1:], False, True), weight[:1]))
    source, rows = save(tmp_path / "a.xml", [hidden], [x]), RANDOM.normal(size=(20, 4, 64)).astype(np.float32)
    ov.save_model(nncf.quantize(ov.Core().read_model(source), nncf.Dataset(list(rows))), tmp_path / "b.xml")
    for reference, verdict in ((None, "healthy"), (source, "incomplete")):
        result = od.diagnose(tmp_path / "b.xml", inputs={"x": rows[0]}, reference=reference, **F32)
        assert (said(result), result.verdict) == ([], verdict)
    assert "FakeQuantize" in result.gaps[0]


def test_ids_are_right_or_wrong_however_large_they_are(tmp_path):
    def shifted(name, by):
        x = ops.parameter([4], ov.Type.i32, name="x")
        return save(tmp_path / name, [ops.add(x, np.int32(by))], [x])

    assert not od.diagnose(
        shifted("a.xml", 50001), inputs={"x": [1, 2, 3, 4]}, reference=shifted("b.xml", 50000)
    ).healthy


def test_inf_on_both_sides_is_noted_and_random_numbers_are_refused(tmp_path):
    x = ops.parameter([3, 8], ov.Type.f32, name="x")
    result = od.diagnose(
        save(tmp_path / "a.xml", [ops.divide(np.float32(1), ops.relu(x))], [x]), inputs={"x": X}, **F32
    )
    assert (result.healthy, "holds Inf" in " ".join(result.notes)) == (True, True)
    noise = ops.random_uniform(np.int64([3, 8]), np.float32(0), np.float32(1), "f32")
    with pytest.raises(od.OvdebugError, match="random numbers"):
        od.diagnose(save(tmp_path / "b.xml", [ops.add(x, noise)], [x]), inputs={"x": X})
