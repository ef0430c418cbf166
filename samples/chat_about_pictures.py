"""A chat with a vision-language model, with a picture in each turn.

ovdebug capture case samples/chat_about_pictures.py MODEL PICTURE [PICTURE ...]
ovdebug diagnose case --reference ORIGINAL
"""

import sys

import numpy as np
import openvino as ov
import openvino_genai as genai
from PIL import Image

model, *pictures = sys.argv[1:]
pipe, history = genai.VLMPipeline(model, "CPU"), genai.ChatHistory()
for picture in pictures:
    pixels = ov.Tensor(np.array(Image.open(picture).convert("RGB"))[None])
    history.append({"role": "user", "content": "What is this?"})
    reply = pipe.generate(history, images=[pixels], max_new_tokens=8).texts[0]
    history.append({"role": "assistant", "content": reply})
    print(ascii(reply))
