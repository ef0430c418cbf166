"""What do Whisper's encoder and decoder see of a sound?"""

import numpy as np
import openvino_genai

import ovdebug as od

tone = 0.3 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
hook = od.PrintHook(["input_features", "layers.3", "input_ids"], values=False)

with od.open_pipeline(
    openvino_genai.WhisperPipeline, "openai/whisper-tiny", "CPU", taps=["encoder_model/layers.3"], hooks=[hook]
) as pipe:
    print("heard:", pipe.generate(tone.tolist(), max_new_tokens=4))
