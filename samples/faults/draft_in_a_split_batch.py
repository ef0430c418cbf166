"""With a draft model, a row of a batch is wrong once the prompts are split. Usage: MODEL"""

import sys

import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
PROMPTS = [
    "Write an SQL query that counts the orders of each customer.",
    "Hi",
    "I failed my driving test today and feel awful.",
]


def replies(tokens_at_once: int) -> list[str]:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = tokens_at_once
    draft = genai.draft_model(sys.argv[1], "CPU", **F32)
    pipe = genai.LLMPipeline(sys.argv[1], "CPU", draft_model=draft, scheduler_config=scheduler, **F32)
    return pipe.generate(PROMPTS, max_new_tokens=8, ignore_eos=True, num_assistant_tokens=4).texts


got, wanted = replies(40), replies(4096)
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
