"""An adapter is added without its lora_alpha. Usage: MODEL ADAPTER.safetensors, beside its adapter_config.json"""

import json
import sys
from pathlib import Path

import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


def reply(*alpha: float) -> str:
    adapters = genai.AdapterConfig(genai.Adapter(sys.argv[2]), *alpha)
    pipe = genai.LLMPipeline(sys.argv[1], "CPU", adapters=adapters, **F32)
    return str(pipe.generate("Why is the sky blue?", max_new_tokens=8, ignore_eos=True))


config = json.loads(Path(sys.argv[2]).with_name("adapter_config.json").read_text(encoding="utf-8"))
got, wanted = reply(), reply(config["lora_alpha"] / config["r"])
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
