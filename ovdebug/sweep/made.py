"""An adapter and a draft model for any language model, made of its own files."""

import json
import shutil
from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import link_or_copy, new_folder, write_text
from ovdebug.formats.safetensors import write_arrays
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.weights import find_weights
from ovdebug.graph.xml_model import XmlModel
from ovdebug.models.adapters import CONFIG
from ovdebug.models.exports import MAIN_IR, TOKENIZER_IRS, Export

ADAPTER, DRAFT = "an adapter", "a draft_model"
FOLDERS = {ADAPTER: "adapter", DRAFT: "draft"}
ADAPTER_FILE = "adapter_model.safetensors"
# The scale that PEFT gives the adapter, lora_alpha over the rank.
ADAPTER_SCALE = 2.0
_RANK = 4
# The size of a product beside its matrix, before that scale: enough to change a reply.
_STRENGTH = 0.3


def write_adapter(folder: Path, graph: Graph, seed: int) -> None:
    """Write a random LoRA as PEFT saves one. It is for the first block, and so changes the cache of all others."""
    matrices = [x for x in find_weights(graph).values() if x.reader.type == "MatMul" and not x.is_stack]
    first = next((block(one.name) for one in matrices if block(one.name)), None)
    if first is None:
        raise OvdebugError("the IR does not name the modules that an adapter is for")
    random, arrays = np.random.default_rng(seed), {}
    for weight in (one for one in matrices if block(one.name) == first):
        outputs, inputs = weight.type.shape[:: -1 if weight.is_transposed else 1]
        size = (_STRENGTH * float(weight.dequantise().std()) / _RANK**0.5) ** 0.5
        for half, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK))):
            arrays[f"base_model.model.{weight.name}.lora_{half}.weight"] = random.normal(0, size, shape).astype("f4")
    with new_folder(folder) as draft:
        write_arrays(draft / ADAPTER_FILE, arrays)
        write_text(draft / CONFIG, json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": ADAPTER_SCALE * _RANK}))


def write_draft(folder: Path, export: Export, graph: Graph) -> None:
    """Write the model with its logits rounded down, so that it guesses some tokens and not others."""
    xml = XmlModel(export.xml)
    xml.add_floor(xml.end(graph.outputs["logits"].inputs[0]))
    with new_folder(folder) as draft:
        for path in export.folder.iterdir():
            if path.with_suffix(".xml").name in (MAIN_IR, *TOKENIZER_IRS) and path.suffix == ".bin":
                link_or_copy(path.resolve(), draft / path.name)
            elif path.name in TOKENIZER_IRS or path.suffix in (".json", ".jinja"):
                shutil.copyfile(path, draft / path.name)
        xml.write(draft / MAIN_IR)
