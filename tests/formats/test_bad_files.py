import io
import json
import pickle
import struct
import sys
import zipfile

import numpy as np
import pytest

import ovdebug as od
from tests import dumps, mutations
from tests.commands import assert_refused, ovdebug

SUFFIXES = [".npy", ".npz", ".safetensors", ".pt", ".bin", ".ieb", ".json", ".txt", ".csv"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


def npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


@pytest.mark.parametrize("name", mutations.SAMPLES)
def test_a_damaged_file_gives_a_value_or_one_error(tmp_path, name):
    outcomes = mutations.run(name, tmp_path, 120)
    assert outcomes["read"] and outcomes["refused"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("content", "cause"), [("", "empty"), (POINTER, "Git LFS pointer")])
def test_a_file_without_its_data_is_named_as_such(tmp_path, suffix, content, cause):
    (tmp_path / f"x{suffix}").write_text(content)
    with pytest.raises(od.OvdebugError, match=rf"x\{suffix}: it is (a )?{cause}"):
        od.load(tmp_path / f"x{suffix}", dtype="u8")


@pytest.mark.parametrize(
    "name", ["npy", "npz", "safetensors", "printed", "gpu-text", "gpu-binary", "ieb-text", "ieb-binary", "npuw-data"]
)
def test_a_truncated_file_is_named_as_such(tmp_path, name):
    whole = (path := mutations.SAMPLES[name](tmp_path)).read_bytes()
    for lost in range(30, 42 if name.endswith("text") else 31):
        path.write_bytes(whole[:-lost])
        with pytest.raises(od.OvdebugError, match="cut short"):
            od.load(path)


def huge_npy(folder):
    return mutations.written(folder / "x.npy", npy_header((10**6, 10**6)) + bytes(16))


def huge_npz(folder):
    with zipfile.ZipFile(folder / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header((10**6, 10**6)))
        archive.infolist()[0].file_size = 4 * 10**12
    return folder / "x.npz"


def huge_safetensors(folder):
    header = json.dumps({"x": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}}).encode()
    return mutations.written(folder / "x.safetensors", struct.pack("<Q", len(header)) + header)


def huge_ieb(folder):
    fields = b"IEB0", b"\0\1", 4, 2, 10**6, 10**6, *[0] * 5, 255, b"", 72, 4 * 10**12, 0, 0
    return mutations.written(folder / "x.ieb", struct.pack("<4s2sBB7IB3s4Q", *fields))


def huge_gpu_text(folder):
    header = f"shape: [b:{10**6}, f:{10**6}, x:1, y:1, z:1, w:1, g:1] (count: {10**12}, original format: bfyx)"
    return mutations.written(folder / "x.txt", f"{header}\n1.0\n")


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize("make", [huge_npy, huge_npz, huge_safetensors, huge_ieb, huge_gpu_text])
def test_a_header_that_claims_terabytes_is_refused_within_a_memory_cap(tmp_path, make):
    import resource

    path = make(tmp_path)
    result = ovdebug("show", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30)))
    assert_refused(result, path, "limit is" if make is huge_npz else "cut short")


class Planted:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pkl", ".pt"])
def test_pickles_are_never_loaded(tmp_path, suffix):
    path, planted = tmp_path / f"x{suffix}", Planted(tmp_path / "ran")
    if suffix == ".pt":
        pytest.importorskip("torch").save(planted, path)
    elif suffix == ".pkl":
        path.write_bytes(pickle.dumps(planted))
    else:
        (np.save if suffix == ".npy" else np.savez)(path, np.array([planted]))

    with pytest.raises(od.OvdebugError, match="pickle"):
        od.load(path)
    assert not planted.path.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 99}, "Upgrade ovdebug"),
        ({"steps": [{"run": 0, "step": 0, "files": ["../x.safetensors"]}]}, "outside the trace"),
        ({"steps": [{"run": 0, "step": 0, "files": ["C:x.safetensors"]}]}, "outside the trace"),
    ],
)
def test_a_newer_or_escaping_trace_is_refused(tmp_path, change, cause):
    manifest = mutations.trace(tmp_path, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert_refused(ovdebug("show", tmp_path), manifest, cause)


@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors"])
def test_a_trace_of_pointers_is_named_as_such(tmp_path, pattern):
    mutations.trace(tmp_path, pattern).write_text(POINTER)
    with pytest.raises(od.OvdebugError, match="Git LFS pointer"):
        od.Trace(tmp_path).names()


def test_text_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr("ovdebug.formats.buffers.MAX_PARSED_BYTES", 100)
    with pytest.raises(od.OvdebugError, match="the limit is 100 B"):
        od.load(dumps.gpu_text(tmp_path / "x.txt", mutations.ARRAY))


def test_unknown_binary_is_not_read_as_text(tmp_path):
    (tmp_path / "x.dat").write_bytes(np.arange(9, dtype=np.float32).tobytes())
    with pytest.raises(od.OvdebugError, match=r"binary.*give --dtype"):
        od.load(tmp_path / "x.dat")
