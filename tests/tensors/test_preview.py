import numpy as np
import openvino as ov
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp

import ovdebug as od
from ovdebug.tensors.elements import ELEMENT_TYPES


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
