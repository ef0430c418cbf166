import math
import tempfile
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import openvino as ov
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from safetensors.numpy import load_file

import ovdebug as od
from ovdebug.checks.files import compare_files
from ovdebug.formats.registry import WRITERS, read_as
from ovdebug.tensors.elements import ELEMENT_TYPES
from tests.commands import assert_refused, ovdebug, python, strict_json

NUMERIC = [name for name in ELEMENT_TYPES if name != "string"]
ARRAY = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("name", NUMERIC)
@settings(max_examples=8)
@given(shape=hnp.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4), seed=st.integers(0, 99))
def test_every_type_and_shape_round_trips(suffix, name, shape, seed):
    tensor = ov.Tensor(getattr(ov.Type, name), ov.Shape(list(shape)))
    if math.prod(shape):
        data = tensor.data.reshape(-1).view(np.uint8)
        data[:] = np.random.default_rng(seed).integers(0, 2 if name == "boolean" else 256, data.size)
    expected, wide = od.to_numpy(tensor), ELEMENT_TYPES[name].wide
    with tempfile.TemporaryDirectory() as folder, np.errstate(invalid="ignore"):
        od.save(path := Path(folder, f"x{suffix}"), tensor)
        loaded = od.load(path, dtype=name, shape=shape)
        assert loaded.dtype == expected.dtype
        np.testing.assert_array_equal(loaded.astype(wide), expected.astype(wide), strict=True)
        if suffix in (".npy", ".npz", ".safetensors"):
            np.testing.assert_array_equal(od.load(path).astype(wide), expected.astype(wide), strict=True)


@pytest.mark.parametrize("suffix", WRITERS)
def test_strings_round_trip_or_are_refused(tmp_path, suffix):
    strings = [["a", "é"], ["", "b c"]]
    if suffix in (".npy", ".npz"):
        od.save(tmp_path / f"x{suffix}", ov.Tensor(np.array(strings)))
        assert od.load(tmp_path / f"x{suffix}").tolist() == strings
    else:
        with pytest.raises(od.OvdebugError, match="strings"):
            od.save(tmp_path / f"x{suffix}", strings)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["u1", "u2", "u3", "u4", "u6", "i4", "nf4", "f4e2m1", "bf16", "f8e4m3"])
def test_raw_bytes_mean_what_they_mean_to_openvino(tmp_path, name):
    tensor = ov.Tensor(getattr(ov.Type, name), ov.Shape([3, 5]))
    data = tensor.data.reshape(-1).view(np.uint8)
    data[:] = np.random.default_rng(0).integers(0, 127, data.size)
    data.tofile(tmp_path / "x.bin")
    expected = ov.op.Constant(tensor).get_data(dtype=np.float32, copy=True)

    np.testing.assert_array_equal(od.load(tmp_path / "x.bin", dtype=name, shape=(3, 5)).astype(np.float32), expected)
    assert od.read_tensor(tmp_path / "x.bin", tensor)


def test_raw_bytes_need_a_type_and_the_right_size(tmp_path):
    ARRAY.astype(np.float16).tofile(path := tmp_path / "x.bin")
    assert od.load(path, dtype="f16", shape=(-1, 4)).shape == (6, 4)
    assert od.read_tensor(path, ARRAY, dtype="f16")
    with pytest.raises(od.OvdebugError, match="--dtype f32 --shape"):
        od.load(path)
    with pytest.raises(od.OvdebugError, match=r"48 bytes, but f32\[2,3,4\] takes 96.*values of 2 bytes"):
        od.read_tensor(path, ARRAY)


@pytest.mark.parametrize("suffix", [".bin", ".txt"])
@pytest.mark.parametrize(("layout", "stored"), [((0, 1, 2), ARRAY.ravel("F")), ((1, 0, 2), np.moveaxis(ARRAY, 2, 0))])
def test_a_minor_to_major_layout(tmp_path, suffix, layout, stored):
    od.save(path := tmp_path / f"x{suffix}", stored)
    np.save(tmp_path / "e.npy", ARRAY)
    np.testing.assert_array_equal(od.load(path, dtype="f32", shape=ARRAY.shape, layout=layout), ARRAY)
    assert od.read_tensor(path, ARRAY, layout=layout)
    assert compare_files(path, tmp_path / "e.npy", None, None, None, layout)
    assert "another layout" in compare_files(path, tmp_path / "e.npy", None, None, None).hint
    with pytest.raises(od.OvdebugError, match="each axis once"):
        od.read_tensor(path, ARRAY, layout=(0, 0, 1))


def test_a_given_type_describes_the_raw_file_and_leaves_the_other_alone(tmp_path):
    ARRAY.astype(np.float16).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "e.npy", ARRAY)
    result = compare_files(tmp_path / "a.bin", tmp_path / "e.npy", None, "f16", None)
    assert result and result.max_abs == abs(ARRAY.astype(np.float16) - ARRAY).max()


