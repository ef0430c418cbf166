"""Writes dumps as OpenVINO's plugins do. No stock build can, so these follow the plugins' source code."""

import re
import struct

import numpy as np

# ov::element::Type_t as numbered now. Up to early 2025 each number was one higher.
CODES = {"bool": 1, "bfloat16": 2, "float16": 3, "float32": 4, "int8": 7, "int32": 9, "int64": 10, "uint8": 16}
NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "int8": "i8", "int32": "i32", "int64": "i64"}


def gpu_stem(kind, node, step=0, port="dst0"):
    return f"program1_network1_{step}_" + re.sub(r"[\\/ :]", "_", f"{kind}:{node}_{port}")


def gpu_text(path, array, layout="bfyx", raw=None):
    b, f, y, x = (*array.shape, 1, 1, 1, 1)[:4]
    header = f"shape: [b:{b}, f:{f}, x:{x}, y:{y}, z:1, w:1, u:1, v:1, g:1] "
    header += f"(count: {array.size}, addr: 0x7f00, original format: {layout}){'' if raw is None else ' raw data'}"
    values = (array if raw is None else raw).ravel()
    path.write_text("\n".join([header, *(f"{float(value):.6f}" for value in values)]) + "\n")
    return path


def gpu_binary(folder, stem, array, layout="bfyx", memory=None):
    sizes = "_".join(map(str, (*array.shape, 1, 1, 1, 1)[: max(4, array.ndim)]))
    path = folder / f"{stem}__{NAMES[array.dtype.name]}__{sizes}__{layout}.bin"
    path.write_bytes((array if memory is None else memory).tobytes())
    return path


def cpu_name(index, kind, node, step=0, port="out0"):
    return f"#{index}_{kind}_{re.sub(r'[/ ]', '_', node).replace(':', '-')}_iter{step}_{port}.ieb"


def cpu_binary(path, array, old=False):
    sizes = (*array.shape, *[0] * 7)[:7]
    fields = b"IEB0", b"\0\1", CODES[array.dtype.name] + old, array.ndim, *sizes, 0xFF, b"", 72, array.nbytes, 0, 0
    path.write_bytes(struct.pack("<4s2sBB7IB3s4Q", *fields) + array.tobytes())
    return path


def cpu_text(path, array):
    header = f"{NAMES[array.dtype.name]} {array.ndim}D shape: {''.join(f'{size} ' for size in array.shape)}"
    values = (str(value) if array.dtype.kind == "i" else f"{float(value):g}" for value in np.ravel(array))
    path.write_text("\n".join([f"{header}({array.size}) by address 0x0x55d0", *values]) + "\n")
    return path
