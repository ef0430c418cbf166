"""With SDPA, a chat's turn raises if it repeats one that was cancelled. Usage: MODEL"""

import sys

import openvino_genai as genai

pipe = genai.LLMPipeline(sys.argv[1], "CPU", ATTENTION_BACKEND="SDPA")
pipe.start_chat()
pipe.generate("Hi", max_new_tokens=32, ignore_eos=True, streamer=lambda _: genai.StreamingStatus.CANCEL)
print(ascii(pipe.generate("Hi", max_new_tokens=8)))