def test_bf16_that_numpy_saved_without_its_type(tmp_path):
    np.save(tmp_path / "x.npy", values := ARRAY.astype(ml_dtypes.bfloat16))
    assert od.compare(od.load(tmp_path / "x.npy", dtype="bf16"), values, rtol=0, atol=0)
    assert od.read_tensor(tmp_path / "x.npy", values)
    with pytest.raises(od.OvdebugError, match="--dtype bf16"):
        od.read_tensor(tmp_path / "x.npy", ARRAY.astype(np.float16))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_read_by_name(tmp_path, save):
    large = np.asfortranarray(np.arange(300_000, dtype=">f4").reshape(500, 600))
    save(path := tmp_path / "x.NPZ.npz", logits=ARRAY, large=large)
    np.testing.assert_array_equal(od.load(path, name="large"), large)
    assert od.read_tensor(path, ARRAY, name="logits")
    with pytest.raises(od.OvdebugError, match="2 tensors: logits, large"):
        od.load(path)
    with pytest.raises(od.OvdebugError, match="Closest: logits"):
        od.load(path, name="logit")


def test_commands_take_archives_whole(tmp_path):
    np.savez(tmp_path / "a.npz", x=ARRAY, y=ARRAY * 2)
    np.savez(tmp_path / "e.npz", x=ARRAY, y=ARRAY)
    assert list(strict_json(ovdebug("show", tmp_path / "a.npz", "--json"))["tensors"]) == ["x", "y"]
    result = ovdebug("compare", tmp_path / "a.npz", tmp_path / "e.npz", "--json")
    assert result.returncode == 1
    assert [pair["hint"] for pair in strict_json(result)["pairs"]] == [None, "a constant scale: act = ref * 2"]


@pytest.mark.parametrize(
    ("suffix", "name"), [(".bin", "f32"), (".bin", "bf16"), (".bin", "u4"), (".npz", "f32"), (".safetensors", "bf16")]
)
def test_big_files_stay_mapped(tmp_path, suffix, name):
    shape = (1 << 11, 1 << 13)
    od.save(path := tmp_path / f"x{suffix}", od.to_tensor(np.ones(shape, np.uint8), name))
    tracemalloc.start()
    assert od.preview(read_as(path, None, name, shape).view).statistics.min == 1
    assert compare_files(path, path, None, name, shape)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 << 20


def test_convert_keeps_every_tensor_and_says_what_it_widens(tmp_path):
    np.savez(tmp_path / "x.npz", a=ARRAY, b=np.arange(3))
    assert ovdebug("convert", tmp_path / "x.npz", tmp_path / "x.safetensors").returncode == 0
    np.testing.assert_equal(load_file(tmp_path / "x.safetensors"), {"a": ARRAY, "b": np.arange(3)})

    (tmp_path / "x.bin").write_bytes(bytes([0x21, 0x43, 0x65]))
    options = "--dtype", "u4", "--shape", "2,3", "--layout", "0,1"
    result = ovdebug("convert", tmp_path / "x.bin", tmp_path / "x.npy", *options)
    assert "no u4: widened to u8 without loss" in result.stdout
    assert np.load(tmp_path / "x.npy").tolist() == [[1, 3, 5], [2, 4, 6]]


def test_a_refused_conversion_changes_nothing(tmp_path):
    np.savez(source := tmp_path / "x.npz", a=[300], b=[1])
    (target := tmp_path / "x.txt").write_text("7")
    assert_refused(ovdebug("convert", source, target), "holds one tensor", "a, b")
    assert_refused(ovdebug("convert", source, target, "--name", "a", "--dtype", "u8"), "300", "does not fit")
    assert_refused(ovdebug("convert", source, source, "--name", "a"), "another name")
    assert (target.read_text(), len(list(tmp_path.iterdir()))) == ("7", 2)


def test_reading_loads_no_heavy_library_and_a_pt_file_names_the_extra(tmp_path):
    for suffix in WRITERS:
        od.save(tmp_path / f"x{suffix}", ARRAY)
    (tmp_path / "y.pt").write_bytes(b"PK\3\4")
    script = """if True:
        import pathlib, sys, ovdebug as od
        for path in pathlib.Path(sys.argv[1]).glob("x.*"):
            od.compare(od.load(path, dtype="f32"), [1, 2])
        print(sorted({"ml_dtypes", "openvino", "torch"} & sys.modules.keys()))
        sys.modules["torch"] = None
        od.load(sys.argv[1] + "/y.pt")
    """
    result = python("-c", script, tmp_path)
    assert result.stdout == "[]\n"
    assert "`hf` extra" in result.stderr
