"""Builds a Llama of random weights, and its export: python -m benchmarks.large_model SHAPE BLOCKS WEIGHTS FOLDER."""

import shutil
import sys
from pathlib import Path

import torch
from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from ovdebug.models import hub
from tests import models

# The widths of TinyLlama and of Llama 3 8B.
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4, "vocab_size": 49152},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
}

shape, blocks, weights, folder = *sys.argv[1:4], Path(sys.argv[4])
sizes = {**SHAPES[shape], "num_hidden_layers": int(blocks), "num_attention_heads": 32, "max_position_embeddings": 8192}
torch.manual_seed(0)
source = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, bos_token_id=1, eos_token_id=2), dtype=torch.bfloat16)
source.save_pretrained(folder / "source")
del source
AutoTokenizer.from_pretrained(models.SMOLLM).save_pretrained(folder / "source")
compression = OVWeightQuantizationConfig(bits=int(weights.removeprefix("int")))
exported = OVModelForCausalLM.from_pretrained(
    folder / "source", export=True, quantization_config=compression, compile=False
)
exported.save_pretrained(folder / "partial")
for path in hub.export(models.SMOLLM).glob("openvino_*tokenizer.*"):
    shutil.copyfile(path, folder / "partial" / path.name)
(folder / "partial").rename(folder / weights)
