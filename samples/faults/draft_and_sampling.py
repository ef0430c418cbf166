"""With a draft model, sampling takes tokens that top_k=1 rules out. Usage: MODEL DRAFT"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
IDS = ov.Tensor(np.arange(20, 40, dtype=np.int64)[None])
SETTINGS = {"max_new_tokens": 32, "ignore_eos": True, "do_sample": True, "top_k": 1}

draft = genai.draft_model(sys.argv[2], "CPU", **F32)
pipe = genai.LLMPipeline(sys.argv[1], "CPU", draft_model=draft, **F32)
got = pipe.generate(IDS, num_assistant_tokens=4, **SETTINGS).tokens[0]
wanted = genai.LLMPipeline(sys.argv[1], "CPU", **F32).generate(IDS, **SETTINGS).tokens[0]
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
