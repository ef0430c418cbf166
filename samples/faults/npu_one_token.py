"""On the NPU, a prompt of one token goes on from the call before it. Usage: MODEL"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

# On a real NPU, leave this empty.
ON_THE_CPU = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
ON_THE_CPU |= {"INFERENCE_PRECISION_HINT": "f32"}
IDS = ov.Tensor(np.arange(20, 40, dtype=np.int64)[None])
ONE = ov.Tensor(np.arange(20, 21, dtype=np.int64)[None])

pipe = genai.LLMPipeline(sys.argv[1], "NPU", **ON_THE_CPU)
wanted, _, got = (pipe.generate(ids, max_new_tokens=8, ignore_eos=True).tokens[0] for ids in (ONE, IDS, ONE))
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
