"""What flows through the blocks of GenAI's own LLMPipeline, and what does it say without one block's MLP?"""

import openvino_genai

import ovdebug as od

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
silenced = set()


def hook(event):
    if event.name in silenced:
        event.assign(event.array * 0)
    elif event.kind == "layer" and event.step == 0 and not silenced:
        print(od.preview(event.array, event.name).summary)


taps = ["model.layers.0.mlp", "model.layers.11", "model.norm"]
with od.open_pipeline(openvino_genai.LLMPipeline, MODEL, "CPU", taps=taps, hooks=[hook], weights="int4") as pipe:
    print("as it is:", pipe.generate("Why is the sky blue?", max_new_tokens=10))
    silenced.add("model.layers.0.mlp")
    print("silenced:", repr(pipe.generate("Why is the sky blue?", max_new_tokens=10)))
