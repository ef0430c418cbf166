"""The words that a report uses. A diagnosis prints those that it needs, and `explain` and the manual have all."""

import re

TERMS = {
    "baseline": "your model on your device, with every optional feature of GenAI off",
    "block": "one of a transformer's repeated layers, such as model.layers.3",
    "bundle": "one ZIP file with a diagnosis, to be examined on another machine",
    "call": "one request to a pipeline, such as generate. Calls, tokens and steps count from 0",
    "case": "the folder in which `capture` records a script's models, calls and results",
    "confirmed": "undoing this cause removed the error, and a control experiment did not",
    "control": "an experiment that should not help: the same change in an unrelated place, or a second run",
    "cosine": "how alike two vectors' directions are: 1 is the same",
    "draft model": "a small model that guesses tokens ahead. Prompt lookup guesses them from the prompt",
    "export": "a model converted for OpenVINO: a folder with its IR, tokenizer and settings",
    "f16 headroom": "how many times a layer's largest value fits below 65,504, where f16 overflows",
    "f32": "32-bit floats, or full precision. GPUs and NPUs compute in f16, and some CPUs in bf16",
    "IR": "OpenVINO's model format: a graph in an .xml file, and weights in a .bin file",
    "kernel": "the code that a device runs for one op, or for several that it has fused into one",
    "layer": "a named part of the model, usually a PyTorch module such as model.layers.3.mlp",
    "logits": "the scores of all possible next tokens. A lead of 2.3 makes a token 10 times likelier",
    "mean KL": "how far next-token probabilities differ: 0 is equal, 0.02 hardly shows, and int4 often has 0.2",
    "NNCF": "OpenVINO's library for compressing weights",
    "op": "one operation in an IR's graph, such as MatMul",
    "original model": "the PyTorch model from which the export was made",
    "paged attention": "GenAI's default attention (PA), with a cache in blocks. SDPA is the plain alternative",
    "pipeline": "a class of GenAI that runs a model, such as LLMPipeline",
    "plugin": "the part of OpenVINO that runs a model on one kind of device",
    "prefix cache": "GenAI's reuse of what it computed for an earlier prompt with the same start",
    "property": "a setting that is given when a model is compiled, such as KV_CACHE_PRECISION",
    "reference": "the trusted model: the original, another export, a trace, or your own on the CPU in f32",
    "relative L2": "the size of an error over the size of the right values: 0.01 is 1%",
    "stage": "one part of a pipeline. Each is tested alone, so an earlier stage's error does not affect it",
    "state": "what a model remembers between steps, usually its KV cache: the keys and values of earlier tokens",
    "step": "one pass of the model. Step 0 reads the prompt, and each step gives one token",
    "tap": "a debug output at a layer",
    "top-1 agreement": "the share of steps at which both runs prefer the same token",
    "trace": "a recording of a run's tensors, by step and name",
    "u4, u8": "integers of 4 and 8 bits, in which int4 and int8 exports store weights",
}
# A reader cannot guess these from their sentence.
_PRINTED = (
    *("confirmed", "baseline", "stage", "prefix cache", "paged attention", "IR", "logits", "mean KL"),
    *("top-1 agreement", "relative L2", "cosine", "f16 headroom"),
)


def terms_in(text: str) -> dict[str, str]:
    return {term: TERMS[term] for term in _PRINTED if re.search(rf"\b{term}\b", text)}
