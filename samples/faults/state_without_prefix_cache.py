"""Without the prefix cache, a recurrent state is lost between steps. Usage: MODEL"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
IDS = ov.Tensor(np.arange(20, 40, dtype=np.int64)[None])


def reply(with_the_cache: bool) -> list[int]:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = with_the_cache
    pipe = genai.LLMPipeline(sys.argv[1], "CPU", scheduler_config=scheduler, **F32)
    return pipe.generate(IDS, max_new_tokens=32, ignore_eos=True).tokens[0]


got, wanted = reply(False), reply(True)
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
