"""A chat whose system message GenAI 2025.2 drops.

ovdebug capture --release 2025.2 case samples/system_message.py [MODEL]
ovdebug diagnose case --release 2025.2
"""

import sys

import openvino_genai as genai

import ovdebug as od

model = sys.argv[1] if sys.argv[1:] else od.export("HuggingFaceTB/SmolLM2-135M-Instruct")
pipe = genai.LLMPipeline(model, "CPU", INFERENCE_PRECISION_HINT="f32")
pipe.start_chat("You are a pirate. Answer like one.")
print(f"GenAI {genai.__version__}: {pipe.generate('Who are you?', max_new_tokens=12)!a}")
pipe.finish_chat()
