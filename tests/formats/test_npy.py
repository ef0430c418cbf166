import numpy as np
import openvino as ov
import pytest

import ovdebug as od


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i8", "<f2", "|u1", "|b1", ">u2", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_from_npy_reads_any_version_byte_order_and_axis_order(tmp_path, version, dtype, order):
    array = np.arange(6).reshape(2, 3).astype(dtype, order=order)
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)

    tensor = od.from_npy(tmp_path / "x.npy")
    (tmp_path / "x.npy").write_bytes(b"")

    assert isinstance(tensor, ov.Tensor)
    assert tensor.data.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(tensor.data, array)


@pytest.mark.parametrize("array", [np.array(2.5), np.zeros((0, 3)), np.array([["a", "é"]]), np.array("x")], ids=repr)
def test_from_npy_reads_rank_zero_empty_and_strings(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    np.testing.assert_array_equal(od.to_numpy(od.from_npy(tmp_path / "x.npy")), array, strict=True)


def test_saved_npy_suits_the_cpp_header(tmp_path):
    od.save(tmp_path / "x.npy", np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)))
    data = (tmp_path / "x.npy").read_bytes()
    assert data.startswith(b"\x93NUMPY\x01\x00")
    assert b"'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)" in data
    assert data.endswith(np.arange(6, dtype="<f4").tobytes())


def test_bf16_is_widened_so_that_numpy_reads_true_values(tmp_path):
    od.save(tmp_path / "x.npy", od.to_tensor([1, 3], "bf16"))
    assert np.load(tmp_path / "x.npy").tolist() == [1.0, 3.0]


def test_saved_text_is_bare_numbers_that_round_trip(tmp_path):
    array = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    od.save(tmp_path / "x.txt", array)
    od.save(tmp_path / "x.csv", array)
    np.testing.assert_array_equal(np.float32((tmp_path / "x.txt").read_text().split()), array.ravel())
    assert (tmp_path / "x.csv").read_text().count("\n") == 1
    np.testing.assert_array_equal(od.load(tmp_path / "x.csv", dtype="f32", shape=(3, 50)), array, strict=True)


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    (tmp_path / "x.txt").write_text("1")
    with pytest.raises(od.OvdebugError, match=r"x\.txt"):
        od.save(tmp_path / "x.txt", ["word"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1"]
