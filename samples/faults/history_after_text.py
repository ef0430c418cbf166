"""With SDPA, a ChatHistory after a text without the template crashes or hangs. Usage: MODEL"""

import faulthandler
import sys

import openvino_genai as genai

pipe = genai.LLMPipeline(sys.argv[1], "CPU", ATTENTION_BACKEND="SDPA")
pipe.generate("Why is the sky blue?", max_new_tokens=2, apply_chat_template=False)
faulthandler.dump_traceback_later(5, exit=True)
print(ascii(pipe.generate(genai.ChatHistory([{"role": "user", "content": "Hi"}]), max_new_tokens=2).texts))
