"""On the NPU, Whisper detects another language after an earlier call. Usage: MODEL FIRST.npy SECOND.npy"""

import sys

import numpy as np
import openvino_genai as genai

# On a real NPU, leave this empty.
ON_THE_CPU = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
ON_THE_CPU |= {"INFERENCE_PRECISION_HINT": "f32"}


def last_text(*files: str) -> str:
    pipe = genai.WhisperPipeline(sys.argv[1], "NPU", **ON_THE_CPU)
    return [str(pipe.generate(np.load(file).tolist(), max_new_tokens=8)) for file in files][-1]


got, wanted = last_text(*sys.argv[2:]), last_text(sys.argv[3])
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
