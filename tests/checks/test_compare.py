import math
import tracemalloc

import ml_dtypes
import numpy as np
import openvino as ov
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import ovdebug as od
from ovdebug.tensors.elements import ELEMENT_TYPES


@pytest.mark.parametrize("fault", [1.5, np.inf, np.nan], ids=["drift", "inf", "nan"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
def test_one_bad_value_is_found_and_located(fault, dtype):
    expected = np.ones((2, 8), dtype)
    actual = expected.copy()
    actual[1, 5] = fault

    result = od.compare(actual, expected)

    assert not result
    assert (result.mismatches, result.worst_index) == (1, (1, 5))
    assert "1 of 16 values differ" in str(result)
    assert f"[1, 5] ref = 1 act = {fault}" in str(result)
    assert not od.compare(expected, actual)


@given(st.sampled_from([np.float16, np.float32, np.float64]), hnp.array_shapes(min_dims=0), st.data())
def test_mismatches_are_those_of_numpy_isclose(dtype, shape, data):
    actual, expected = (data.draw(hnp.arrays(dtype, shape)) for _ in range(2))
    with np.errstate(all="ignore"):
        close = np.isclose(actual.astype(float), expected.astype(float), rtol=0.013, atol=0.37, equal_nan=True)
    assert od.compare(actual, expected, rtol=0.013, atol=0.37).mismatches == (~close).sum()


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_figures_equal_numpys_across_pieces_and_threads(scale):
    random = np.random.default_rng(0)
    expected = (random.normal(size=(2100, 2001)) * scale).astype(np.float32)
    actual = (expected + random.normal(size=expected.shape) * scale / 10).astype(np.float32)
    a, e = actual.astype(float).ravel(), expected.astype(float).ravel()

    result = od.compare(np.asfortranarray(actual), expected, rtol=0, atol=0.45 * scale)

    wrong = np.flatnonzero(abs(a - e) > 0.45 * scale)
    assert result.mismatches == len(wrong) > 10
    assert [one.index for one in result.first] == [divmod(index, 2001) for index in wrong[:10]]
    assert result.worst_index == divmod(abs(a - e).argmax(), 2001)
    assert result.max_abs == pytest.approx(abs(a - e).max(), rel=1e-6)
    assert result.rel_l2 == pytest.approx(np.linalg.norm(a - e) / np.linalg.norm(e), rel=1e-4)
    assert result.cosine == pytest.approx(a @ e / np.linalg.norm(a) / np.linalg.norm(e), abs=1e-5)


def test_the_worst_value_is_a_mismatch_and_not_a_larger_tolerated_difference():
    assert od.compare([1000.5, 0.1], [1000.0, 0.0], rtol=0.01, atol=0).worst_index == (1,)


def test_integers_are_exact_and_do_not_wrap():
    assert not od.compare([2**62 + 1], [2**62])
    assert od.max_diff(np.uint8([0]), np.uint8([255])) == 255
    assert od.max_diff(np.uint64([2**64 - 1]), np.uint64([2**64 - 3])) == 2
    assert od.max_diff(np.int8([-128]), np.int8([127])) == 255
    assert not od.compare(np.int64([1_000_001]), np.float32([1_000_000]))


def test_default_tolerance_follows_the_coarser_type():
    values = np.float32([1.001, 300.7])
    assert od.compare(values, values.astype(ml_dtypes.bfloat16))
    assert not od.compare(values, values.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert "default for bf16" in str(od.compare(values, values.astype(ml_dtypes.bfloat16)))


def test_special_values():
    assert od.compare([np.inf, -np.inf], [np.inf, -np.inf])
    assert not od.compare([np.inf], [-np.inf], atol=math.inf)
    assert not od.compare([1.0], [np.nan], atol=math.inf)
    assert "1 NaN on both sides" in str(od.compare([np.nan, 1], [np.nan, 1]))
    assert math.isnan(od.max_diff([np.nan, 5], [0, 0]))
    assert od.max_diff([np.nan, np.inf, 5], [np.nan, np.inf, 3]) == 2


def test_shapes_are_never_broadcast_and_nothing_never_passes():
    assert "shapes differ" in str(od.compare(np.ones((1, 4)), np.ones(4)))
    assert not od.compare(np.ones((2, 4)), np.ones((1, 4)))
    assert not od.compare([], [])
    with pytest.raises(od.OvdebugError, match="shapes differ"):
        od.max_diff([1, 2], [1])


def test_strings_are_compared_exactly():
    assert od.compare(ov.Tensor(np.array(["a", "é"])), ["a", "é"])
    assert od.compare(["a", "b"], ["a", "c"]).worst_index == (1,)
    assert not od.compare(["1"], [1])


def test_assert_close_raises_the_whole_report():
    od.assert_close([1.0], [1.0])
    with pytest.raises(AssertionError, match=r"ref = 2 act = 1"):
        od.assert_close([1.0], [2.0])


@pytest.mark.parametrize("name", ["f32", "bf16", "u4", "i64"])
def test_extra_memory_does_not_grow_with_the_tensor(name):
    tensor = od.to_tensor(np.ones(1 << 23, np.uint8), name)
    tracemalloc.start()
    assert od.compare(tensor, tensor)
    od.preview(tensor)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (8 << 20 if name in ("f32", "bf16") else 20 << 20)


@pytest.mark.parametrize("name", [name for name in ELEMENT_TYPES if name != "string"])
@pytest.mark.parametrize("suffix", [".npy", ".txt"])
def test_read_tensor_reports_and_only_then_assigns(tmp_path, capsys, name, suffix):
    low = 2 if name == "f8e8m0" else 0
    reference = np.array([[1, low, 1], [low, 1, 1]])
    od.save(tmp_path / f"ref{suffix}", reference)
    tensor = od.to_tensor(np.ones((2, 3)), name)

    assert od.read_tensor(tmp_path / f"ref{suffix}", tensor).mismatches == 2
    assert od.read_tensor(tmp_path / f"ref{suffix}", tensor, assign=True).mismatches == 2

    assert f"[0, 1] ref = {low} act = 1" in capsys.readouterr().out
    np.testing.assert_array_equal(ov.op.Constant(tensor).get_data(dtype=np.float32, copy=True), reference)


@pytest.mark.parametrize(
    ("text", "message"), [("5 5 5", r"holds 3 values.*has 4"), ("5 5 5 5 5", "holds 5 values"), ("5 5 5 300", "300")]
)
def test_a_reference_that_does_not_fit_leaves_the_tensor_untouched(tmp_path, text, message):
    (tmp_path / "ref.txt").write_text(text)
    tensor = ov.Tensor(np.zeros(4, np.uint8))
    with pytest.raises(od.OvdebugError, match=message):
        od.read_tensor(tmp_path / "ref.txt", tensor, assign=True)
    assert not tensor.data.any()


def test_a_transposed_reference_is_not_reshaped_to_fit(tmp_path):
    np.save(tmp_path / "ref.npy", np.ones((3, 2), np.float32))
    assert not od.read_tensor(tmp_path / "ref.npy", np.ones((2, 3), np.float32))


def test_a_files_name_is_no_tensor(tmp_path):
    np.save(path := tmp_path / "expected.npy", values := np.arange(6, dtype=np.float32))
    for name in (path, str(path)):
        with pytest.raises(od.OvdebugError, match="read it first"):
            od.compare(values, name)
    assert od.compare("sky", "sky")
