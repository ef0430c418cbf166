"""A stop string that starts inside a token stays in the reply. Usage: MODEL"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
IDS = ov.Tensor(np.arange(20, 40, dtype=np.int64)[None])

pipe = genai.LLMPipeline(sys.argv[1], "CPU", **F32)
decode, settings = pipe.get_tokenizer().decode, {"max_new_tokens": 64, "ignore_eos": True}
tokens = pipe.generate(IDS, **settings).tokens[0]
pieces = [decode([token]).strip() for token in tokens]
stop = next(x[1:] for at, x in enumerate(pieces) if len(x) > 2 and x.isascii() and x[1:] not in decode(tokens[:at]))
got = decode(pipe.generate(IDS, stop_strings={stop}, include_stop_str_in_output=False, **settings).tokens[0])
wanted = got.partition(stop)[0]
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
