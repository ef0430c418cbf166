"""Outside beam search, no_repeat_ngram_size is ignored. Usage: MODEL"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

IDS = ov.Tensor(np.arange(20, 40, dtype=np.int64)[None])

pipe = genai.LLMPipeline(sys.argv[1], "CPU")
got = pipe.generate(IDS, max_new_tokens=64, ignore_eos=True, no_repeat_ngram_size=1).tokens[0]
wanted = list(dict.fromkeys(got))
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
