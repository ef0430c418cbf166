"""`diagnose` on real checkpoints in each weight format, against the original: as exported, and with a planted fault.

python -m benchmarks.checkpoints [ID ...]
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import openvino as ov
import openvino_genai as genai

import ovdebug as od
from ovdebug.graph.language import language_inputs
from tests import models, plants, staged_faults, staged_models

FORMATS = ("fp16", "int8", "int4")
_OF_A_VLM = ("inputs_embeds", "attention_mask", "position_ids", "beam_idx")
# The IR and the module whose weight is made half as large again.
PLANTS = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("openvino_model", "model.layers.17.mlp.up_proj"),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("openvino_language_model", "model.text_model.layers.17.mlp.up_proj"),
    "openai/whisper-small": ("openvino_encoder_model", "layers.5.fc1"),
    "intfloat/e5-small-v2": ("openvino_model", "encoder.layer.5.intermediate.dense"),
}


def asked_of(name, export, work):
    if "whisper" in name:
        return {"audio": staged_models.speech(work / "speech.wav")}
    if "VLM" in name:
        # GenAI has no pipeline for it, so its language model runs as a plain IR.
        ids = genai.Tokenizer(export).encode(models.PROMPT).input_ids.data
        embedded = ov.compile_model(export / "openvino_text_embeddings_model.xml", "CPU", models.F32)(ids)[0]
        inputs = language_inputs(ids[0], 0) | {"inputs_embeds": embedded}
        return {"inputs": {key: inputs[key] for key in _OF_A_VLM}, "max_new_tokens": 1}
    if "e5" in name:
        return {"documents": [f"passage: {one}" for one in staged_faults.DOCUMENTS], "pooling_type": "MEAN"}
    return {"prompt": models.PROMPT, "max_new_tokens": 32}


def outcome(result):
    findings = [
        " ".join(filter(None, [one.cause, one.layer or one.setting, "(confirmed)" * one.confirmed]))
        for one in result.findings
        if one.cause != "near-tie"
    ]
    return ": ".join(filter(None, [result.verdict, ", ".join(findings), " ".join(result.gaps)]))


def row(name, weights):
    with tempfile.TemporaryDirectory() as scratch:
        work, (ir, module) = Path(scratch), PLANTS[name]
        export, file = od.export(name, weights), f"{ir}.xml" * ("VLM" in name)
        subject = staged_faults.Subject(export / file, name, asked_of(name, export, work))
        start, healthy = time.monotonic(), subject.diagnose()
        seconds = time.monotonic() - start
        broken = subject.diagnose(plants.edit_graph(export, work / "m", plants.scale_weight(module, 1.5), ir) / file)
    return f"| {name} | {weights} | {outcome(healthy)} | {seconds:.0f} s | {outcome(broken)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="id")
    parser.add_argument("--weights", nargs="+", default=FORMATS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", od.OvdebugWarning)
    print("| Checkpoint | Weights | As exported | Time | With the plant |", "|---|---|---|--:|---|", sep="\n")
    for name in arguments.names or PLANTS:
        for weights in arguments.weights:
            print(row(name, weights), flush=True)


if __name__ == "__main__":
    main()
