"""A picture from a prompt, with a seed.

ovdebug capture case samples/generate_image.py MODEL
ovdebug diagnose case --reference ORIGINAL --html report.html
"""

import sys

import openvino_genai as genai

pipe = genai.Text2ImagePipeline(sys.argv[1], "CPU")
picture = pipe.generate("a blue sky", negative_prompt="clouds", num_inference_steps=5, rng_seed=7).data
print("levels from", picture.min(), "to", picture.max())
