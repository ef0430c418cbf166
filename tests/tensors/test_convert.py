import ml_dtypes
import numpy as np
import openvino as ov
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import ovdebug as od
from ovdebug.tensors.convert import as_view, assign
from ovdebug.tensors.elements import ELEMENT_TYPES, element_type
from tests.commands import python

NUMERIC = [name for name in ELEMENT_TYPES if name != "string"]
EXOTIC = [name for name in NUMERIC if not ELEMENT_TYPES[name].standard]


def random_tensor(name, shape, seed=0):
    tensor = ov.Tensor(getattr(ov.Type, name), shape)
    raw = tensor.data.reshape(-1).view(np.uint8)
    raw[...] = np.random.default_rng(seed).integers(0, 2 if name == "boolean" else 256, raw.size)
    return tensor


def decoded_by_openvino(tensor):
    return ov.op.Constant(tensor).get_data(dtype=np.float32, copy=True)


def test_every_openvino_type_is_known():
    names = {name for name in dir(ov.Type) if isinstance(getattr(ov.Type, name), ov.Type)}
    assert names - {"dynamic"} == set(ELEMENT_TYPES)


@pytest.mark.parametrize("name", EXOTIC)
@pytest.mark.parametrize("shape", [[], [1], [3, 3], [5, 7, 31]])
def test_values_equal_those_that_openvino_decodes(name, shape):
    tensor = random_tensor(name, shape)
    np.testing.assert_array_equal(od.to_numpy(tensor).astype(np.float32), decoded_by_openvino(tensor))


@pytest.mark.parametrize("name", EXOTIC)
def test_openvino_decodes_what_we_encode(name):
    values = od.to_numpy(random_tensor(name, [5, 13])).astype(np.float32)
    tensor = od.to_tensor(values, name)
    assert tensor.element_type == getattr(ov.Type, name)
    np.testing.assert_array_equal(decoded_by_openvino(tensor), values)


@given(st.sampled_from(EXOTIC), st.integers(0, 99), st.integers(0, 99))
def test_any_range_of_a_tensor_decodes_alone(name, start, count):
    tensor = random_tensor(name, [9, 11])
    part = as_view(tensor).flat(start, start + count).astype(np.float32)
    np.testing.assert_array_equal(part, decoded_by_openvino(tensor).ravel()[start : start + count])


@given(hnp.array_shapes(min_dims=1, max_dims=4), st.randoms(), st.integers(0, 50), st.integers(1, 50))
def test_strided_arrays_are_read_in_row_major_order(shape, random, start, count):
    array = np.arange(np.prod(shape)).reshape(shape).transpose(random.sample(range(len(shape)), len(shape)))[::-1]
    start = min(start, array.size - 1)
    np.testing.assert_array_equal(as_view(array).flat(start, start + count), array.ravel()[start : start + count])


def test_a_region_of_a_bf16_tensor_is_read_and_written_in_place():
    whole = od.to_tensor(np.arange(12).reshape(3, 4), "bf16")
    region = ov.Tensor(whole, [1, 1], [3, 3])
    assert od.to_numpy(region).tolist() == [[5, 6], [9, 10]]
    assign(region, np.full((2, 2), -1.0))
    assert decoded_by_openvino(whole)[1].tolist() == [4, -1, -1, 7]


def test_a_host_tensor_is_not_copied():
    tensor = ov.Tensor(np.zeros(4, np.float32))
    assert np.shares_memory(od.to_numpy(tensor), tensor.data)


def test_torch_tensors_keep_their_type_and_take_assignments():
    import torch

    tensor = torch.tensor([[1.5, 3.0]], dtype=torch.bfloat16, requires_grad=True)
    assert od.to_numpy(tensor).dtype == ml_dtypes.bfloat16
    assert od.to_numpy(tensor.T).tolist() == [[1.5], [3.0]]
    assign(tensor, [[2, 4]])
    assert tensor.tolist() == [[2.0, 4.0]]


@pytest.mark.parametrize(
    ("value", "name"),
    [(256, "u8"), (-1, "u64"), (1.5, "i32"), (np.nan, "i64"), (1e5, "f16"), (16, "u4"), (2, "u1"), (500.0, "f8e4m3"),
     (7.0, "f4e2m1"), (np.nan, "nf4"), (2, "boolean"), (2.0**63, "i64")],
)  # fmt: skip
def test_a_value_that_the_type_cannot_hold_is_refused(value, name):
    with pytest.raises(od.OvdebugError, match=f"does not fit {name}"):
        od.to_tensor([0, value], name)


@pytest.mark.parametrize("thing", [None, {"a": 1}, [[1], [1, 2]], np.array([1j])])
def test_what_is_no_tensor_is_refused(thing):
    with pytest.raises(od.OvdebugError):
        od.to_numpy(thing)


def test_type_names_are_openvinos():
    assert element_type("i8").dtype == np.int8
    assert element_type("float32") is element_type(ov.Type.f32) is element_type(np.dtype(">f4"))


def test_importing_and_comparing_load_neither_openvino_nor_torch():
    script = "import sys, ovdebug; ovdebug.compare([1], [1]); print({'openvino', 'torch'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"
