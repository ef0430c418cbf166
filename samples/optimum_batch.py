"""Two questions in one batch through optimum-intel, padded on the wrong side. Needs the `hf` extra.

ovdebug capture case samples/optimum_batch.py [right|left]
ovdebug diagnose case
"""

import sys

from optimum.intel import OVModelForCausalLM
from transformers import AutoTokenizer

import ovdebug as od

folder = od.export("HuggingFaceTB/SmolLM2-135M-Instruct")
model = OVModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=next(iter(sys.argv[1:]), "right"))

questions = ["What is the capital of France?", "Name the largest planet of the solar system, in one sentence."]
chats = [[{"role": "user", "content": one}] for one in questions]
inputs = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
)
for row in model.generate(**inputs, max_new_tokens=8)[:, inputs["input_ids"].shape[1] :]:
    print(ascii(tokenizer.decode(row, skip_special_tokens=True)))
