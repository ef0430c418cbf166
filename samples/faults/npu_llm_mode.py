"""The NPU plugin gives another reply than the CPU, or raises, for a prompt of two chunks. Usage: MODEL"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

# On a real NPU, leave this empty.
ON_THE_CPU = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
ON_THE_CPU |= {"INFERENCE_PRECISION_HINT": "f32"}
LIMITS = {"MAX_PROMPT_LEN": 128, "MIN_RESPONSE_LEN": 64, "NPUW_LLM_PREFILL_CHUNK_SIZE": 64}
F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
IDS = ov.Tensor(np.arange(20, 85, dtype=np.int64)[None])
SHORT = ov.Tensor(np.arange(20, 40, dtype=np.int64)[None])


def reply(device: str, **properties: object) -> list[list[int]]:
    pipe = genai.LLMPipeline(sys.argv[1], device, **properties)
    return [pipe.generate(ids, max_new_tokens=8, ignore_eos=True).tokens[0] for ids in (IDS, SHORT)]


got, wanted = reply("NPU", **ON_THE_CPU, **LIMITS), reply("CPU", ATTENTION_BACKEND="SDPA", **F32)
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
