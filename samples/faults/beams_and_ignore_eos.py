"""Beam search ends at a stop token despite ignore_eos. Usage: MODEL"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

IDS = ov.Tensor(np.arange(20, 40, dtype=np.int64)[None])

pipe, settings = genai.LLMPipeline(sys.argv[1], "CPU"), {"max_new_tokens": 8, "ignore_eos": True, "num_beams": 2}
stop = pipe.generate(IDS, **settings).tokens[0][0]
got, wanted = len(pipe.generate(IDS, stop_token_ids={stop}, length_penalty=0.0, **settings).tokens[0]), 8
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
