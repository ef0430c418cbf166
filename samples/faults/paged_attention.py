"""Paged attention gives another reply than SDPA. Usage: MODEL"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
IDS = ov.Tensor(np.arange(20, 60, dtype=np.int64)[None])


def reply(**backend: str) -> list[int]:
    pipe = genai.LLMPipeline(sys.argv[1], "CPU", **backend, **F32)
    return pipe.generate(IDS, max_new_tokens=32, ignore_eos=True).tokens[0]


got, wanted = reply(), reply(ATTENTION_BACKEND="SDPA")
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
