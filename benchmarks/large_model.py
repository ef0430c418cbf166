"""Builds a Llama of 1.1 B random weights, and its int8 export: python -m benchmarks.large_model FOLDER."""

import sys
from pathlib import Path

import torch
from optimum.intel import OVModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from ovdebug.models import hub
from tests import models

folder = Path(sys.argv[1])
sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
config = LlamaConfig(**sizes, vocab_size=49152, num_attention_heads=32, bos_token_id=1, eos_token_id=2)
torch.manual_seed(0)
AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "source")
AutoTokenizer.from_pretrained(models.SMOLLM).save_pretrained(folder / "source")
OVModelForCausalLM.from_pretrained(folder / "source", export=True, load_in_8bit=True, compile=False).save_pretrained(
    folder / "partial"
)
for path in hub.export(models.SMOLLM).glob("openvino_*tokenizer.*"):
    (folder / "partial" / path.name).write_bytes(path.read_bytes())
(folder / "partial").rename(folder / "int8")
