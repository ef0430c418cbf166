import math

import numpy as np
import openvino as ov
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp

import ovdebug as od
from ovdebug.tensors.elements import ELEMENT_TYPES
from tests.commands import python


def test_a_small_tensor_is_shown_whole_under_its_summary():
    shown = od.preview(np.array([[1, -20], [3, 4]], np.int8), "ids")
    assert str(shown) == "ids: i8[2,2] min=-20 max=4 mean=-3 std=9.874\n[[  1 -20]\n [  3   4]]"


@pytest.mark.parametrize("name", [name for name in ELEMENT_TYPES if name != "string"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_type_and_rank_shows_its_true_values(name, shape):
    shown = od.preview(od.to_tensor(np.ones(shape), name))
    assert shown.summary.startswith(f"{name}[{','.join(map(str, shape))}]")
    assert shown.values == {(): "1", (0, 3): "[]", (2, 3): "[[1 1 1]\n [1 1 1]]"}[shape]


def test_strings_are_quoted_and_cannot_drive_the_terminal():
    shown = str(od.preview(ov.Tensor(np.array(["é\n", "\x1b[2J", "x" * 500])), "a\x1bb"))
    assert shown.startswith("a\\x1bb: string[3]\n['é\\n' '\\x1b[2J' 'xxx")
    assert len(shown) < 120


@pytest.mark.parametrize("shape", [(10**6,), (999, 999), (50, 50, 50), (7,) * 6, (2,) * 18])
def test_length_is_bounded_and_cuts_are_marked(shape):
    text = str(od.preview(np.random.default_rng(0).normal(size=shape)))
    assert "..." in text
    assert len(text) < 2500
    assert text.count("\n") < 40


def test_both_ends_of_each_axis_are_shown():
    rows = od.preview(np.arange(10000).reshape(100, 100)).values.splitlines()
    assert rows[0].split() == ["[[", "0", "1", "2", "3", "...", "96", "97", "98", "99]"]
    assert rows[-1].endswith("9998 9999]]")


def test_nan_inf_and_zeros_are_loud_only_when_present():
    assert od.preview([1.0, np.nan, np.inf, -np.inf, 3.0]).summary.endswith("max=3 mean=2 std=1 !! 1 NaN, 2 Inf")
    assert od.preview([np.nan]).summary == "f64[1] !! 1 NaN"
    assert od.preview(np.zeros(3)).summary.endswith("!! all zeros")
    assert "!!" not in od.preview([0.0, 1.0]).summary


@given(hnp.arrays(np.float32, hnp.array_shapes(), elements={"allow_nan": False, "allow_infinity": False}))
def test_statistics_equal_numpys(array):
    found, wide = od.preview(array).statistics, array.astype(np.float64)
    assert (found.min, found.max) == (wide.min(), wide.max())
    assert [found.mean, found.std] == pytest.approx([wide.mean(), wide.std()], abs=1e-12 * np.abs(wide).max())


def test_statistics_hold_across_pieces_with_a_large_offset():
    array = 1e9 + np.arange(300_000.0) / 1e5
    assert od.preview(array).statistics.std == pytest.approx(array.std(), rel=1e-6)


def test_the_flat_form_shows_head_middle_and_tail(capsys):
    od.print_array(np.arange(100), "x")
    od.print_array([True, False])
    assert capsys.readouterr().out == (
        "x(size=100): 0 1 2 3 4 ... 47 48 49 50 51 ... 95 96 97 98 99\narray(size=2): 1 0\n"
    )


def test_an_expression_is_printed_with_its_source(capsys):
    größe = np.arange(4)
    total = od.print_expr(größe[1:] * 2).sum()
    assert capsys.readouterr().out.startswith("größe[1:] * 2: i64[3] min=2")
    assert total == 12


def assert_statistics_are_of(values, found):
    finite = values[np.isfinite(values)]
    assert (found.size, found.nan, found.inf) == (values.size, np.isnan(values).sum(), np.isinf(values).sum())
    assert (found.min, found.max) == (finite.min(), finite.max())
    assert found.mean == pytest.approx(math.fsum(finite) / finite.size, abs=1e-14 * np.abs(finite).max())
    assert found.std == pytest.approx(finite.std(), rel=1e-12)


@pytest.mark.parametrize("name", [name for name, element in ELEMENT_TYPES.items() if 0 < element.bits <= 16])
@pytest.mark.parametrize("size", [1_001, 1_200_000, 1_200_011], ids=["small", "whole bytes", "padded"])
def test_the_statistics_of_a_narrow_type_are_those_of_openvinos_decoding(name, size):
    tensor = ov.Tensor(getattr(ov.Type, name), [size])
    data = tensor.data.view(np.uint8)
    # Uneven, so that a count that goes to the wrong code shows.
    data[:] = np.random.default_rng(0).random(data.size) ** 2 * (2 if name == "boolean" else 256)
    with np.errstate(invalid="ignore"):
        values = ov.op.Constant(tensor).get_data(dtype=np.float32, copy=True).astype(np.float64)
    found = od.preview(tensor).statistics
    assert_statistics_are_of(values, found)
    assert isinstance(found.min, float) == ("f" in name)


@pytest.mark.parametrize("size", [1_001, 300_001], ids=["decoded", "counted"])
def test_a_file_of_bf16_is_shown_as_its_tensor_is_without_importing_ml_dtypes(size, tmp_path):
    tensor = ov.Tensor(ov.Type.bf16, [size])
    tensor.data.view(np.uint16)[:] = np.random.default_rng(0).integers(0, 1 << 16, size)
    tensor.data.tofile(path := tmp_path / "x.bin")
    shown = python("-X", "importtime", "-m", "ovdebug", "show", path, "--dtype", "bf16", "--shape", size)
    assert shown.stdout.split() == str(od.preview(tensor, "x.bin")).split()
    assert "numpy" in shown.stderr and "ml_dtypes" not in shown.stderr


@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">i2", "i1"])
@pytest.mark.parametrize("part", [np.s_[:, ::2], np.s_[::-1, 1:]], ids=["strided", "reversed"])
def test_the_statistics_of_a_large_array_hold_in_any_layout(dtype, part):
    array = np.random.default_rng(0).normal(3, 20, (700, 901)).astype(dtype)
    for one in (array[part], array.T[part], array.reshape(-1)[::2]):
        assert_statistics_are_of(one.astype(np.float64).reshape(-1), od.preview(one).statistics)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_no_value_is_lost_or_counted_twice_among_pieces(dtype):
    array = np.random.default_rng(0).integers(-100, 120, (1 << 23) + 3, dtype)
    assert od.preview(array).statistics.mean == array.sum(dtype=np.int64) / array.size


def test_a_large_narrow_tensor_of_one_value_is_told_as_such():
    assert od.preview(np.full(1 << 20, np.nan, np.float16)).summary == "f16[1048576] !! 1048576 NaN"
    assert od.preview(od.zeros([1 << 20], "u4")).summary.endswith("min=0 max=0 mean=0 std=0 !! all zeros")
    assert od.preview(np.full(1_000_003, 0.1, np.float16)).statistics.std == 0


def test_a_tensor_and_its_name_may_come_in_either_order(capsys):
    values = np.arange(3.0)
    od.print_tensor(values, "a")
    assert capsys.readouterr().out.strip() == str(od.preview("a", values)) == str(od.preview(values, "a"))
