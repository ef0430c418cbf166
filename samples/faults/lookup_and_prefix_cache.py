"""With prompt lookup, the prefix cache changes a later turn of a chat. Usage: MODEL"""

import sys

import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
SETTINGS = {"max_new_tokens": 8, "ignore_eos": True, "num_assistant_tokens": 5, "max_ngram_size": 3}


def replies(with_the_cache: bool) -> list[str]:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = with_the_cache
    pipe = genai.LLMPipeline(sys.argv[1], "CPU", prompt_lookup=True, scheduler_config=scheduler, **F32)
    pipe.start_chat()
    return [str(pipe.generate(x, **SETTINGS)) for x in ("Compare renting a home with buying on", "Go on.", "Why?")]


got, wanted = replies(True), replies(False)
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
