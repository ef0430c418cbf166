"""Damages a sample of each format at random. Reading it must give a value or an OvdebugError that names the file."""

import base64
import io
import json
import random
import re
import warnings
from collections import Counter

import numpy as np

import ovdebug as od
from ovdebug.traces.event import Run
from tests import dumps

ARRAY = np.random.default_rng(0).normal(size=(1, 3, 4)).astype(np.float32)
WORDS = [b"0", b"-1", b"7", b"9" * 13, b"9" * 30, b"1e999", b"nan", b"null", b"[]", b"{}", b'""', b"true", b"1.5"]
MARKS = [bytes([mark]) for mark in b"[]{}(),;:.#\"'\n\r\t \0\xff-e_"] + [b"...", b"\xef\xbb\xbf", "½".encode()]


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def saved(path, values=ARRAY):
    od.save(path, values)
    return path


def compressed(path):
    np.savez_compressed(path, x=ARRAY)
    return path


def npuw(folder, damaged):
    saved(folder / "m_0_output_0.bin")
    written(folder / "m_0_output_0.txt", "f32 [1,3,4]\n")
    return folder / f"m_0_output_0{damaged}"


def polygraphy(path):
    np.save(buffer := io.BytesIO(), ARRAY)
    lazy = {"values": {"array": base64.b64encode(buffer.getvalue()).decode()}}
    return written(path, json.dumps({"lst": [["runner", [{"outputs": {"y": lazy}}]]]}))


def debug_tree(folder):
    saved(folder / "M.a_outputs.safetensors")
    printed = {"shape": "torch.Size([2])", "dtype": "torch.float32", "value": ["tensor([1.5e+00,", "2.5e+00])"]}
    child = {"module_path": "M.a", "outputs": printed | {"value": "./M.a_outputs.safetensors"}}
    tree = {"module_path": "M", "inputs": {"args": [printed]}, "children": [child]}
    return written(folder / "M_debug_tree_FULL_TENSORS.json", json.dumps(tree))


def trace(folder, pattern):
    with od.record(folder) as hook:
        hook(od.Event("layer", "a", 0, ARRAY.copy(), Run("test")))
    return next(folder.glob(pattern))


SAMPLES = {
    "npy": lambda folder: saved(folder / "x.npy"),
    "npy-strings": lambda folder: saved(folder / "x.npy", ["ab", "é"]),
    "npz": lambda folder: saved(folder / "x.npz"),
    "npz-compressed": lambda folder: compressed(folder / "x.npz"),
    "safetensors": lambda folder: saved(folder / "x.safetensors"),
    "text": lambda folder: written(folder / "x.txt", "Logits\n# step 0\n1.5 -2e-3 -nan(ind)\n4 1.#INF 6\n"),
    "csv": lambda folder: saved(folder / "x.csv"),
    "decimal-commas": lambda folder: written(folder / "x.csv", "a;b\r\n1,5;2,25\r\n3;-0,5\r\n"),
    "printed": lambda folder: written(folder / "x.txt", f"x = {ARRAY!r}"),
    "indexed": lambda folder: written(folder / "llamacpp-m.txt", "0: 1.5\n1: -2.25\n2: 3\n"),
    "llamacpp": lambda folder: saved(folder / "llamacpp-m.bin"),
    "gpu-text": lambda folder: dumps.gpu_text(folder / "x.txt", ARRAY),
    "gpu-raw-text": lambda folder: dumps.gpu_text(folder / "x.txt", ARRAY, "byxf", raw=ARRAY),
    "gpu-binary": lambda folder: dumps.gpu_binary(folder, dumps.gpu_stem("fc", "a"), ARRAY),
    "ieb-text": lambda folder: dumps.cpu_text(folder / "x.ieb", ARRAY),
    "ieb-binary": lambda folder: dumps.cpu_binary(folder / "x.ieb", ARRAY),
    "npuw-data": lambda folder: npuw(folder, ".bin"),
    "npuw-sidecar": lambda folder: npuw(folder, ".txt"),
    "polygraphy": lambda folder: polygraphy(folder / "x.json"),
    "debug-tree": debug_tree,
    "trace-manifest": lambda folder: trace(folder, "manifest.json"),
    "trace-part": lambda folder: trace(folder, "*.safetensors"),
}


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at = chance.randrange(len(data) + 1)
        end = at + chance.choice([1, 1, 2, 8, 40])
        match chance.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at:end]
            case 2:
                data[at : at + 1] = chance.randbytes(1)
            case 3:
                data[at : at + chance.randrange(2)] = chance.choice(MARKS)
            case 4:
                data[at:at] = data[at:end] * chance.choice([1, 3, 50])
            case 5:
                data[at : at + 4] = chance.choice([b"\xff\xff\xff\xff", b"\0\0\0\0", b"\xff\xff\xff\x7f"])
            case 6 if words := list(re.finditer(rb'\d+|"[^"]*"|\[[^\[\]]*\]', bytes(data))):
                data[slice(*chance.choice(words).span())] = chance.choice(WORDS)
    return bytes(data)


def run(name, folder, count):
    """Return how many mutations were read and how many refused. Anything else is raised."""
    path = SAMPLES[name](folder)
    clean, chance, outcomes = path.read_bytes(), random.Random(name), Counter()
    is_folder = name.startswith(("trace", "debug"))
    for number in range(count + 1):
        target = path
        if name == "gpu-binary" and number % 2:  # Its header is its name.
            stem = re.sub(rb"[^\w.-]", b"_", mutated(path.stem.encode(), chance)).decode()[:200]
            target = written(folder / f"x{stem}.bin", clean)
        else:
            path.unlink()  # An earlier mapping may still be open.
            path.write_bytes(mutated(clean, chance) if number else clean)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.simplefilter("ignore", od.OvdebugWarning)
                if is_folder:
                    opened = od.Trace(folder)
                    arrays = [opened[step, key] for step in opened.steps for key in opened.names(step)]
                else:
                    arrays = [od.load(target)]
                for array in arrays:
                    str(od.preview(array))
            outcomes["read"] += bool(number)
        except od.OvdebugError as error:
            assert number, f"the clean sample was refused: {error}"
            assert folder.name in str(error), error
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"mutation {number} of {name}: {target.name} {target.read_bytes()[:600]!r}") from error
    return outcomes
