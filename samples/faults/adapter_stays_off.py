"""With prompt lookup, a call's adapters stay in force for later calls. Usage: MODEL ADAPTER.safetensors"""

import sys

import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
SETTINGS = {"max_new_tokens": 8, "ignore_eos": True, "num_assistant_tokens": 5, "max_ngram_size": 3}


def reply(after_a_call_without_it: bool) -> str:
    adapters, scheduler = genai.AdapterConfig(genai.Adapter(sys.argv[2])), genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    pipe = genai.LLMPipeline(
        sys.argv[1], "CPU", adapters=adapters, prompt_lookup=True, scheduler_config=scheduler, **F32
    )
    if after_a_call_without_it:
        pipe.generate("Hi", adapters=genai.AdapterConfig(), **SETTINGS)
    return str(pipe.generate("Why is the sky blue?", **SETTINGS))


got, wanted = reply(True), reply(False)
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
