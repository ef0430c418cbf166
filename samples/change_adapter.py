"""A script with a real fault: with the adapter turned off, GenAI 2026.4.1 still answers from the adapter's cache.

ovdebug capture case samples/change_adapter.py
ovdebug diagnose case
"""

from pathlib import Path

import numpy as np
import openvino_genai as genai
from safetensors.numpy import save_file

import ovdebug as od

# A random LoRA of rank 4 stands in for a trained one.
random, file = np.random.default_rng(0), Path("adapter.safetensors")
weights = {
    f"base_model.model.model.layers.{block}.self_attn.{name}.lora_{half}.weight": random.normal(0, 0.2, shape)
    for block in range(30)
    for name in ("k_proj", "v_proj")
    for half, shape in (("A", (4, 576)), ("B", (192, 4)))
}
save_file({name: values.astype(np.float32) for name, values in weights.items()}, file)

model_path = od.export("HuggingFaceTB/SmolLM2-135M-Instruct")
adapters = genai.AdapterConfig(genai.Adapter(file))
pipe = genai.LLMPipeline(model_path, "CPU", adapters=adapters, INFERENCE_PRECISION_HINT="f32")

prompt = "What is the capital of France?"
print("with the adapter:", ascii(pipe.generate(prompt, max_new_tokens=7)))
print("without it:      ", ascii(pipe.generate(prompt, max_new_tokens=7, adapters=genai.AdapterConfig())))
