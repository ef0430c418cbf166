from collections import namedtuple
from dataclasses import replace

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from ovdebug.models import hub
from tests import models
from tests.tensors.test_convert import NUMERIC, decoded_by_openvino


@pytest.mark.parametrize("name", NUMERIC)
def test_every_type_has_ones_limits_and_a_rising_ramp(name):
    ones, low, high, ramp = (
        decoded_by_openvino(make([2, 20], name)) for make in (od.ones, od.lowest, od.highest, od.ramp)
    )
    assert (ones == 1).all()
    assert (low < high).all()
    assert (np.diff(ramp.ravel()) >= 0).all()
    assert low[0, 0] <= ramp[0, 0] < ramp[-1, -1] <= high[0, 0]
    if name != "f8e8m0":
        assert not decoded_by_openvino(od.zeros(3, name)).any()


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("f16", -np.inf, np.inf),
        ("f8e4m3", -448, 448),
        ("i4", -8, 7),
        ("u3", 0, 7),
        ("u64", 0, 2**64 - 1),
        ("i64", -(2**63), 2**63 - 1),
    ],
)
def test_limits(name, low, high):
    assert (od.first_scalar(od.lowest((), name)), od.first_scalar(od.highest(1, name))) == (low, high)


def test_ramps_bitmaps_and_bytes():
    assert od.ramp([2, 2], "i32").data.tolist() == [[0, 1], [2, 3]]
    assert od.ramp(3, start=-1, stop=0).data.tolist() == [-1, -0.5, 0]
    assert od.from_bitmap(["10", "11"], "f32").data.tolist() == [[1, 0], [1, 1]]
    assert od.from_bitmap("10000001", "u1").data.tolist() == [0x81]
    assert od.from_bytes("Aé").data.tolist() == [65, 0xC3, 0xA9]
    assert decoded_by_openvino(od.from_bytes(b"\x1b", "u4")).tolist() == [11, 1]
    for wrong in (lambda: od.from_bytes("abc", "f32"), lambda: od.from_bitmap([0, 2]), lambda: od.first_scalar([])):
        with pytest.raises(od.OvdebugError):
            wrong()


def test_bf16_conversion_keeps_the_nesting_and_spares_other_types():
    Pair = namedtuple("Pair", "a b")
    tree = {"x": Pair(np.float32([1.5]), [ov.Tensor(np.float32([3]))]), "ids": np.int64([7]), "note": "text"}
    narrow = od.f32_to_bf16(tree)
    wide = od.bf16_to_f32(narrow)
    assert (narrow["x"].a.dtype, narrow["x"].b[0].element_type) == (ml_dtypes.bfloat16, ov.Type.bf16)
    assert (wide["x"].a.tolist(), wide["x"].b[0].data.tolist(), wide["x"].a.dtype) == ([1.5], [3], np.float32)
    assert (wide["ids"], wide["note"]) == (tree["ids"], "text")


@pytest.mark.parametrize(
    ("length", "side", "values", "mask", "positions", "dropped"),
    [
        (5, "right", [7, 8, 9, -1, -1], [1, 1, 1, 0, 0], [0, 1, 2, 0, 0], 0),
        (5, "left", [-1, -1, 7, 8, 9], [0, 0, 1, 1, 1], [0, 0, 0, 1, 2], 0),
        (2, "right", [8, 9], [1, 1], [0, 1], 1),
    ],
)
def test_fitting_pads_or_keeps_the_tail(length, side, values, mask, positions, dropped):
    fitted = od.fit([7, 8, 9], length, pad=-1, side=side)
    assert [part.tolist() for part in (fitted.values, fitted.mask, fitted.positions)] == [[values], [mask], [positions]]
    assert fitted.dropped == dropped


def test_one_value_per_item_becomes_one_per_token():
    assert od.per_token([10, 20, 30], [2, 2, 5], 6).tolist() == [[10, 10, 30, 30, 30, 30]]
    assert od.per_token([0.5, 1.5], [3, 4], 3, dropped=2).tolist() == [[0.5, 1.5, 1.5]]
    with pytest.raises(od.OvdebugError, match="never fall"):
        od.per_token([1, 2], [3, 2], 4)


@pytest.mark.parametrize(
    ("weights", "text"),
    [("int4", "u4[192,576], asymmetric, group 64"), ("int8", "u8[192,576], asymmetric, per axis 0")],
)
def test_dequantised_weights_are_what_openvino_computes_with(weights, text):
    weight = od.weights(hub.export(models.SMOLLM, weights))["model.layers.3.self_attn.k_proj"]
    x = ops.parameter([576, 576], ov.Type.f32)
    model = ov.Model([ops.matmul(x, weight.port.output, False, True)], [x])
    exact = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "INFERENCE_PRECISION_HINT": "f32"}
    computed = ov.Core().compile_model(model, "CPU", exact)(np.eye(576, dtype=np.float32))[0]
    od.assert_close(weight.dequantise(), computed.T)
    assert str(weight.type) == text
    assert (weight.type.rank, weight.type.expressed, weight.type.nbytes) == (
        2,
        "f32",
        192 * 576 // (2 if weights == "int4" else 1),
    )


def test_types_say_which_part_differs():
    found = od.weights(models.tiny(variant="int4"))
    gate, up, down = (od.tensor_type(found[f"model.layers.0.mlp.{name}_proj"]) for name in ("gate", "up", "down"))
    assert gate == replace(gate)
    assert gate != up
    assert (gate.difference(up), gate.difference(up, values=False)) == ("the scales differ", None)
    assert gate.difference(down) == "the shape differs: [128, 64] against [64, 128]"
    assert gate.difference(od.tensor_type(od.zeros([128, 64]))) == "the storage type differs: u4 against f32"
    assert (gate.quantisation.axis, gate.quantisation.group_size, gate.quantisation.scales.size) == (1, 32, 256)
