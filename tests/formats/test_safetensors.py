"""Our writer of safetensors files, against the library's reader."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from ovdebug.formats.safetensors import Archive, write_arrays


def test_any_layout_is_written_in_row_major_order_and_aligned(tmp_path):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {
        "a flag": np.array([True, False, True]),
        "big-endian": grid.astype(">f8"),
        "empty": np.zeros((0, 3), np.int16),
        "every other": grid.ravel()[::2],
        "repeated": np.broadcast_to(np.float16(2), (5,)),
        "scalar": np.array(7),
        'turned "é"': grid.T,
    }
    write_arrays(path := tmp_path / "x.safetensors", arrays, {"key": 'a "value"'})
    np.testing.assert_equal(load_file(path), arrays)
    with safe_open(path, framework="numpy") as file:
        assert file.metadata() == {"key": 'a "value"'}
    for name, array in arrays.items():
        stored = Archive(path).view(name).array()
        assert (stored.shape, stored.tolist(), stored.flags.aligned) == (array.shape, array.tolist(), True)


def test_writing_again_leaves_the_values_that_are_in_use(tmp_path):
    write_arrays(path := tmp_path / "x.safetensors", {"x": np.ones(2 << 20, np.float32)})
    values = Archive(path).view("x").array()
    try:
        write_arrays(path, {"x": np.zeros(1, np.float32)})
    except PermissionError:
        pytest.skip("Windows keeps a mapped file")
    assert values.all()
