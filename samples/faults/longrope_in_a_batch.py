"""A row gets the long rotary factors of a longer row of its batch. Usage: MODEL"""

import json
import sys
from pathlib import Path

import openvino_genai as genai

F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}

pipe, settings = genai.LLMPipeline(sys.argv[1], "CPU", **F32), {"max_new_tokens": 8, "ignore_eos": True}
config = json.loads(Path(sys.argv[1], "config.json").read_text(encoding="utf-8"))
long = "Why? " * config.get("original_max_position_embeddings", 32)
wanted = str(pipe.generate("Hi", **settings))
got = pipe.generate([long, "Hi"], **settings).texts[1]
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
