"""The prefix cache serves what another adapter has computed. Usage: MODEL ADAPTER.safetensors"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
IDS = ov.Tensor(np.arange(20, 70, dtype=np.int64)[None])


def reply(after_a_call_with_it: bool) -> list[int]:
    pipe = genai.LLMPipeline(sys.argv[1], "CPU", adapters=genai.AdapterConfig(genai.Adapter(sys.argv[2])), **F32)
    if after_a_call_with_it:
        pipe.generate(IDS, max_new_tokens=1)
    return pipe.generate(IDS, adapters=genai.AdapterConfig(), max_new_tokens=8, ignore_eos=True).tokens[0]


got, wanted = reply(True), reply(False)
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
