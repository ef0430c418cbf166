"""CSV files as pandas writes them, and raw values under other suffixes."""

import numpy as np
import pandas as pd
import pytest

import ovdebug as od
from tests.commands import assert_refused, ovdebug

VALUES = np.random.default_rng(0).normal(size=(3, 4))


@pytest.mark.parametrize("nan_at", [None, (0, 0), (1, 2), (2, 3)])
@pytest.mark.parametrize("columns", [None, list("abcd")])
@pytest.mark.parametrize(
    "options", [{}, {"index": False}, {"sep": ";", "decimal": ","}, {"encoding": "utf-16"}], ids=str
)
def test_a_frame_reads_as_its_values(options, columns, nan_at, tmp_path):
    values = VALUES.copy()
    if nan_at:
        values[nan_at] = np.nan
    pd.DataFrame(values, columns=columns).to_csv(tmp_path / "x.csv", **options)
    np.testing.assert_allclose(od.to_numpy(od.load(tmp_path / "x.csv")).reshape(3, 4), values, rtol=1e-6)


def test_a_header_that_may_be_values_is_settled_by_the_other_side_or_refused(tmp_path):
    ids = np.arange(12).reshape(3, 4) + 5
    pd.DataFrame(ids).to_csv(tmp_path / "x.csv", index=False)
    assert_refused(ovdebug("show", tmp_path / "x.csv"), "x.csv", "pandas' column names", "--shape")
    assert od.read_tensor(tmp_path / "x.csv", ids)
    assert od.read_tensor(tmp_path / "x.csv", np.vstack([np.arange(4), ids]))


@pytest.mark.parametrize("suffix", [".dat", ".f32"])
def test_raw_values_are_read_once_their_type_is_given(suffix, tmp_path):
    VALUES.astype(np.float32).tofile(path := tmp_path / f"x{suffix}")
    np.testing.assert_array_equal(od.to_numpy(od.load(path, dtype="f32", shape=(3, 4))), VALUES.astype(np.float32))
    with pytest.raises(od.OvdebugError, match="--dtype"):
        od.load(path)


@pytest.mark.parametrize(
    "frame",
    [pd.DataFrame(VALUES).mask(np.arange(12).reshape(3, 4) < 4), pd.DataFrame(VALUES).assign(last=np.nan)],
    ids=["first row", "last column"],
)
def test_a_bare_table_with_an_empty_edge_is_settled_by_the_other_side(frame, tmp_path):
    frame.to_csv(tmp_path / "x.csv", header=False, index=False)
    assert od.read_tensor(tmp_path / "x.csv", frame.to_numpy())


@pytest.mark.parametrize("other", [np.nan, np.inf, -0.25])
def test_ids_stay_exact_beside_other_values(other, tmp_path):
    pd.DataFrame({"token": [128000, 7], "other": [other, 1]}).to_csv(tmp_path / "x.csv")
    assert od.read_tensor(tmp_path / "x.csv", np.float32([[128000, other], [7, 1]]))
    assert not od.read_tensor(tmp_path / "x.csv", np.float32([[128001, other], [7, 1]]))
