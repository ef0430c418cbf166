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
def test_resnet50_is_healthy_against_its_original_at_the_default_precision():
    result = od.diagnose(models.RESNET, inputs={"pixel_values": PICTURE})
    assert [one for one in result.findings if one.setting != "INFERENCE_PRECISION_HINT"] == []
    assert len(result.layers) > 100


@pytest.mark.parametrize(
    ("module", "reference"),
    [
        pytest.param("resnet.encoder.stages.2.layers.3.layer.1", "original", marks=pytest.mark.slow),
        ("resnet.encoder.stages.1.layers.0.shortcut", "IR"),
    ],
)
def test_a_damaged_convolution_of_resnet50_is_named(module, reference, tmp_path):
    export = od.export(models.RESNET)
    broken = plants.edit_graph(export, tmp_path / "m", damage_convolution(module)) / "openvino_model.xml"
    od.save(tmp_path / "x.npy", PICTURE)
    against = ["--reference", models.RESNET if reference == "original" else export, "--reproducer", tmp_path / "r"]
    result = ovdebug("diagnose", broken, "--input", f"pixel_values={tmp_path / 'x.npy'}", *against, "--json")
    [finding] = [one for one in strict_json(result)["findings"] if one["cause"] == "layer"]
    assert (finding["layer"], finding["origin"], finding["confirmed"]) == (module, "export", True)
    assert python("-I", tmp_path / "r" / "reproduce.py").stdout.endswith("FAULT REPRODUCED\n")


@pytest.mark.slow
def test_a_text_encoder_pairs_with_its_original_also_as_int8(tmp_path):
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
    original, rows = save(tmp_path / "a.xml", [hidden], [x]), RANDOM.normal(size=(20, 4, 64)).astype(np.float32)
    # On a CPU without VNNI, weights of all 8 bits saturate, and the model does not even agree with itself.
    in_7_bits = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    quantised = nncf.quantize(ov.Core().read_model(original), nncf.Dataset(list(rows)), advanced_parameters=in_7_bits)
    ov.save_model(quantised, tmp_path / "b.xml")
    for reference, verdict in ((None, "healthy"), (original, "incomplete")):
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


def test_a_sequence_of_inputs_reaches_a_fault_that_the_first_does_not(tmp_path):
    def save(name, cap):
        x = ops.parameter([4], np.float32, name="x")
        total = ops.add(ops.read_value(ops.constant(np.zeros(4, np.float32)), "sum"), x, name="total")
        y = ops.result(ops.clamp(total, 0, cap, name="capped"))
        ov.save_model(ov.Model([y], [ops.assign(total, "sum")], [x]), tmp_path / name, False)
        return tmp_path / name

    model, reference = save("model.xml", 50), save("reference.xml", 500)
    for name, value in (("small", 1), ("large", 100)):
        np.save(tmp_path / f"{name}.npy", np.full(4, value, np.float32))
    small, large = (("--input", f"x={tmp_path / name}.npy") for name in ("small", "large"))
    assert ovdebug("diagnose", model, "--reference", reference, *small).returncode == 0
    result = strict_json(ovdebug("diagnose", model, "--reference", reference, *small, *large, "--json"))
    assert result["verdict"] == "faulty" and any("2 inferences" in note for note in result["notes"])


def test_a_state_that_is_read_back_as_inf_is_named_although_the_outputs_are_right(tmp_path):
    """The first inference attends to its keys as they are given, and then stores them in f16."""
    xml, values = plants.cached_attention(tmp_path / "m.xml"), np.float32(RANDOM.normal(size=(1, 2, 4, 16)))
    inputs = {"q": values / 2**20, "k": values * 2**20, "v": values, "beam_idx": np.int32([0])}
    properties = F32 | {"KV_CACHE_PRECISION": "f16"}
    request = ov.compile_model(xml, "CPU", properties).create_infer_request()
    assert np.isfinite(request.infer(inputs)[0]).all()
    assert [one.name for one in request.query_state() if np.isinf(one.state.data).any()] == ["k"]

    [finding] = od.diagnose(xml, inputs=inputs, max_new_tokens=1, **properties).findings
    assert (finding.cause, finding.summary.startswith("query_state gives wrong values for k,")) == ("state", True)


def test_a_state_that_the_reference_has_as_nan_is_not_passed(tmp_path):
    x = ops.parameter([4], np.float32, name="x")
    y = ops.result(ops.add(ops.read_value(ops.constant(np.ones(4, np.float32)), "root"), x))
    ov.save_model(ov.Model([y], [ops.assign(ops.sqrt(x), "root")], [x]), xml := tmp_path / "m.xml", False)
    result = od.diagnose(xml, inputs={"x": np.float32([1, -1, 2, 3])}, max_new_tokens=1, **F32)
    assert (result.verdict, "the state root" in " ".join(result.gaps)) == ("incomplete", True)


def test_a_state_that_cannot_be_read_is_not_passed(tmp_path):
    x, codes = ops.parameter([4], np.float32, name="x"), ops.read_value(ops.constant(np.ones(4), ov.Type.u4), "codes")
    y = ops.result(ops.add(ops.convert(codes, "f32"), x))
    ov.save_model(ov.Model([y], [ops.assign(codes, "codes")], [x]), xml := tmp_path / "m.xml", False)
    request = ov.compile_model(xml, "CPU", F32).create_infer_request()
    request.infer([X[0, :4]])
    with pytest.raises(RuntimeError):
        _ = request.query_state()[0].state
    result = od.diagnose(xml, inputs={"x": X[0, :4]}, **F32)
    assert (result.verdict, "no values for codes" in " ".join(result.gaps)) == ("incomplete", True)
