"""A transcript with its times, of a sound at 16 kHz.

ovdebug capture case samples/transcribe.py SOUND
ovdebug diagnose case --reference openai/whisper-tiny
"""

import sys

import openvino_genai as genai
import soundfile

import ovdebug as od

samples, _ = soundfile.read(sys.argv[1], dtype="float32")
pipe = genai.WhisperPipeline(od.export("openai/whisper-tiny"), "CPU")
for chunk in pipe.generate(samples.tolist(), language="<|en|>", return_timestamps=True).chunks:
    print(f"{chunk.start_ts:6.2f} {chunk.text!a}")
