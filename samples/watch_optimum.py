"""What does optimum-intel's `generate` feed the model? Needs the `hf` extra."""

from optimum.intel import OVModelForCausalLM
from transformers import AutoTokenizer

import ovdebug as od

folder = od.export("HuggingFaceTB/SmolLM2-135M-Instruct", "int4")
model, tokenizer = OVModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

with od.watch(od.PrintHook(["input_ids", "position_ids", "logits"], values=False), od.StopOnNan()):
    ids = model.generate(**tokenizer("The sky is", return_tensors="pt"), max_new_tokens=2)
print(tokenizer.decode(ids[0]))
