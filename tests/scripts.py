"""What users' scripts do with GenAI: one healthy use of each feature, at the processor's default precision."""

from pathlib import Path

import openvino_genai as genai

from tests import models
from tests.models import PROMPT

LONG = "The air scatters blue light more than red light, and the sea reflects the sky. " * 3
PROMPTS = ["Why?", "Tell me a story about the sea, the ship and the storm."]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"$": "a key like our tag"}}}]


def llm(model, **properties):
    return genai.LLMPipeline(model, "CPU", **properties)


def scheduler(**fields):
    config = genai.SchedulerConfig()
    for name, value in fields.items():
        setattr(config, name, value)
    return config


def start_chat(model, work, **properties):
    pipe = llm(model, **properties)
    pipe.start_chat("Be brief.")
    replies = [pipe.generate(prompt, max_new_tokens=5) for prompt in PROMPTS]
    pipe.finish_chat()
    return [*replies, pipe(PROMPT, max_new_tokens=5)]


def start_chat_with_sdpa(model, work):
    return start_chat(model, work, ATTENTION_BACKEND="SDPA")


def history_with_tools(model, work):
    pipe, history = llm(model), genai.ChatHistory([{"role": "system", "content": "Be brief."}])
    history.set_tools(TOOLS)
    for prompt in PROMPTS:
        history.append({"role": "user", "content": prompt})
        history.append({"role": "assistant", "content": pipe.generate(history, max_new_tokens=5).texts[0]})


def batches(model, work):
    pipe = llm(model, ATTENTION_BACKEND="SDPA")
    pipe.generate(PROMPTS, genai.GenerationConfig(max_new_tokens=5))
    pipe.generate(pipe.get_tokenizer().encode(PROMPTS), max_new_tokens=4)


def beams(model, work):
    pipe = llm(model)
    pipe.generate(PROMPT, max_new_tokens=6, num_beams=3, num_return_sequences=2, length_penalty=1.5)
    pipe.generate(PROMPT, max_new_tokens=6, num_beams=4, num_beam_groups=2, diversity_penalty=1.0)


def seeded_sampling(model, work):
    pipe = llm(model)
    config = pipe.get_generation_config()
    config.update_generation_config(do_sample=True, temperature=1.5, top_k=20, rng_seed=7, max_new_tokens=6)
    pipe.set_generation_config(config)
    pipe.generate(PROMPT)
    pipe.generate(PROMPTS, repetition_penalty=1.3)


class StopAtThree(genai.StreamerBase):
    def __init__(self):
        super().__init__()
        self.seen = []

    def write(self, token):
        self.seen.append(token)
        return genai.StreamingStatus.CANCEL if len(self.seen) == 3 else genai.StreamingStatus.RUNNING

    def end(self):
        pass


def streamers(model, work):
    pipe, chunks = llm(model, ATTENTION_BACKEND="SDPA"), []
    pipe.start_chat()
    pipe.generate(PROMPT, streamer=StopAtThree(), max_new_tokens=30)
    pipe.generate(
        PROMPTS[0], genai.GenerationConfig(max_new_tokens=30), lambda text: chunks.append(text) or len(chunks) > 1
    )
    pipe.generate(PROMPTS[1], streamer=chunks.append, max_new_tokens=5)


def structured_output(model, work):
    pipe, parts = llm(model), genai.StructuredOutputConfig
    pipe.generate(PROMPT, max_new_tokens=8, structured_output_config=parts(regex="(sea|sky) [0-9]{2}"))
    tags = parts(structural_tags_config=parts.ConstString("a") + (parts.Regex("[bc]") | parts.ConstString("d")))
    pipe.generate(PROMPT, genai.GenerationConfig(max_new_tokens=8, structured_output_config=tags))


def adapters(model, work):
    adapter = genai.Adapter(models.lora(work / "lora.safetensors", model))
    pipe = llm(model, adapters=genai.AdapterConfig(adapter), ATTENTION_BACKEND="SDPA")
    for config in (genai.AdapterConfig(adapter, 0.5), genai.AdapterConfig()):
        pipe.generate(LONG, max_new_tokens=5, adapters=config)


def draft_model(model, work):
    pipe = llm(model, draft_model=genai.draft_model(models.tiny(variant="int4"), "CPU"))
    pipe.generate(PROMPT, max_new_tokens=8, num_assistant_tokens=3)


def prompt_lookup(model, work):
    llm(model, prompt_lookup=True).generate(LONG, max_new_tokens=8, num_assistant_tokens=3, max_ngram_size=2)


def eviction(model, work):
    policy = genai.CacheEvictionConfig(32, 32, 96, genai.AggregationMode.NORM_SUM)
    pipe = llm(model, scheduler_config=scheduler(use_cache_eviction=True, cache_eviction_config=policy))
    pipe.generate(LONG * 2, max_new_tokens=24, ignore_eos=True)


def model_cache(model, work):
    for _ in range(2):
        genai.LLMPipeline(model, "CPU", CACHE_DIR=str(work / "cache"), ATTENTION_BACKEND="SDPA").generate(
            PROMPT, max_new_tokens=5
        )


def gguf(model, work):
    llm(models.gguf(work / "tiny.gguf")).generate(PROMPT, max_new_tokens=5)


def auto(model, work):
    genai.LLMPipeline(model, "AUTO").generate(PROMPT, max_new_tokens=5)


def hetero(model, work):
    genai.LLMPipeline(models_path=Path(model), device="HETERO:CPU").generate(PROMPT, max_new_tokens=5)


def own_tokenizer_and_template(model, work):
    pipe = genai.LLMPipeline(model, genai.Tokenizer(model), "CPU")
    pipe.get_tokenizer().set_chat_template("{% for m in messages %}Q: {{ m['content'] }}\n{% endfor %}A:")
    pipe.generate(PROMPT, max_new_tokens=5, stop_strings={"never"})


def continuous_batching(model, work):
    pipe = genai.ContinuousBatchingPipeline(model, scheduler(max_num_batched_tokens=32), "CPU")
    pipe.generate([LONG, PROMPT], [genai.GenerationConfig(max_new_tokens=count) for count in (3, 6)])
    handles = []
    for number, prompt in enumerate(PROMPTS):
        handles.append(pipe.add_request(number, prompt, genai.GenerationConfig(max_new_tokens=5)))
        pipe.step()
    while pipe.has_non_finished_requests():
        pipe.step()
    return [handle.read_all()[0].generated_ids for handle in handles]


HEALTHY = [
    *(start_chat, start_chat_with_sdpa, history_with_tools, batches, beams, seeded_sampling, streamers),
    *(structured_output, adapters, draft_model, prompt_lookup, eviction, model_cache, gguf, auto, hetero),
    *(own_tokenizer_and_template, continuous_batching),
]
