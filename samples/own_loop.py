"""A decoding loop on an InferRequest, with a mistake: nothing empties the state between its two prompts.

ovdebug capture case samples/own_loop.py
ovdebug diagnose case
"""

import numpy as np
import openvino as ov
import openvino_genai as genai

import ovdebug as od

folder = od.export("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = genai.Tokenizer(folder)
request = ov.Core().compile_model(folder / "openvino_model.xml", "CPU").create_infer_request()

for question in ("What is the capital of France?", "What is two plus two?"):
    text = tokenizer.apply_chat_template([{"role": "user", "content": question}], True)
    ids, seen, reply = tokenizer.encode(text, add_special_tokens=False).input_ids.data, 0, []
    while len(reply) < 8 and tokenizer.get_eos_token_id() not in reply:
        positions = np.arange(seen, seen := seen + ids.size)[None]
        inputs = {"input_ids": ids, "attention_mask": np.ones((1, seen), np.int64), "position_ids": positions}
        logits = request.infer(inputs | {"beam_idx": np.zeros(1, np.int32)})["logits"]
        ids = logits[:, -1:].argmax(axis=-1)
        reply.append(ids.item())
    print(f"{question} {tokenizer.decode(reply)!a}")
