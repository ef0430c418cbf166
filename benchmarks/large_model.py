"""Builds a model of random weights, and its export: python -m benchmarks.large_model SHAPE BLOCKS WEIGHTS FOLDER."""

import shutil
import sys
from pathlib import Path

import torch
from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ovdebug.models import hub
from tests import models

# The widths of TinyLlama, of Llama 3 8B and of Qwen3-30B-A3B.
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4, "vocab_size": 49152},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
    "moe": {"model_type": "qwen3_moe", "hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4}
    | {"vocab_size": 151936, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}

shape, blocks, weights, folder = *sys.argv[1:4], Path(sys.argv[4])
sizes = {**SHAPES[shape], "num_hidden_layers": int(blocks), "num_attention_heads": 32, "max_position_embeddings": 8192}
torch.manual_seed(0)
config = AutoConfig.for_model(**{"model_type": "llama"} | sizes, bos_token_id=1, eos_token_id=2)
original = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
original.save_pretrained(folder / "original")
del original
AutoTokenizer.from_pretrained(models.SMOLLM).save_pretrained(folder / "original")
compression = OVWeightQuantizationConfig(bits=int(weights.removeprefix("int")))
exported = OVModelForCausalLM.from_pretrained(
    folder / "original", export=True, quantization_config=compression, compile=False
)
exported.save_pretrained(folder / "partial")
for path in hub.export(models.SMOLLM).glob("openvino_*tokenizer.*"):
    shutil.copyfile(path, folder / "partial" / path.name)
(folder / "partial").rename(folder / weights)
