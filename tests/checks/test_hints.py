import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import ovdebug as od
from tests.commands import ovdebug, strict_json

SHAPES = [(2, 6, 6), (3, 40, 128)]


def noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def spoiled(array, where):
    array = array.copy()
    array[where] = noise(array[where].shape, seed=1)
    return array


def left_padded(array):
    return np.stack([np.roll(row, pad, axis=0) for row, pad in zip(array, (2, 0, 3), strict=False)])


SLIPS = {
    "act is ref.transpose(0, 2, 1)": lambda x: x.transpose(0, 2, 1),
    "permuted axes: act is ref.transpose(2, 0, 1)": lambda x: x.transpose(2, 0, 1),
    "stored in another layout": lambda x: x.T.reshape(x.shape),
    "only reshaped": lambda x: x.reshape(len(x), -1),
    "scale: act = ref * 0.125": lambda x: x / 8,
    "scale: act = ref * -1": lambda x: -x,
    "offset: act = ref - 3": lambda x: x - 3,
    "act = ref * 2 + 1": lambda x: 2 * x + 1,
    "act is all zeros": lambda x: 0 * x,
    "shifted by one token: along axis 1, act[i] is ref[i+1]": lambda x: np.roll(x, -1, axis=1),
    "shifted by one token: along axis 1, act[i] is ref[i-1]": lambda x: spoiled(np.roll(x, 1, axis=1), np.s_[:, 0]),
    "act has one more at the start of axis 1": lambda x: np.concatenate([x[:, -1:], x], axis=1),
    "act holds bf16 bits read as f16": lambda x: x.astype(ml_dtypes.bfloat16).view(np.float16),
    "left against right padding: act has 2": left_padded,
    "row of batch entry 1, token 4: [1, 4, :]": lambda x: spoiled(x, np.s_[1, 4]),
    "row of token 4: [:, 4, :]": lambda x: spoiled(x, np.s_[:, 4]),
    "channel 5: [:, :, 5]": lambda x: spoiled(x, np.s_[..., 5]),
}


@pytest.mark.parametrize("shape", SHAPES, ids=["whole", "sampled"])
@pytest.mark.parametrize("hint", SLIPS)
def test_a_slip_is_named(shape, hint):
    expected = noise(shape)
    result = od.compare(SLIPS[hint](expected), expected)
    assert hint in result.hint
    assert f"hint: {result.hint}" in str(result)


@pytest.mark.parametrize("hint", ["act is ref.transpose(0, 2, 1)", "left against right padding: act has 2"])
def test_a_slip_is_found_under_the_rounding_of_another_device(hint):
    expected = noise(SHAPES[1])
    assert hint in od.compare(SLIPS[hint](expected + noise(SHAPES[1], 1) / 300), expected).hint


def test_heads_are_named_with_or_without_an_axis_of_their_own():
    heads, joined = noise((1, 9, 40, 64)), noise((1, 40, 576))
    assert "head 7: [:, 7, :, :]" in od.compare(spoiled(heads, np.s_[:, 7]), heads).hint
    assert "head 2, if heads are 64 wide" in od.compare(spoiled(joined, np.s_[..., 128:192]), joined).hint


def test_ids_and_masks():
    assert "padding" in od.compare([[0, 0, 5, 6], [1, 2, 3, 4]], [[5, 6, 0, 0], [1, 2, 3, 4]]).hint
    assert "padding" in od.compare([[0, 1, 1, 1], [1, 1, 1, 1]], [[1, 1, 1, 0], [1, 1, 1, 1]]).hint
    assert "shifted by one token" in od.compare([1, 504, 63, 314, 28], [504, 63, 314, 28, 9]).hint


@pytest.mark.parametrize("name", ["u4", "u3", "u1", "nf4"])
def test_packed_tensors(name):
    values = np.random.default_rng(0).integers(0, 2, (61, 67))
    assert "transposed" in od.compare(od.to_tensor(values.T, name), od.to_tensor(values, name)).hint


@pytest.mark.parametrize("shape", [(12,), (5, 5), (2, 6, 6), (3, 40, 128), (2, 3, 20, 20)])
@pytest.mark.parametrize("seed", range(10))
def test_no_hint_where_none_accounts_for_the_difference(shape, seed):
    expected, other = noise(shape, seed), noise(shape, seed + 100)
    scattered, outlier = expected.copy(), expected.copy()
    scattered.flat[[0, -1]] += 1
    outlier.flat[0] = 1e4
    others = [other, other.T, expected + other / 10, expected + other * 1e-5, scattered, expected * 2 + other]
    assert [od.compare(actual, expected).hint for actual in others] == [None] * len(others)
    assert od.compare(2 * outlier + other, outlier).hint is None


def test_one_error_outside_a_row_withdraws_the_hint():
    expected = noise((4, 300, 128))
    actual = spoiled(expected, np.s_[1, 4])
    actual[3, 299, 127] += 0.01
    assert od.compare(actual, expected).hint is None


def test_a_hint_neither_follows_nor_keeps_its_tensors():
    expected = noise((6, 6))
    actual = expected * 2
    result, alive = od.compare(actual, expected), weakref.ref(actual)
    actual[...] = expected
    del actual
    gc.collect()
    assert alive() is None
    assert "ref * 2" in str(result)


def test_the_command_shows_the_hint(tmp_path):
    np.save(tmp_path / "a.npy", noise((3, 5)).T)
    np.save(tmp_path / "e.npy", noise((3, 5)))
    arguments = "compare", tmp_path / "a.npy", tmp_path / "e.npy"
    assert "hint: transposed axes" in ovdebug(*arguments).stdout
    assert "transpose(1, 0)" in strict_json(ovdebug(*arguments, "--json"))["hint"]
